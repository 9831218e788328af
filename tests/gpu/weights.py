"""Random tensors of any encoding, with their values by an independent decoder."""

from dataclasses import dataclass, field

import numpy as np
import torch

from loadstone.checkpoint import Tensor
from tests import blocks

KINDS = [
    *("BF16", "Q8_0", "Q5_1", "Q2_K", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4", "IQ1_M", "IQ3_S"),
    *("INT3_G16_F32", "INT4_G128_F16", "F8_E4M3_G128_F32", "F8_E5M2_G16_F32"),
]
"""Between them they take every branch of the decoders."""


@dataclass(frozen=True)
class Held(Tensor):
    stored: np.ndarray = field(compare=False)
    order: np.ndarray | None = field(default=None, compare=False)

    def stored_rows(self, start, stop):
        rows = self.stored[start:stop]
        rows.flags.writeable = False  # As a file's are.
        return rows

    def column_order(self):
        return self.order

    @property
    def may_be_reordered(self):
        return self.order is not None

    @property
    def expected(self):
        values = blocks.decoded(self.stored.repeat(2, 0), self.encoding)[::2]  # It cannot view a lone odd row.
        return values if self.order is None else values[:, np.argsort(self.order)]


def held(encoding, stored, columns, order=None):
    stored = np.ascontiguousarray(stored).view(np.uint8)
    return Held("weight", (len(stored), columns), encoding, stored.nbytes, stored, order)


def random_tensor(encoding, rows, columns, rng, reordered=False):
    order = rng.permutation(columns).astype(np.int32) if reordered else None
    return held(encoding, blocks.random_rows(encoding, rows, columns, rng), columns, order)


def assert_near(result, expected, dtype, roundings=1):
    """Within a few roundings to `dtype` of the values' usual size."""
    assert result.dtype == torch.float32
    assert result.shape == expected.shape
    if expected.size:
        error = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype] * np.mean(expected**2) ** 0.5
        np.testing.assert_allclose(result.cpu().numpy(), expected, rtol=0, atol=roundings * error)
