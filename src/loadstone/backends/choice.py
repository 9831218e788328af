"""Which back end and device run a model. torch is imported only once it is wanted."""

import logging
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from loadstone.backends.builds import INSTALL_EXTRA, has_usual_build, how_to_install
from loadstone.backends.cards import UnusableError, find_cards
from loadstone.errors import SettingsError

if TYPE_CHECKING:
    from loadstone.backends.torch.device import Device

logger = logging.getLogger(__name__)

DEVICES = "auto, cpu, cuda, cuda:N or mps"
_SPELLING = re.compile(r"(auto|cpu|mps)|(?:cuda|rocm|gpu)(?::([0-9]{1,3}))?")


def device_named(text: str) -> str | None:
    """In the spelling of DEVICES. torch calls ROCm's cards cuda too."""
    if not (match := _SPELLING.fullmatch("".join(text.lower().split()))):
        return None
    return match[1] or (f"cuda:{int(match[2])}" if match[2] else "cuda")


def device_fault(backend: str, device: str) -> str | None:
    if (named := device_named(device)) is None:
        return f"device must be {DEVICES}, but is {device!r:.80}."
    if backend == "native" and named not in ("auto", "cpu"):
        return f"device is {named}, but the native back end runs only on the CPU. Leave out backend or device."
    return None


def choose_device(backend: str, device: str, dtype: str, gpu_layers: int | None = None) -> "Device | None":
    """None stands for the native back end."""
    if fault := device_fault(backend, device):
        raise SettingsError(fault)
    if (named := device_named(device)) not in ("auto", "cpu") and gpu_layers == 0:
        logger.warning("device has no effect: gpu_layers is 0, so the model runs on the CPU.")
    if backend == "native" or named == "cpu" or gpu_layers == 0:
        chosen = None
    elif named == "auto":
        chosen = next(_found_gpus(dtype, "The model runs on the CPU."), None)
    else:
        chosen = _open(str(named), dtype)
    return _open("cpu", dtype) if chosen is None and backend == "torch" else chosen


def usable_gpus(dtype: str) -> "list[Device]":
    """A kernel runs on each, so this process then holds a context, and some memory, on all of them."""
    return list(_found_gpus(dtype, "No GPU of this machine is used."))


def _found_gpus(dtype: str, otherwise: str) -> "Iterator[Device]":
    try:
        if find_cards():
            _require_torch(for_cards=True)
            from loadstone.backends.torch.opening import open_gpus

            yield from open_gpus(dtype)
    except UnusableError as error:
        logger.warning("%s %s", otherwise, error)


def _open(named: str, dtype: str) -> "Device":
    kind, _, index = named.partition(":")
    try:
        _require_torch(for_cards=kind == "cuda")
        from loadstone.backends.torch.opening import open_gpu, open_gpus, open_other

        if kind != "cuda":
            return open_other(kind, dtype)
        return open_gpu(int(index), dtype) if index else next(open_gpus(dtype))
    except UnusableError as error:
        asked = "backend is torch" if kind == "cpu" else f"device is {named}"
        raise SettingsError(f"{asked}, which cannot be used. {error}") from None


def _require_torch(for_cards: bool) -> None:
    try:
        import torch  # noqa: F401
    except Exception as error:  # A damaged installation raises OSError, and others.
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        cause = "torch is not installed" if is_absent else f"torch fails to load ({error})"
        if for_cards and (cards := find_cards()):
            fix = INSTALL_EXTRA if is_absent and has_usual_build(cards[0]) else how_to_install(cards[0])
            raise UnusableError(f"{cards[0].name} needs torch, but {cause}. {fix}") from None
        raise UnusableError(f"{cause}. {INSTALL_EXTRA}") from None
