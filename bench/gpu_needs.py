"""Stops `make test-gpu` and `make bench-gpu`, before anything is built, on a machine that cannot run them.

python -m bench.gpu_needs test|bench DEVICE [WHEEL...]
"""

import os
import shutil
import sys
import warnings
from importlib.util import find_spec

TO_BUILD = ["pip", "scikit_build_core", "nanobind"]
TO_RUN = ["torch", "triton", "transformers", "jinja2", "numpy", "psutil", "regex", "tokenizers", "tqdm", "yaml"]
FOR_TARGET = {"bench": [], "test": ["gguf", "hypothesis", "ml_dtypes", "peft", "pytest", "sentencepiece", "xdist"]}
PACKAGES = {"scikit_build_core": "scikit-build-core", "yaml": "pyyaml", "xdist": "pytest-xdist"}


def gpu_fault() -> str | None:
    if not find_spec("torch"):
        return f"{sys.executable} has no torch. Name a Python that has it: make PYTHON=..."
    import torch

    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return None
    return f"torch {torch.__version__}, of {sys.executable}, finds none. On the CPU, make test runs the same tests."


def missing_packages(target: str) -> list[str]:
    if not (absent := [PACKAGES.get(name, name) for name in TO_RUN + FOR_TARGET[target] if not find_spec(name)]):
        return []
    fix = "make gpu-wheels" if absent == ["gguf"] else f"pip download --no-deps --dest build/wheels {' '.join(absent)}"
    return [f"It lacks {', '.join(absent)}. Where there is a network, run `{fix}`, and bring build/wheels here."]


def missing_tools() -> list[str]:
    absent = [PACKAGES.get(name, name) for name in TO_BUILD if not find_spec(name)]
    absent += [] if find_spec("cmake") or shutil.which("cmake") else ["cmake"]
    absent += [] if os.environ.get("CXX") or shutil.which("c++") else ["a C++ compiler"]
    return [f"Building Loadstone needs {', '.join(absent)}. Install that first."] if absent else []


def main(target: str, device: str, *wheels: str) -> None:
    if device.startswith("cuda") and (fault := gpu_fault()):
        raise SystemExit(f"make {target}-gpu needs a GPU, but {fault}")
    faults = missing_tools()
    sys.path += wheels
    if faults := faults + missing_packages(target):
        raise SystemExit("\n".join([f"make {target}-gpu cannot run with {sys.executable}.", *faults]))


if __name__ == "__main__":
    main(*sys.argv[1:])
