"""Which build of torch runs on a card, and how to install it."""

import shlex
import sys

from loadstone.backends.cards import Card

INSTALL_EXTRA = "Run: pip install 'loadstone[gpu]'"

# Builds for CUDA 13 begin at Turing, and those for 12.6 end at Hopper. A build needs a driver of its major version.
_MAXWELL, _TURING, _BLACKWELL = 50, 75, 100
_CUDA_12, _CUDA_13 = 12000, 13000


def has_usual_build(card: Card) -> bool:
    """The one for CUDA 13, which pip installs by itself."""
    return (card.capability or 0) >= _TURING and card.driver >= _CUDA_13


def how_to_install(card: Card) -> str:
    if card.capability is None:
        return _command("ROCm", "auto")
    if card.capability < _MAXWELL:
        return f"No build of torch 2 runs on a card as old as sm_{card.capability}."
    if has_usual_build(card):
        return _command("CUDA 13.0", "cu130")
    if card.capability >= _BLACKWELL:
        return _command("CUDA 12.8", "cu128")
    command = _command("CUDA 12.6", "cu126")
    return command if card.driver >= _CUDA_12 else f"Update NVIDIA's driver to 525 or later. {command}"


def _command(platform: str, backend: str) -> str:
    python = shlex.quote(sys.executable)
    return (
        f"Install torch's build for {platform}. With pip, choose {platform} on PyTorch's install page, or on that "
        "of its previous versions. With uv, run: "
        f"uv pip install --python {python} --reinstall-package torch torch --torch-backend={backend}"
    )
