"""This machine's GPUs as their drivers tell them. It needs no torch, and takes no time where there is no driver."""

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path

_CUDA_LIBRARY = "libcuda.so.1"
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_MAJOR, _MINOR = 75, 76  # CUdevice_attribute

_AMD_DEVICE = Path("/dev/kfd")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_AMD_MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
# The small graphics of Ryzen processors, for which torch is not built.
_AMD_DISPLAYS = {"gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037"}


class UnusableError(Exception):
    """Why a device cannot be used, and the fix, in whole sentences."""


@dataclass(frozen=True)
class Card:
    name: str
    capability: int | None = None
    """61 for sm_61. AMD's cards have none."""
    driver: int = 0
    """The newest CUDA that the driver runs: 12060 for 12.6."""


def find_cards() -> list[Card]:
    """Those that CUDA_VISIBLE_DEVICES leaves. Raises UnusableError for a driver that is there but does not work."""
    return _nvidia_cards() or _amd_cards()


def _nvidia_cards() -> list[Card]:
    try:
        cuda = ctypes.CDLL(_CUDA_LIBRARY)
    except OSError:
        return []
    if (status := cuda.cuInit(0)) in (_NO_DEVICE, _STUB_LIBRARY):
        return []
    _require(cuda, status)

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        _require(cuda, getattr(cuda, function)(ctypes.byref(answer), *arguments))
        return answer.value

    def card(handle: int) -> Card:
        name = ctypes.create_string_buffer(256)
        _require(cuda, cuda.cuDeviceGetName(name, len(name), handle))
        major, minor = (ask("cuDeviceGetAttribute", attribute, handle) for attribute in (_MAJOR, _MINOR))
        return Card(name.value.decode(errors="replace"), 10 * major + minor, ask("cuDriverGetVersion"))

    return [card(ask("cuDeviceGet", index)) for index in range(ask("cuDeviceGetCount"))]


def _require(cuda: ctypes.CDLL, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(text))
        raise UnusableError(
            f"NVIDIA's driver reports error {status} ({(text.value or b'unknown').decode(errors='replace')}). "
            "See what nvidia-smi says. After an update of the driver, the machine needs a restart."
        )


def _amd_cards() -> list[Card]:
    if not _AMD_DEVICE.exists() or any(os.environ.get(name) in ("", "-1") for name in _AMD_MASKS):
        return []
    targets = filter(None, map(_amd_target, sorted(_AMD_NODES.glob("*/properties"))))
    cards = [Card(f"AMD {target}") for target in targets if target not in _AMD_DISPLAYS]
    if cards and not os.access(_AMD_DEVICE, os.R_OK | os.W_OK):
        raise UnusableError(f"This user may not open {_AMD_DEVICE}. Join its group, which is render or video.")
    return cards


def _amd_target(properties: Path) -> str | None:
    try:
        found = re.search(r"^gfx_target_version (\d+)$", properties.read_text(), re.MULTILINE)
    except OSError:  # A container may not read those of the cards that it was not given.
        return None
    if not (version := int(found[1]) if found else 0):  # Processors are nodes too.
        return None
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
