"""The ways in which other engines name their GPUs."""

import re
from argparse import ArgumentTypeError
from collections.abc import Sequence

from loadstone.backends.choice import device_named
from loadstone.cli.cluster_flags import asks_for_several, names_nodes
from loadstone.cli.command import Flag
from loadstone.cli.line import Line
from loadstone.cli.programs.common import drop_if
from loadstone.cli.values import comma_list, whole_number

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_LLAMA_DEVICE = re.compile(r"(cuda|rocm|metal|mtl|vulkan|sycl|opencl)([0-9]{0,3})")


def gpu_ids(text: str) -> list[str]:
    """vLLM's, which are numbers or UUIDs."""
    ids = comma_list(text)
    if not ids or len(set(ids)) < len(ids) or not all(re.fullmatch(r"[0-9]{1,3}|(GPU|MIG)-[\w/-]+", x) for x in ids):
        raise ArgumentTypeError(f"needs different GPUs' numbers or UUIDs, such as 2,3, but got {text!r:.120}")
    return ids


def use_only(line: Line, key: str, ids: Sequence[str]) -> None:
    """Numbers count among the GPUs that CUDA_VISIBLE_DEVICES leaves."""
    given, source = line.given, line.source(key)
    if _VISIBLE in line.environment:
        visible = comma_list(line.environment[_VISIBLE])
        if any(each.isdigit() and int(each) >= len(visible) for each in ids):
            line.faults.append(f"{source} counts from 0 among the {len(visible)} in {_VISIBLE}. Keep one of the two.")
            return
        ids = [visible[int(each)] if each.isdigit() else each for each in ids]
    given[_VISIBLE] = ",".join(ids)
    given.setdefault("device", "cuda")
    if len(ids) > 1 and not (asks_for_several(given) or names_nodes(given)):
        line.remark(f"Of the GPUs in {source}, one is used. For all, add --pipeline-parallel-size {len(ids)}.")


def cake_device(text: str) -> str:
    """cake's default is 0, with which it runs on the CPU where there is no GPU."""
    return text if not text.isdigit() else f"cuda:{text}" if text.strip("0") else "auto"


def _llama_layers(text: str) -> int:
    return -1 if text in ("auto", "all") else whole_number(text)


LLAMA_GPU_FLAGS = [
    Flag(
        "--n-gpu-layers",
        "N|auto|all",
        "the most layers on the GPU; 0 is the CPU",
        _llama_layers,
        aliases=["--gpu-layers", "-ngl"],
        to="gpu_layers",
    ),
    Flag("--device", "NAME,...", "none, or devices such as CUDA0, ROCm1 or Metal", short="-dev"),
    Flag("--main-gpu", "N", "which of those to use, or of all GPUs", whole_number, "-mg"),
]


def choose_llama_devices(line: Line) -> None:
    given = line.given
    drop_if(line, gpu_layers=[-1, -2])
    main, text = given.pop("main_gpu", 0), given.get("device", "auto").strip().lower()
    named = [_LLAMA_DEVICE.fullmatch(name) for name in comma_list(text)]
    if text == "none" or main == -1:
        given["device"] = "cpu"
    elif ours := device_named(text):
        if main and ours in ("auto", "cuda"):
            given["device"] = f"cuda:{main}"
            line.origins.setdefault("device", line.origins["main_gpu"])
        elif main:
            line.without_effect(line.source("main_gpu"), f"{line.source('device')} names the device")
    elif named and all(named):
        _choose_among(line, [(match[1], match[2] or "0") for match in named if match], main)


def _choose_among(line: Line, devices: list[tuple[str, str]], main: int) -> None:
    kinds, source = {kind for kind, _ in devices}, line.source("device")
    line.given["device"] = "mps" if kinds <= {"metal", "mtl"} else "cuda"
    if not 0 <= main < len(devices):
        line.faults.append(f"{line.source('main_gpu')} counts from 0 among the {len(devices)} in {source}.")
    elif kinds <= {"cuda", "rocm"}:
        use_only(line, "device", [number for _, number in (devices.pop(main), *devices)])
    elif line.given["device"] != "mps":
        line.remark(f"For {source}, the first GPU that CUDA or ROCm runs is used. Name another as CUDA1 or ROCm1.")
