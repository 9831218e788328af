"""Samplers that drop unlikely tokens. Tokens that tie with the last one kept are kept too."""

import numpy as np
from numpy.typing import NDArray

from loadstone.sampling.params import SamplingParams

Weights = NDArray[np.float32]
"""Probabilities up to a common factor; the largest is 1."""


def lightest_kept(weights: Weights, params: SamplingParams) -> float:
    """The weight below which tokens are dropped: by top-k, then top-p among what is left, then min-p."""
    floor = 0.0
    if 0 < params.top_k < len(weights):
        floor = float(np.partition(weights, -params.top_k)[-params.top_k])
    if params.top_p < 1:
        floor = _top_p(weights[weights >= floor] if floor else weights, params.top_p)
    return max(floor, params.min_p)


def _top_p(weights: Weights, share: float) -> float:
    total = float(weights.sum(dtype=np.float64))
    # Tokens lighter than this cannot together reach the share that is dropped, so they need no sorting.
    negligible = 0.5 * (1 - share) * total / len(weights)
    heaviest = np.sort(weights[weights >= negligible])[::-1]
    last = int(np.searchsorted(np.cumsum(heaviest, dtype=np.float64), share * total))
    return float(heaviest[min(last, len(heaviest) - 1)])
