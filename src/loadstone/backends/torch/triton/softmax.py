"""What both attention kernels do: a tile of queries meets one head's keys, a tile at a time, in a running softmax."""

import triton
import triton.language as tl

from loadstone.backends.torch.triton.pages import PAGE

LOWEST = tl.constexpr(-3e38)
"""Where the highest score starts. It is finite, so that a row may see nothing of the first tiles."""
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def sweep(
    queries: tl.tensor, heads: tl.tensor, positions: tl.tensor, ends: tl.tensor, window: tl.tensor, begin: tl.tensor,
    stop: tl.tensor, table: tl.tensor, kv_head: tl.tensor, cache: tl.tuple, scoring: tl.tuple, KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr, EXACT: tl.constexpr,
    MASKS_ALL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each query's weighted sum of values, its highest score in powers of two, and the sum of its weights.

    `queries` points at each. Only keys from `begin` to `stop` are read, which are whole tiles unless no row sees more.
    """
    columns = tl.arange(0, COLUMNS)[None, :]
    query = tl.load(queries[:, None] + columns, columns < SIZE, 0).to(tl.float32)
    zeros = tl.zeros(ends.shape, tl.float32)
    unit = zeros + 1
    if not EXACT:  # Powers of two bring any query into float16's range, and round nothing.
        largest = tl.maximum(tl.max(tl.abs(query), 1), 1e-30)
        unit = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * (1 / 1024)
        query = (query * (1 / unit)[:, None]).to(tl.float16)
    rows = query, unit, heads, positions, ends - window, ends
    source = table, kv_head, begin, stop
    state = tl.zeros(query.shape, tl.float32), zeros + LOWEST, zeros, zeros

    # The loops count from zero, or Triton 3.7 forgets what is aligned and loads values one by one.
    first, last = begin // KEYS, tl.cdiv(stop, KEYS)
    seen_from, skipped = last, 0
    if not MASKS_ALL:  # All rows see all of the tiles in the middle.
        seen_from = tl.cdiv(tl.maximum(tl.max(ends) - window, 0), KEYS)
        skipped = tl.maximum(tl.min(ends) // KEYS - seen_from, 0)
        for tile in range(skipped):
            state = _meet(state, rows, seen_from + tile, source, cache, scoring, KV_HEADS, PADDED, KEYS, False)
    for edge in range(last - skipped - first):
        tile = first + edge + tl.where(first + edge < seen_from, 0, skipped)
        state = _meet(state, rows, tile, source, cache, scoring, KV_HEADS, PADDED, KEYS, True)
    mixed, highest, total, mixed_unit = state
    if cache[4] is not None:
        mixed *= mixed_unit[:, None]
    return mixed, highest, total


@triton.jit
def with_sinks(total: tl.tensor, highest: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The sum of the weights. A sink far above the highest score makes it infinite, and so the result zero."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - highest)
    return total


@triton.jit
def _meet(
    state: tl.tuple, rows: tl.tuple, tile: tl.tensor, source: tl.tuple, cache: tl.tuple, scoring: tl.tuple,
    KV_HEADS: tl.constexpr, PADDED: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    mixed, highest, total, mixed_unit = state
    query, unit, heads, positions, firsts, ends = rows
    table, kv_head, begin, stop = source
    keys, values, key_scales, value_scales, anchors = cache

    places, columns = tile * KEYS + tl.arange(0, KEYS), tl.arange(0, query.shape[1])
    present = (places >= begin) & (places < stop) if MASKED else tl.full([KEYS], True, tl.int1)
    page = tl.load(table + tile // (PAGE // KEYS)).to(tl.int64) * KV_HEADS + kv_head
    slots = page * PAGE + tile % (PAGE // KEYS) * KEYS + tl.arange(0, KEYS)
    offsets, inside = slots[:, None] * PADDED + columns[None, :], present[:, None] & (columns < PADDED)[None, :]

    scores = tl.dot(query, _widened(tl.load(keys + offsets, inside, 0), query.dtype).T, input_precision="ieee")
    if anchors is not None:
        # Once for each key, so that it is fetched ahead as they are, and goes straight to the tensor cores.
        anchor = tl.load(anchors + (slots // PAGE)[:, None] * PADDED + columns[None, :], inside, 0)
        value_scale = tl.load(value_scales + slots, present, 0)
        key_scale = tl.load(key_scales + slots, present, 0) + 0 * value_scale  # A value's NaN goes by way of its key.
        scores = tl.dot(query, anchor.to(query.dtype).T, scores * key_scale[None, :], input_precision="ieee")
    scores = _placed(scores, unit, heads, places[None, :] - positions[:, None], scoring)
    if MASKED:
        seen = (places[None, :] >= firsts[:, None]) & (places[None, :] < ends[:, None])
        scores = tl.where(seen, scores, float("-inf"))

    higher = tl.maximum(highest, tl.max(scores, 1))
    weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
    total = total * fading + tl.sum(weights, 1)
    if anchors is not None:  # Scales of any size go into the weights, which are kept as shares of the largest so far.
        weights *= tl.where(value_scale == value_scale, value_scale, 0)[None, :]
        faded = mixed_unit * fading
        mixed_unit = tl.maximum(tl.maximum(faded, tl.max(weights, 1)), 1e-37)
        inverse = 1 / mixed_unit
        weights, fading = weights * inverse[:, None], faded * inverse
    value = _widened(tl.load(values + offsets, inside, 0), query.dtype)
    mixed = tl.dot(weights.to(query.dtype), value, mixed * fading[:, None], input_precision="ieee")
    return mixed, higher, total, mixed_unit


@triton.jit
def _placed(scores: tl.tensor, unit: tl.tensor, heads: tl.tensor, distances: tl.tensor, scoring: tl.tuple) -> tl.tensor:
    """Scaled, capped and biased, as powers of two."""
    scale, soft_cap, biases, furthest = scoring
    if soft_cap is None:
        scores *= (unit * (scale * _LOG2_E))[:, None]
    else:
        growth = tl.exp2(scores * (unit * (2 * _LOG2_E * scale / soft_cap))[:, None])
        scores = soft_cap * _LOG2_E * (1 - 2 / (growth + 1))
    if biases is not None:
        columns = tl.minimum(tl.maximum(distances, -furthest), furthest) + furthest
        scores += _LOG2_E * tl.load(biases + heads[:, None] * (2 * furthest + 1) + columns)
    return scores


@triton.jit
def _widened(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.int8:  # A GPU converts integers slowly. These are the bits of 1152 + the code.
        stored = (stored.to(tl.int16) + 0x6480).to(tl.float16, bitcast=True) - 1152
    return stored.to(dtype)
