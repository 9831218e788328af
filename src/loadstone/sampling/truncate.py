"""Samplers that drop unlikely tokens. Tokens that tie with the last one kept are kept too."""

import numpy as np
from numpy.typing import NDArray

from loadstone.sampling.params import SamplingParams

Weights = NDArray[np.float32]
"""Probabilities up to a common factor; the largest is 1."""


def candidates(below_best: NDArray[np.float32], params: SamplingParams) -> tuple[NDArray[np.intp] | None, Weights]:
    """The tokens that top-k, then top-p, then min-p keep (None for all), and their weights. Overwrites its input."""
    kept = None
    if 0 < params.top_k < len(below_best):  # On logits, since a huge temperature rounds their differences away.
        kept = np.flatnonzero(below_best >= np.partition(below_best, -params.top_k)[-params.top_k])
        below_best = below_best[kept]
    weights = np.exp(np.divide(below_best, np.float32(params.temperature), out=below_best), out=below_best)
    if floor := max(_top_p(weights, params.top_p) if params.top_p < 1 else 0, params.min_p):
        heavy = np.flatnonzero(weights >= floor)
        kept, weights = heavy if kept is None else kept[heavy], weights[heavy]
    return kept, weights


def _top_p(weights: Weights, share: float) -> float:
    total = float(weights.sum(dtype=np.float64))
    # Tokens lighter than this cannot together reach the share that is dropped, so they need no sorting.
    negligible = 0.5 * (1 - share) * total / len(weights)
    heaviest = np.sort(weights[weights >= negligible])[::-1]
    last = int(np.searchsorted(np.cumsum(heaviest, dtype=np.float64), share * total))
    return float(heaviest[min(last, len(heaviest) - 1)])
