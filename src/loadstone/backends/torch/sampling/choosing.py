"""Which implementation chooses the tokens, and its input."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from loadstone.backends.torch.device import Device, is_out_of_memory
from loadstone.backends.torch.plain import sampling as plain
from loadstone.backends.torch.sampling.transfers import Arrays, upload
from loadstone.sampling.cuts import Cuts

logger = logging.getLogger(__name__)

Choose = Callable[[Tensor, plain.Recipes], Tensor]

_TRIALS = (
    Cuts(),
    Cuts(rate=2),
    Cuts(first_count=20, share=0.8, share_rate=0.5, rate=0.5),
    Cuts(first_gap=9, share=0.9, last_count=7, last_gap=5, share_rate=1, rate=0.2),
)


def with_recipes(
    cuts: Sequence[Cuts], chances: Sequence[float], others: Arrays, width: int, device: Device
) -> tuple[plain.Recipes, Mapping[str, Tensor]]:
    """Uploads both. The table comes first, since Triton compiles again for a tensor that is aligned differently."""
    table = np.array([(*each, chance) for each, chance in zip(cuts, chances, strict=True)], np.float32)
    sent, kinds = upload({"table": table, **others}, device), set(cuts)
    depth = int(min(width, max(each.depth for each in kinds)))
    return plain.Recipes(sent["table"], any(each.rate for each in kinds), depth), sent


def checked_choose(device: Device, width: int) -> Choose:
    """Triton's, if the device has that flavour and it agrees with its twin on rows of this width."""
    if device.flavour != "triton":
        return plain.choose
    below_zero = np.random.default_rng(0).normal(-40, 4, (len(_TRIALS), width))  # So a 0 past the end would win.
    recipes, _ = with_recipes(_TRIALS, [0.6] * len(_TRIALS), {}, width, device)
    logits = torch.from_numpy(below_zero.astype(np.float32)).to(device.place)
    expected = plain.choose(logits, recipes)
    try:
        from loadstone.backends.torch.triton.sampling import choose

        if choose(logits, recipes).equal(expected):
            return choose
        fault = "it chooses other tokens than its twin"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        fault = repr(error)
    logger.warning("Triton's sampling kernel does not work here, so torch samples, which is slower: %.300s", fault)
    return plain.choose
