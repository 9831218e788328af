"""The cache's pages on a device, and copies out of them and into them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loadstone.backends.native.memory import head_bytes
from loadstone.backends.native.pages import by_head, locate
from loadstone.backends.torch.page_formats import bytes_of, forms_of, from_native, joined, parted, to_native
from loadstone.backends.torch.recurrent import LayerStates
from loadstone.model.regions import Region
from loadstone.model.spec import CacheGroup, CacheSlot
from loadstone.model.stage import StageSpec

_BYTES_AT_ONCE = 16 << 20


def page_bytes(group: CacheGroup) -> int:
    return group.layers * group.kv_heads * _head_bytes(group)


def _head_bytes(group: CacheGroup) -> int:
    return sum(map(bytes_of, forms_of(group)))


@dataclass(frozen=True)
class LayerCache:
    """Contiguous tensors, by page and head, and then as `forms_of` says."""

    group: CacheGroup
    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    anchors: Tensor | None = None

    @property
    def parts(self) -> tuple[Tensor | None, ...]:
        return self.keys, self.values, self.key_scales, self.value_scales, self.anchors

    def clone(self) -> "LayerCache":
        return LayerCache(self.group, *(part.clone() for part in self.parts if part is not None))


class Pages:
    """Any thread may copy pages that no step is writing. Copies queue on its current stream, behind earlier steps."""

    def __init__(self, stage: StageSpec, counts: Sequence[int], place: torch.device) -> None:
        self._stage, self._counts, self._place = stage, counts, place
        self._parts = [
            [
                torch.empty((group.layers, count, group.kv_heads, *shape), dtype=dtype, device=place)
                for dtype, shape in forms_of(group)
            ]
            for group, count in zip(stage.cache_groups, counts, strict=True)
        ]

    def layer(self, slot: CacheSlot) -> LayerCache:
        return LayerCache(self._stage.cache_groups[slot.group], *(part[slot.layer] for part in self._parts[slot.group]))

    def states(self, slot: CacheSlot) -> LayerStates:
        return LayerStates(self._stage.cache_groups[slot.group], self._parts[slot.group][0][slot.layer])

    def clone(self) -> "Pages":
        twin = copy.copy(self)
        twin._parts = [[part.clone() for part in parts] for parts in self._parts]
        return twin

    def read(self, region: Region, pages: Sequence[int]) -> NDArray[np.uint8]:
        """As the native back end has them, by page, layer and head."""
        views, group = self._views(region, pages), self._stage.cache_groups[region.group]
        values = np.empty((len(pages), len(region.layers), len(region.kv_heads), head_bytes(group)), np.uint8)
        for some in self._batches(region, pages):
            target = torch.from_numpy(values[some])
            target.copy_(to_native(self._take(views, pages[some]), group).view_as(target))
        return values

    def write(self, region: Region, pages: Sequence[int], values: NDArray[np.uint8]) -> None:
        """What `read` gave, in either back end. The pages are complete when it returns."""
        views, group = self._views(region, pages), self._stage.cache_groups[region.group]
        values = by_head(values, group, region, len(pages))
        for some in self._batches(region, pages):
            heads = torch.tensor(values[some], device=self._place).flatten(0, 2)
            self._put(views, pages[some], from_native(heads, group))

    def bytes_on_device(self, region: Region, pages: int) -> int:
        """The length of what `read_on_device` gives for so many pages."""
        return pages * region.size * _head_bytes(self._stage.cache_groups[region.group])

    def read_on_device(self, region: Region, pages: Sequence[int]) -> Tensor:
        """Bytes that only `write_on_device` understands, page after page. They are ready in stream order."""
        return joined(self._take(self._views(region, pages), pages)).flatten()

    def write_on_device(self, region: Region, pages: Sequence[int], values: Tensor) -> None:
        """The pages are complete when it returns."""
        views, group = self._views(region, pages), self._stage.cache_groups[region.group]
        size = self.bytes_on_device(region, len(pages))
        if (values.dtype, values.numel()) != (torch.uint8, size):
            raise ValueError(f"these pages hold {size} of uint8, not {values.numel()} of {values.dtype}")
        if size:
            self._put(views, pages, parted(values.view(-1, _head_bytes(group)), forms_of(group)))

    def _views(self, region: Region, pages: Sequence[int]) -> list[Tensor]:
        """By page, layer and head."""
        layers, heads = locate(self._stage, self._counts, region, pages)
        return [part[layers, :, heads].transpose(0, 1) for part in self._parts[region.group]]

    def _batches(self, region: Region, pages: Sequence[int]) -> Iterator[slice]:
        if size := self.bytes_on_device(region, 1):
            count = max(1, _BYTES_AT_ONCE // size)
            yield from (slice(first, first + count) for first in range(0, len(pages), count))

    def _take(self, views: Sequence[Tensor], pages: Sequence[int]) -> list[Tensor]:
        index = torch.tensor(pages, dtype=torch.int64, device=self._place)
        return [view[index].flatten(0, 2) for view in views]

    def _put(self, views: Sequence[Tensor], pages: Sequence[int], parts: Sequence[Tensor]) -> None:
        index = torch.tensor(pages, dtype=torch.int64, device=self._place)
        for view, part in zip(views, parts, strict=True):
            view[index] = part.unflatten(0, (len(pages), *view.shape[1:3]))
        index[0].item()  # Waits for this stream alone, on any kind of device.
