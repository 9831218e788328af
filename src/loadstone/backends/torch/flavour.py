"""Whether a device runs Triton's kernels or plain torch."""

import logging
import os
import re
import shutil
import sysconfig
from pathlib import Path

import torch

from loadstone.backends.builds import INSTALL_EXTRA
from loadstone.backends.torch.kernels import Flavour
from loadstone.errors import SettingsError

logger = logging.getLogger(__name__)

_VARIABLE = "LOADSTONE_GPU_KERNELS"
_OLDEST_CARD = 80
_OLDEST_TRITON = (3, 6)


def flavour_for(place: torch.device, name: str, capability: int | None) -> Flavour:
    """A GPU must be the current one. Only NVIDIA's have a capability."""
    forced = os.environ.get(_VARIABLE, "").strip().lower()
    if forced not in ("", "torch", "triton"):
        raise SettingsError(f"{_VARIABLE} must be torch or triton, but is {forced!r:.80}.")
    if forced == "triton":
        if fault := _triton_fault(place):
            raise SettingsError(f"{_VARIABLE} is triton, but {fault}")
        return "triton"
    if forced or place.type != "cuda":
        return "plain"
    if capability is None:
        logger.info("%s runs plain torch, since Triton's kernels are sized for NVIDIA's cards.", name)
    elif capability < _OLDEST_CARD:
        logger.info("%s runs plain torch, since it is sm_%d and Triton needs sm_%d.", name, capability, _OLDEST_CARD)
    elif fault := _triton_fault(place):
        logger.warning("%s runs plain torch, which is slower, since %s", name, fault)
    else:
        return "triton"
    return "plain"


def first_line(error: object) -> str:
    return (str(error).strip().partition("\n")[0] or type(error).__name__).rstrip(".")


def _triton_fault(place: torch.device) -> str | None:
    try:
        import triton
    except Exception as error:
        return f"Triton cannot be imported ({first_line(error)}). {INSTALL_EXTRA}"
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than {'.'.join(map(str, _OLDEST_TRITON))}. {INSTALL_EXTRA}"
    if place.type != "cuda" and not triton.knobs.runtime.interpret:
        return f"Triton runs only on a GPU, or with TRITON_INTERPRET=1. Unset {_VARIABLE}."
    try:
        from loadstone.backends.torch.triton.trial import run_trial

        run_trial(place)
    except Exception as error:  # Its compilers, their subprocesses and the driver each raise their own.
        return _missing_tool() or f"a small Triton kernel fails: {first_line(error)}."
    return None


def _missing_tool() -> str | None:
    """Triton compiles its launcher from C, when it is first used."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and there is no {' or '.join(compilers)}. Install gcc, or name one in CC."
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "Triton needs Python.h. Install Python's headers, as with: apt install python3-dev"
    return None
