"""The cache's pages, and copies out of them and into them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from loadstone.backends.native.memory import head_bytes, reserve_pages
from loadstone.model.portions import counted_from
from loadstone.model.regions import Region
from loadstone.model.spec import CacheGroup
from loadstone.model.stage import StageSpec


def locate(spec: StageSpec, counts: Sequence[int], region: Region, pages: Sequence[int]) -> tuple[slice, slice]:
    """Which of a stage's own layers and heads a region means. `counts` are the sizes of its cache groups."""
    held = next((each for each in spec.regions if each.group == region.group), None)
    if held is None or region.within(held) != region:
        raise ValueError(f"{region} is not held here")
    if not all(0 <= page < counts[region.group] for page in pages):
        raise ValueError("a page is outside the cache")
    layers, heads = counted_from(held.layers.start, region.layers), counted_from(held.kv_heads.start, region.kv_heads)
    return slice(layers.start, layers.stop), slice(heads.start, heads.stop)


def by_head(values: NDArray[np.uint8], group: CacheGroup, region: Region, pages: int) -> NDArray[np.uint8]:
    """Exported pages, by page, layer and head."""
    if values.dtype != np.uint8:
        raise ValueError(f"pages hold uint8, not {values.dtype}")
    return values.reshape(pages, len(region.layers), len(region.kv_heads), head_bytes(group))


class Pages:
    def __init__(self, spec: StageSpec, counts: Sequence[int]) -> None:
        self._spec, self._counts = spec, counts
        self.caches = [reserve_pages(group, count) for group, count in zip(spec.cache_groups, counts, strict=True)]

    def read(self, region: Region, pages: Sequence[int]) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self._view(region, pages)[list(pages)])

    def write(self, region: Region, pages: Sequence[int], values: NDArray[np.uint8]) -> None:
        view = self._view(region, pages)
        view[list(pages)] = by_head(values, self._spec.cache_groups[region.group], region, len(pages))

    def _view(self, region: Region, pages: Sequence[int]) -> NDArray[np.uint8]:
        """By page, layer and head."""
        layers, heads = locate(self._spec, self._counts, region, pages)
        group, cache = self._spec.cache_groups[region.group], self.caches[region.group]
        return cache.reshape(len(cache), group.layers, group.kv_heads, head_bytes(group))[:, layers, heads]
