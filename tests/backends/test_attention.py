import itertools

import numpy as np
import pytest

from loadstone.model.spec import Attention, CacheGroup, CacheSlot

SHAPES = [(4, 2, 64), (3, 3, 12), (7, 1, 100), (50, 1, 16), (2, 1, 512)]  # heads, key-value heads, head size


def attention(bench, q, k, v, threads=2):
    size, tables = q.shape[2], [bench.weight(x.reshape(len(x), -1)) for x in (q, k, v)]
    ops = bench.record([CacheGroup(3, k.shape[1], size)], pages=32, threads=threads)
    layer = Attention(None, None, None, None, size, size**-0.5, None, CacheSlot(0, 1))
    return ops.attend(*map(ops.embed, tables), layer)


def expected(q, k, v):
    shared = q.shape[1] // k.shape[1]
    k, v = (np.repeat(x.astype(np.float16).astype(np.float64), shared, axis=1).swapaxes(0, 1) for x in (k, v))
    scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * q.shape[2] ** -0.5 + np.triu(np.full((len(q),) * 2, -np.inf), 1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(q), -1)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), SHAPES)
def test_matches_numpy_and_is_the_same_in_any_chunks(bench, rng, heads, kv_heads, size):
    q, k, v = (rng.normal(0, 1.5, (560, count, size)).astype(np.float32) for count in (heads, kv_heads, kv_heads))
    whole = bench.run(attention(bench, q, k, v, threads=1), range(560), pages=range(18))
    np.testing.assert_allclose(whole, expected(q, k, v), atol=3e-5)

    out, pages = attention(bench, q, k, v, threads=3), rng.permutation(32)
    cuts = [0, 1, 2, 31, 33, 250, 255, 259, 260, 511, 512, 513, 559, 560]
    chunks = [bench.run(out, range(a, b), start=a, pages=pages) for a, b in itertools.pairwise(cuts)]
    np.testing.assert_array_equal(np.concatenate(chunks), whole)


def test_scores_far_beyond_16_bits(bench, rng):
    q, k, v = (rng.normal(0, spread, (300, 1, 16)).astype(np.float32) for spread in (3000, 3000, 1))
    got = bench.run(attention(bench, q, k, v), range(300), pages=range(10))
    np.testing.assert_allclose(got, expected(q, k, v), atol=1e-6)


def test_what_an_earlier_sequence_left_in_a_page_is_never_read(bench, rng):
    q, k, v = (rng.normal(0, 1, (42, 2, 20)).astype(np.float32) for _ in range(3))
    k[10:], v[10:] = np.nan, np.inf
    out = attention(bench, q, k, v)
    assert not np.isfinite(bench.run(out, range(10, 42))).any()
    np.testing.assert_allclose(bench.run(out, range(10)), expected(q[:10], k[:10], v[:10]), atol=1e-5)


def test_values_are_stored_as_the_nearest_half(bench, rng):
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([ties, -np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
    v = np.resize(values, (1, 190, 512))
    got = bench.run(attention(bench, np.zeros_like(v), np.zeros_like(v), v), [0])
    np.testing.assert_array_equal(got.ravel(), v.astype(np.float16).ravel())
