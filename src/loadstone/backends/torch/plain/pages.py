"""Keys and values on their way into the cache's pages and out of them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from loadstone.backends.torch.cache import LayerCache
from loadstone.backends.torch.page_formats import hadamard_size, padded_size
from loadstone.backends.torch.reach import Reach
from loadstone.model.spec import CacheGroup
from loadstone.model.step import PAGE_TOKENS


def remember(keys: Tensor, values: Tensor, cache: LayerCache, reach: Reach) -> None:
    """A key or value that the cache cannot hold will give NaN, in just the rows that see it."""
    group = cache.group
    slots = slots_of(cache, reach, reach.table_starts, reach.positions[:, None])[..., 0]
    keys, values = in_stored_basis(keys, group), in_stored_basis(values, group)
    if group.dtype == "float16":
        keys, values = keys.half(), values.half()
        # An infinite key could pass as a weight of zero, and such a value would spoil rows that give it no weight.
        spoiled = ~(keys.isfinite() & values.isfinite()).all(2, keepdim=True)
        keys, values = keys.masked_fill(spoiled, torch.nan), values.masked_fill(spoiled, 0)
    else:
        keys, values = keys / hadamard_size(group), values / hadamard_size(group)
        keys = _as_codes(keys - _anchored(keys, cache.anchors, slots, reach), cache.key_scales, slots)
        values = _as_codes(values, cache.value_scales, slots)
    cache.keys.flatten(0, 2)[slots], cache.values.flatten(0, 2)[slots] = keys, values


def recall(cache: LayerCache, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 keys and values of slots that have been written. All values are finite."""
    keys, values = (_rows(part, slots).float() for part in (cache.keys, cache.values))
    if cache.group.dtype == "float16":
        return keys, values
    key_scales, value_scales = _scales(cache.key_scales, slots), _scales(cache.value_scales, slots)
    keys.mul_(key_scales + 0 * value_scales).add_(_rows(cache.anchors, slots // PAGE_TOKENS))
    return keys, values.mul_(value_scales.nan_to_num(0))


def slots_of(cache: LayerCache, reach: Reach, table_starts: Tensor, positions: Tensor) -> Tensor:
    """Where some positions of each of some sequences lie among all of a layer's keys: by sequence, head, position."""
    kv_heads = cache.group.kv_heads
    pages = reach.pages[table_starts[:, None] + positions // PAGE_TOKENS].long()
    heads = pages[:, None] * kv_heads + torch.arange(kv_heads, device=pages.device)[:, None]
    return heads * PAGE_TOKENS + positions[:, None] % PAGE_TOKENS


def in_stored_basis(x: Tensor, group: CacheGroup) -> Tensor:
    """By row and head."""
    heads = x.float().unflatten(1, (x.shape[1] // group.head_size, group.head_size))
    return _transformed(pad(heads, (0, padded_size(group) - group.head_size)), group)


def in_model_basis(heads: Tensor, group: CacheGroup) -> Tensor:
    return _transformed(heads, group)[..., : group.head_size].flatten(1)


def _transformed(heads: Tensor, group: CacheGroup) -> Tensor:
    if group.dtype == "float16":
        return heads
    size = hadamard_size(group)
    blocks = heads.reshape(-1, size)
    for _ in range(size.bit_length() - 1):
        evens, odds = blocks[:, 0::2], blocks[:, 1::2]
        blocks = torch.cat([evens + odds, evens - odds], 1)
    return blocks.view_as(heads)


def _anchored(keys: Tensor, anchors: Tensor, slots: Tensor, reach: Reach) -> Tensor:
    """Each row's anchor. A page's first key becomes that, and is either among these rows or has done so already."""
    anchors, heads, behind = anchors.flatten(0, 1), slots // PAGE_TOKENS, reach.positions % PAGE_TOKENS
    openers = (torch.arange(len(keys), device=keys.device) - behind).clamp(min=0)
    opened = (reach.table_starts[openers] == reach.table_starts) & (
        reach.positions[openers] == reach.positions - behind
    )
    anchors[heads] = chosen = torch.where(opened[:, None, None], keys[openers].half(), anchors[heads])
    return chosen


def _as_codes(x: Tensor, scales: Tensor, slots: Tensor) -> Tensor:
    """Stores their scales, which are NaN for all that is not finite."""
    largest = x.abs().amax(2, keepdim=True).clamp(min=1e-30)
    scales.view(-1, 1)[slots] = largest / 127 + 0 * largest
    return (x * (127 / largest)).round().to(torch.int8)


def _rows(part: Tensor, index: Tensor) -> Tensor:
    return part.flatten(0, -2).index_select(0, index.flatten()).unflatten(0, index.shape)


def _scales(part: Tensor, slots: Tensor) -> Tensor:
    return part.view(-1, 1)[slots]
