"""Chooses the matrices that stay in their files, when memory cannot hold them all. Nothing is read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import UnionType
from typing import NamedTuple

from loadstone.backends.native import _kernels
from loadstone.backends.native.matrices import panel_bytes
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.views import unadapted
from loadstone.model.spec import (
    Attention,
    Embedding,
    Experts,
    FeedForward,
    Layer,
    Linear,
    Mixer,
    ModelSpec,
    Weight,
    parts_of,
)

_FEWEST_SLOTS, _MOST_SLOTS = 8, 128
_USUAL_SLOT_BYTES = 2 << 20


@dataclass(frozen=True)
class Overflow:
    tables: tuple[Tensor, ...] = ()
    """Of which a token needs one row."""
    experts: tuple[tuple[Tensor, ...], ...] = ()
    """Each one's up, gate and down, which are read once it is chosen."""
    layers: tuple[Tensor, ...] = ()
    """Those that are read ahead, in the order of their use."""
    bytes_per_token: int = 0
    """Read for each token of a lone answer, on average."""
    slots: int = 0
    slot_bytes: int = 0
    product_bytes: int = 0
    """Room for the panels of any one product."""

    @property
    def matrices(self) -> list[Tensor]:
        return [*self.tables, *(matrix for expert in self.experts for matrix in expert), *self.layers]

    @property
    def weight_bytes(self) -> int:
        return sum(map(panel_bytes, self.matrices))

    @property
    def buffer_bytes(self) -> int:
        """Experts and layers each have a ring of slots."""
        return (bool(self.experts) + bool(self.layers)) * self.slots * self.slot_bytes + self.product_bytes

    @property
    def saving(self) -> int:
        return self.weight_bytes - self.buffer_bytes


class _Candidate(NamedTuple):
    matrices: tuple[Tensor, ...]
    share_read: float
    """How much of it a token needs."""
    product_bytes: int
    is_expert: bool = False

    @property
    def nbytes(self) -> int:
        return sum(map(panel_bytes, self.matrices))


def choose_overflow(spec: ModelSpec, tensors: Mapping[Weight, Tensor], saving: int, ring_bytes: int) -> Overflow:
    """What saves that many bytes with the least reading, or else what saves the most."""
    stored = {weight: unadapted(tensor) for weight, tensor in tensors.items()}
    order = dict.fromkeys(_in_order_of_use(spec, stored))
    tables = _tables(spec, stored)
    best = start = Overflow(tables, bytes_per_token=sum(table.row_bytes for table in tables))
    chosen: list[_Candidate] = []
    for tier in _tiers(spec, stored):
        if best.saving >= saving:
            break
        whole = _with(start, chosen + tier, order, ring_bytes)
        chosen += _spread(tier, sum(each.nbytes for each in tier) - (whole.saving - saving))
        best = max(best, _with(start, chosen, order, ring_bytes), key=lambda overflow: overflow.saving)
    return best


def _tables(spec: ModelSpec, stored: Mapping[Weight, Tensor]) -> tuple[Tensor, ...]:
    """A table that is also the head stays in memory, as the head does: it would need a buffer of its own size."""
    multiplied = {stored[linear.weight] for linear in parts_of(spec, Linear)}
    embeddings = (*parts_of(spec, Embedding), *parts_of(spec.embedding.layer_inputs, Embedding))
    tables = dict.fromkeys(stored[embedding.table] for embedding in embeddings)
    return tuple(table for table in tables if table.lies_in_file and table not in multiplied)


def _tiers(spec: ModelSpec, stored: Mapping[Weight, Tensor]) -> Iterable[list[_Candidate]]:
    """What a token needs least comes first. Large matrices come before small ones, since a disk reads them faster."""
    seen = {stored[spec.head.linear.weight], *(stored[each.table] for each in parts_of(spec, Embedding))}

    def allowed(candidates: Iterable[_Candidate]) -> list[_Candidate]:
        kept = []
        for each in candidates:
            if all(matrix.lies_in_file and matrix not in seen for matrix in each.matrices):
                seen.update(each.matrices)
                kept.append(each)
        return kept

    def dense(layers: Iterable[Layer], kind: type | UnionType, share_read: float) -> Iterable[_Candidate]:
        for body in (block.body for layer in layers for block in layer):
            if isinstance(body, kind) and not isinstance(body, Experts):
                for product in _products(body, stored):
                    yield from (_Candidate((each,), share_read, sum(map(panel_bytes, product))) for each in product)

    def experts() -> Iterable[_Candidate]:
        for body in parts_of(spec, Experts):
            for products in (_products(expert, stored) for expert in body.experts):
                room = max(sum(map(panel_bytes, product)) for product in products)
                yield _Candidate(sum(products, ()), body.active / len(body.experts), room, is_expert=True)

    yield allowed(dense(spec.encoder.layers if spec.encoder else (), object, 0))
    yield allowed(experts())
    yield allowed(dense(spec.layers, FeedForward, 1))
    yield allowed(dense(spec.layers, Mixer, 1))


def _products(body: Mixer | FeedForward, stored: Mapping[Weight, Tensor]) -> list[tuple[Tensor, ...]]:
    """The matrices of each, in the order in which the kernels ask for them."""
    if isinstance(body, Mixer):
        crossed = body.remembered if isinstance(body, Attention) and body.crosses else ()
        return [(stored[linear.weight],) for linear in (*body.inputs, *crossed, body.output)]
    return [tuple(stored[linear.weight] for linear in (body.up, body.gate) if linear), (stored[body.down.weight],)]


def _in_order_of_use(spec: ModelSpec, stored: Mapping[Weight, Tensor]) -> Iterable[Tensor]:
    dense = (body for body in spec.bodies if not isinstance(body, Experts))
    return (matrix for body in dense for product in _products(body, stored) for matrix in product)


def _spread(tier: Sequence[_Candidate], wanted: int) -> list[_Candidate]:
    """At least `wanted` bytes, from all along the tier, so that the disk has work while any layer runs."""
    total, passed, taken, chosen = sum(each.nbytes for each in tier), 0, 0, []
    for each in tier:
        passed += each.nbytes
        if taken * total < wanted * passed:
            chosen.append(each)
            taken += each.nbytes
    return chosen


def _with(start: Overflow, chosen: Sequence[_Candidate], order: Iterable[Tensor], ring_bytes: int) -> Overflow:
    if not chosen:
        return start
    matrices = [matrix for each in chosen for matrix in each.matrices]
    dense = {each.matrices[0] for each in chosen if not each.is_expert}
    usual = min(_USUAL_SLOT_BYTES, ring_bytes // _FEWEST_SLOTS, max(matrix.nbytes for matrix in matrices))
    least = _kernels.PANEL_ROWS * max(matrix.row_bytes for matrix in matrices)
    # A read is widened to the disk's blocks at both ends.
    slot_bytes = (-(-max(usual, least) // _kernels.READ_ALIGNMENT) + 2) * _kernels.READ_ALIGNMENT
    read = sum(each.share_read * matrix.nbytes for each in chosen for matrix in each.matrices)
    return replace(
        start,
        experts=tuple(each.matrices for each in chosen if each.is_expert),
        layers=tuple(matrix for matrix in order if matrix in dense),
        bytes_per_token=start.bytes_per_token + round(read),
        slots=min(_MOST_SLOTS, max(_FEWEST_SLOTS, ring_bytes // slot_bytes)),
        slot_bytes=slot_bytes,
        product_bytes=max(each.product_bytes for each in chosen),
    )
