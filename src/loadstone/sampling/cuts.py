"""The twin's recipes in the form that a device takes: as numbers, which are the same for any order of the stages.

Each stage keeps the tokens within some gap below the best logit. Only top-p depends on what was dropped before it.
"""

import math
from typing import NamedTuple

from loadstone.sampling.params import SamplingParams

WIDEST_GAP = 1e30
HOTTEST = 100
"""Beyond this temperature, many different logits round to one weight, and the twin takes those for ties."""


class Cuts(NamedTuple):
    """In the order in which they apply, and 0 for a count or share that is off. A token weighs 2 ** (-gap * rate)."""

    first_gap: float = WIDEST_GAP
    first_count: int = 0
    share: float = 0.0
    last_count: int = 0
    last_gap: float = WIDEST_GAP
    share_rate: float = 0.0
    rate: float = 0.0
    """Of the draw. 0 takes the best token."""

    @property
    def depth(self) -> float:
        """How many of the best tokens must be put in order to find the cuts."""
        return self.first_count or (math.inf if self.share else self.last_count)


def cuts_of(stages: tuple[str, ...], params: SamplingParams) -> Cuts:
    def is_after(name: str, other: str) -> bool:
        return other in stages[: stages.index(name)]

    def temperature_at(name: str) -> float:
        return params.temperature if is_after(name, "temperature") else 1

    cuts = Cuts(rate=math.log2(math.e) / params.temperature)
    if "top_p" in stages:
        cuts = cuts._replace(share=max(params.top_p, 1e-30), share_rate=math.log2(math.e) / temperature_at("top_p"))
    if "top_k" in stages:
        count = min(params.top_k, 1 << 30)
        cuts = cuts._replace(last_count=count) if is_after("top_k", "top_p") else cuts._replace(first_count=count)
    if "min_p" in stages:
        gap = abs(math.log(params.min_p)) * temperature_at("min_p")
        cuts = cuts._replace(last_gap=gap) if is_after("min_p", "top_p") else cuts._replace(first_gap=gap)
    return cuts
