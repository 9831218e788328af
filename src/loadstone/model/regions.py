"""Parts of a cache page in the whole model's numbers, so that copies of a model that are cut differently can trade."""

from collections.abc import Sequence
from dataclasses import dataclass

from loadstone.model.portions import counted_from, kv_portions, overlap
from loadstone.model.share import Share
from loadstone.model.spec import Attention, Mixer, ModelSpec


@dataclass(frozen=True)
class Region:
    group: int
    layers: range
    """As the group counts them."""
    kv_heads: range

    @property
    def size(self) -> int:
        return len(self.layers) * len(self.kv_heads)

    def within(self, other: "Region") -> "Region":
        return Region(self.group, overlap(self.layers, other.layers), overlap(self.kv_heads, other.kv_heads))


def regions_of(spec: ModelSpec, share: Share, borrowed: bool = True) -> tuple[Region, ...]:
    """What a share keeps of each cache group from step to step. An encoder's own layers keep nothing."""
    own = counted_from(len(spec.encoder.layers) if spec.encoder else 0, share.layers)
    bodies = (block.body for index, layer in enumerate(spec.layers) if index in own for block in layer)
    slots = [body.cache for body in bodies if isinstance(body, Mixer) and (borrowed or not _borrows(body))]

    def layers(group: int) -> range:
        used = [slot.layer for slot in slots if slot.group == group]
        return range(min(used), max(used) + 1) if used else range(0)

    return tuple(
        Region(index, layers(index), kv_portions(group.kv_heads, share.ranks)[share.rank])
        for index, group in enumerate(spec.cache_groups)
    )


def routes(spec: ModelSpec, sources: Sequence[Share], target: Share) -> list[tuple[int, Region]]:
    """Which of one whole model's shares gives what to the target. Of a head that several have, one gives it."""
    wanted = regions_of(spec, target)
    givers: dict[Region, int] = {}
    for index, source in enumerate(sources):
        for held in regions_of(spec, source, borrowed=False):
            if (region := held.within(wanted[held.group])).size:
                givers.setdefault(region, index)
    if sum(region.size for region in givers) != sum(region.size for region in wanted):
        raise ValueError("the sources are not one whole model")
    return [(index, region) for region, index in givers.items()]


def _borrows(body: Mixer) -> bool:
    return isinstance(body, Attention) and body.sharing_role in ("borrows", "recomputes")
