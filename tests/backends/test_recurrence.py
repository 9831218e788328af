"""The gated delta rule, against transformers' token-by-token version."""

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from loadstone.model.spec import CacheGroup, CacheSlot, GatedDelta, Recurrence
from loadstone.model.step import NO_PAGE, pages_for

TOKENS, KEY_HEADS = 150, 2


def recorded(bench, rng, key_size, state):
    """The operation's result, and what it should be."""
    heads = KEY_HEADS * state.sharers
    widths = [KEY_HEADS * key_size] * 2 + [heads * state.value_size]
    inputs = [rng.standard_normal((TOKENS, width), np.float32) for width in (*widths, heads, heads)]
    filters = [rng.standard_normal((width, state.taps), np.float32) for width in widths]
    biases, rates = rng.standard_normal(heads, np.float32), np.geomspace(1e-3, 100, heads, dtype=np.float32)
    tables = list(map(bench.weight, inputs))
    terms = bench.weight(biases), bench.weight(rates), tuple(bench.weight(each.ravel()) for each in filters)
    rule = GatedDelta(*[None] * 6, *terms, None, None, key_size, CacheSlot(0, 1))
    ops = bench.record([CacheGroup(2, KEY_HEADS, key_size, 2, recurrence=state)], pages=8)
    *mixed, strengths, decays = map(ops.embed, tables)
    result = ops.recur(mixed, strengths, decays, rule)

    def convolved(x, taps, size):
        x = torch.conv1d(torch.tensor(x).T, torch.tensor(taps)[:, None], padding=state.taps - 1, groups=len(taps))
        return torch.nn.functional.silu(x.T[:TOKENS]).reshape(1, TOKENS, -1, size)

    heard = map(convolved, inputs, filters, (key_size, key_size, state.value_size))
    logarithms = -torch.tensor(rates) * torch.nn.functional.softplus(torch.tensor(inputs[4] + biases))
    expected, _ = torch_recurrent_gated_delta_rule(
        *heard, g=logarithms[None], beta=torch.tensor(inputs[3])[None].sigmoid(), use_qk_l2norm_in_kernel=True
    )
    return result, expected.reshape(TOKENS, -1).numpy()


@pytest.mark.parametrize(
    ("key_size", "state"),
    [(128, Recurrence(2, 128, 4)), (21, Recurrence(3, 48, 1)), (8, Recurrence(1, 16, 32))],
    ids=str,
)
def test_readings_are_right_and_the_same_however_a_text_is_cut(bench, rng, key_size, state):
    result, expected = recorded(bench, rng, key_size, state)
    whole = bench.run(result, range(TOKENS), pages=[*[NO_PAGE] * 4, 7])
    np.testing.assert_allclose(whole, expected, atol=2e-5 * np.abs(expected).max())

    start = 0
    for count in (1, 30, 1, 1, 2, 61, 1, 53):
        # As if it were a wrong guess, which the right tokens then replace.
        bench.run(result, [0] * 40, start, range(pages_for(start + 40)))
        piece = bench.run(result, range(start, start + count), start, range(pages_for(start + count)))
        np.testing.assert_array_equal(piece, whole[start : (start := start + count)])
