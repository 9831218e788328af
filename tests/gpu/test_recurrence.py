"""The gated delta rule in both flavours, against transformers' token-by-token version and the native kernels."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from loadstone.backends.native import Machine
from loadstone.backends.native.steps import Bounds
from loadstone.backends.torch.plain import recurrence as plain
from loadstone.backends.torch.recurrent import Rule
from loadstone.backends.torch.steps import Indices
from loadstone.backends.torch.triton import recurrence as triton
from loadstone.model.regions import Region
from loadstone.model.spec import CacheGroup, CacheSlot, Recurrence
from loadstone.model.step import NO_PAGE, Piece, StepLimits
from tests.backends.conftest import Bench
from tests.backends.test_recurrence import KEY_HEADS, recorded
from tests.gpu.attending import as_columns, poisoned_pages

pytestmark = [
    pytest.mark.parametrize("kernels", [plain, triton], ids=["plain", "triton"]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter's numpy, on overflowing.
]

PAGES, SLOT = 8, CacheSlot(0, 1)
SMALL = 8, Recurrence(1, 16, 4)


class Text:
    """A token's id is its row of the inputs, which in the right text is its position."""

    def __init__(self, kernels, place, rng, folder, key_size, state):
        self.bench, self._kernels, self._place = Bench(folder, Machine().instruction_set), kernels, place
        self.native, self.expected = recorded(self.bench, rng, key_size, state)
        *self._inputs, biases, rates, a, b, c = (each.to_float32() for each in self.bench._tensors.values())
        filters = np.concatenate([each.reshape(KEY_HEADS, -1, state.taps) for each in (a, b, c)], 1).transpose(2, 0, 1)
        self._rule = Rule(*(torch.tensor(each.copy(), device=place) for each in (filters, biases, rates)))
        self._group = CacheGroup(2, KEY_HEADS, key_size, 2, recurrence=state)
        self.pages = poisoned_pages([self._group], PAGES + 1, place)

    def run(self, *pieces, rows=None, kernels=None):
        indices = Indices(pieces, Bounds(len(self.expected), None, [self._group], [PAGES], StepLimits(200, 0)))
        flat, places = indices.packed(rows)
        step = indices.rows_in(torch.tensor(flat, device=self._place), places, 1 << 30)
        given = (as_columns(each[step.token_ids.tolist()], self._place) for each in self._inputs)
        out = (kernels or self._kernels).recur(*given, self._rule, self.pages.states(SLOT), step.reaches[0])
        return out[: indices.tokens].cpu().numpy()

    def quickly(self, *pieces):
        """The interpreter is slow."""
        self.run(*pieces, kernels=plain)

    def check(self, *pieces, rows=None):
        self.assert_right(self.run(*pieces, rows=rows), [token for each in pieces for token in each.token_ids])

    def assert_right(self, readings, positions):
        np.testing.assert_allclose(readings, self.expected[positions], atol=2e-5 * np.abs(self.expected).max())


def piece(start, stop, *table):
    return Piece(tuple(range(start, stop)), start, (table,), 0)


@pytest.mark.parametrize(("key_size", "state"), [(21, Recurrence(3, 16, 1)), (8, Recurrence(1, 32, 7))], ids=str)
def test_heads_of_any_shape(kernels, place, rng, tmp_path, key_size, state):
    text = Text(kernels, place, rng, tmp_path, key_size, state)
    text.quickly(piece(0, 126, NO_PAGE, NO_PAGE, NO_PAGE, 4))
    text.check(piece(126, 129, NO_PAGE, NO_PAGE, NO_PAGE, 4, 1))
    text.check(piece(129, 130, *[NO_PAGE] * 4, 1))


def test_pieces_cut_anywhere_beside_each_other_and_after_wrong_guesses(kernels, place, rng, tmp_path):
    text, gone = Text(kernels, place, rng, tmp_path, *SMALL), NO_PAGE
    text.quickly(piece(0, 32, 0), piece(0, 23, 6))
    steps = [
        (piece(0, 1, 3), piece(32, 65, 0, gone, 1), piece(23, 32, 6)),
        (piece(1, 3, 3), piece(65, 66, gone, gone, 1), piece(32, 33, 6, 7)),
    ]
    with mock.patch.object(plain, "_FLOATS_AT_ONCE", 1):
        for step in steps:
            text.quickly(*(replace(each, token_ids=(149,) * len(each.token_ids)) for each in step))
            text.check(*step)


def test_rows_that_pad_a_graph_touch_only_the_spare_page(kernels, place, rng, tmp_path):
    text = Text(kernels, place, rng, tmp_path, *SMALL)
    text.quickly(piece(0, 30, 2))
    before = text.pages.clone()
    text.check(piece(0, 2, 5), piece(30, 33, 2, 0), rows=7)
    text.check(piece(33, 34, 2, 0), piece(2, 3, 5))
    for slot, pages in [(SLOT, [1, 3, 4, 6, 7]), (CacheSlot(0, 0), range(PAGES + 1))]:
        assert text.pages.states(slot).floats[list(pages)].isnan().all()
    assert torch.equal(*(each.states(SLOT).parts.deltas[2, :, :, :30] for each in (text.pages, before)))


def test_either_back_end_goes_on_from_the_others_pages(kernels, place, rng, tmp_path):
    text = Text(kernels, place, rng, tmp_path, 21, Recurrence(2, 16, 4))
    native_pages, whole = text.bench._recorder._caches[0], Region(0, range(2), range(KEY_HEADS))
    text.bench.run(text.native, range(63), pages=[NO_PAGE, 0])
    text.pages.write(whole, [0], native_pages[:1])
    text.check(piece(63, 66, NO_PAGE, 0, 1))
    native_pages[1] = text.pages.read(whole, [1]).ravel()
    text.assert_right(text.bench.run(text.native, range(66, 99), 66, [NO_PAGE, NO_PAGE, 1, 2]), range(66, 99))
