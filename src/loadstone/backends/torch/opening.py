"""Makes a Device, once a real kernel has run on it. Each function raises UnusableError, with the cause and the fix."""

import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from loadstone.backends.builds import how_to_install
from loadstone.backends.cards import Card, UnusableError, find_cards
from loadstone.backends.torch.device import Device, is_out_of_memory
from loadstone.backends.torch.flavour import first_line, flavour_for

logger = logging.getLogger(__name__)

_AMD_WITHOUT_BFLOAT16 = re.compile(r"gfx(8..|90[0-69c]|10..)")


def open_gpus(dtype: str) -> Iterator[Device]:
    """At least one. Each is opened only when it is asked for."""
    faults: list[str] = []
    found = False
    for index in range(_count()):
        try:
            device = open_gpu(index, dtype)
        except UnusableError as error:
            faults.append(str(error))
            continue
        found = True
        _pass_over(faults)
        yield device
    if not found:
        raise UnusableError("\n".join(faults))
    _pass_over(faults)


def open_gpu(index: int, dtype: str) -> Device:
    if index >= (count := _count()):
        raise UnusableError(f"The last GPU that torch sees is cuda:{count - 1}. Name another, or leave device out.")
    place, name = torch.device("cuda", index), f"cuda:{index}"
    try:
        with warnings.catch_warnings(action="ignore"):  # Of cards that it was not built for, which we tell ourselves.
            card = torch.cuda.get_device_properties(index)
        name = f"{card.name} ({name})"
        _require_a_build(card, name, index)
        chosen = _dtype_for(card, name, dtype)
        with torch.cuda.device(index):
            _try_kernels(place, chosen)
            return Device(place, chosen, flavour_for(place, name, _capability(card)), card.name)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        is_taken = is_out_of_memory(error) or "busy or unavailable" in str(error)
        fix = "Stop the programs that hold it, or name another device." if is_taken else _advice(index)
        raise UnusableError(f"A small kernel fails on {name}: {first_line(error)}. {fix}") from None


def open_other(kind: str, dtype: str) -> Device:
    """The CPU or MPS."""
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UnusableError("MPS needs a Mac with Apple silicon, and torch's build for it. Leave device out.")
    place, name, usual = torch.device(kind), *(("Apple's GPU", "float16") if kind == "mps" else ("the CPU", "float32"))
    chosen = getattr(torch, usual if dtype == "auto" else dtype)
    try:
        _try_kernels(place, chosen)
    except (RuntimeError, TypeError) as error:
        raise UnusableError(f"A small kernel fails on {name}: {first_line(error)}. Try another dtype.") from None
    return Device(place, chosen, flavour_for(place, name, None), name)


def _pass_over(faults: list[str]) -> None:
    while faults:
        logger.warning("A GPU is left out. %s", faults.pop(0))


def _count() -> int:
    with warnings.catch_warnings(record=True, action="always") as said:  # That is how torch tells of an old driver.
        if torch.cuda.is_available():
            return int(torch.cuda.device_count())
    if not (cards := find_cards()):
        raise UnusableError("No GPU is found. Check its driver and CUDA_VISIBLE_DEVICES, or leave device out.")
    card = cards[0]
    needed, version = ("ROCm", torch.version.hip) if card.capability is None else ("CUDA", torch.version.cuda)
    if not version:
        cause = f"was built without {needed}"
    elif card.capability and int(version.partition(".")[0]) > card.driver // 1000:
        cause = (
            f"needs a driver for CUDA {version}, where this one is for {card.driver // 1000}.{card.driver % 1000 // 10}"
        )
    else:
        cause = "does not see it" + (f" ({first_line(said[0].message)})" if said else "")
    raise UnusableError(f"{card.name} is there, but torch {torch.__version__} {cause}. {how_to_install(card)}")


def _capability(card: Any) -> int | None:
    return None if torch.version.hip else int(10 * card.major + card.minor)


def _require_a_build(card: Any, name: str, index: int) -> None:
    """Before any kernel, since ROCm may end the process at one that it lacks."""
    built = torch.cuda.get_arch_list()
    if (capability := _capability(card)) is None:
        target = card.gcnArchName.partition(":")[0]
        fits = any(each.partition(":")[0] == target or "generic" in each for each in built)
    else:
        # Machine code runs on later cards of its generation, and PTX on all later ones.
        target, codes = f"sm_{capability}", re.findall(r"(sm|compute)_(\d+)", " ".join(built))
        fits = any(int(n) <= capability and (kind == "compute" or int(n) // 10 == card.major) for kind, n in codes)
    if built and not fits:
        cause = f"{name} is {target}, but torch {torch.__version__} was built only for {', '.join(built)}"
        raise UnusableError(f"{cause}. {_advice(index)}")


def _advice(index: int) -> str:
    cards = [] if torch.version.hip else find_cards()
    return how_to_install(cards[index] if index < len(cards) else Card("AMD"))


def _dtype_for(card: Any, name: str, dtype: str) -> torch.dtype:
    """torch.cuda.is_bf16_supported also says yes where bfloat16 is only emulated."""
    if torch.version.hip:
        has_bfloat16 = not _AMD_WITHOUT_BFLOAT16.fullmatch(card.gcnArchName.partition(":")[0])
    else:
        has_bfloat16 = card.major >= 8
    if dtype not in ("auto", "bfloat16"):
        return getattr(torch, dtype)
    if dtype == "bfloat16" and not has_bfloat16:
        logger.warning("dtype is bfloat16, which %s lacks, so float16 is used.", name)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def _try_kernels(place: torch.device, dtype: torch.dtype) -> None:
    """One of torch's own, and one of the library that multiplies. The sums are exact in every type."""
    values = torch.arange(256).reshape(16, 16) % 3
    there = values.to(dtype).to(place)
    if not torch.equal(((there + 1) @ there).cpu().long(), (values + 1) @ values):
        raise RuntimeError("its result is wrong")
