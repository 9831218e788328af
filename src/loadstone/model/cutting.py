"""Cuts a model down to one process's share. Nothing is read, and no family takes part."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from loadstone.checkpoint import Tensor
from loadstone.checkpoint.columns import columns
from loadstone.checkpoint.views import computed, part
from loadstone.errors import SettingsError
from loadstone.model.adapters import Change, Changes, Lookup, Site
from loadstone.model.carrying import carried_into, without_lenders
from loadstone.model.portions import counted_from, overlap
from loadstone.model.ranks import Rank, most_ranks
from loadstone.model.regions import Region, regions_of
from loadstone.model.share import Share, layer_count
from loadstone.model.spec import Block, Linear, Mixer, ModelSpec, Norm, PositionBias, Slice, Weight, parts_of
from loadstone.model.stage import Stack, StageSpec, as_stage


@dataclass(frozen=True)
class Part:
    share: Share
    spec: StageSpec
    tensors: Mapping[Weight, Tensor]

    def adapted(self, changes: Changes) -> Changes:
        """What an adapter of the whole model changes here."""
        products = {site.weight: change for site, change in changes.items() if isinstance(site, Linear)}
        own: dict[Site, Change] = {norm: changes[norm] for norm in parts_of(self.spec, Norm) if norm in changes}
        for linear in parts_of(self.spec, Linear):
            if change := products.get(_whole(linear.weight)):
                own[linear] = self._cut(change, linear.weight)
        for stack, of_encoder in ((self.spec.encoder, True), (self.spec.decoder, False)):
            for table in stack.embedding.tables if stack and stack.embedding else ():
                if change := changes.get(Lookup(_whole(table), of_encoder)):
                    own[Lookup(table, of_encoder)] = self._cut(change, table)
        return {site: change for site, change in own.items() if change.tensors}

    def _cut(self, change: Change, weight: Weight) -> Change:
        if not isinstance(weight, Slice):
            return change
        terms = ("whole", "down") if weight.axis else ("whole", "up", "scales", "bias")
        sliced = {term: _sliced(tensor, weight) for term in terms if (tensor := getattr(change, term))}
        change = replace(change, **sliced)
        return replace(change, bias=None) if weight.axis and self.share.rank else change  # A sum takes one bias.


def cut(spec: ModelSpec, tensors: Mapping[Weight, Tensor], share: Share) -> Part:
    _check(spec, share)
    stage = _stage(spec, share)
    if share.ranks > 1:
        stage = Rank(share, tensors).of(stage)
    tables = {bias.table for bias in parts_of(stage, PositionBias)}

    def tensor(weight: Weight) -> Tensor:
        if not isinstance(weight, Slice):
            return tensors[weight]
        whole = tensors[weight.whole]
        # A table of biases is cut by heads, whatever blocks it is stored in.
        return _sliced(computed(whole.name, whole.shape, whole.to_float32) if weight in tables else whole, weight)

    return Part(share, stage, {weight: tensor(weight) for weight in stage.weights})


def _check(spec: ModelSpec, share: Share) -> None:
    layers, count = share.layers, layer_count(spec)
    if not (layers.step == 1 and 0 <= layers.start < layers.stop <= count):
        raise SettingsError(
            f"A stage cannot hold layers {layers.start} to {layers.stop - 1}. "
            f"It needs one or more of the model's {count}, which are numbered from 0."
        )
    if not 0 <= share.rank < share.ranks:
        raise SettingsError(f"There is no rank {share.rank} among {share.ranks}.")
    if share.ranks > (most := most_ranks(spec)):
        raise SettingsError(
            f"This model cannot be cut into {share.ranks} tensor-parallel ranks, since each needs an attention head "
            f"and some rows of every matrix. Use a tensor_parallel_size of at most {most}, "
            "and pipeline_parallel_size for any more workers."
        )


def _stage(spec: ModelSpec, share: Share) -> StageSpec:
    whole, regions = as_stage(spec), regions_of(spec, share)
    own = counted_from(len(whole.encoder.layers) if whole.encoder else 0, share.layers)
    encoder = whole.encoder and _stack(whole.encoder, share.layers, regions)
    decoder = _stack(whole.decoder, own, regions) if whole.decoder and own.stop > 0 else None
    if decoder:
        takes, gives = (carried_into(spec, layer) for layer in (own.start, own.stop))
        decoder = replace(decoder, layers=without_lenders(decoder.layers), takes=takes, gives=gives)
    stage = replace(
        whole,
        encoder=encoder,
        decoder=decoder,
        head=whole.head if own.stop == len(spec.layers) else None,
        regions=regions,
    )
    # Counted from the slots, since an encoder's layers need one to work in even where they keep nothing.
    slots = [body.cache for body in stage.bodies if isinstance(body, Mixer)]
    groups = (
        replace(
            group,
            layers=max((slot.layer + 1 for slot in slots if slot.group == region.group), default=0),
            kv_heads=len(region.kv_heads),
        )
        for group, region in zip(spec.cache_groups, regions, strict=True)
    )
    return replace(stage, cache_groups=tuple(groups))


def _stack(stack: Stack, own: range, regions: tuple[Region, ...]) -> Stack:
    def renumbered(block: Block) -> Block:
        if not isinstance(block.body, Mixer):
            return block
        slot = block.body.cache
        slot = replace(slot, layer=slot.layer - regions[slot.group].layers.start)
        return replace(block, body=replace(block.body, cache=slot))

    count = len(stack.layers)
    layers = tuple(tuple(map(renumbered, stack.layers[index])) for index in overlap(own, range(count)))
    return Stack(stack.embedding if 0 in own else None, layers, stack.final_norm if count - 1 in own else None)


def _whole(weight: Weight) -> Weight:
    return weight.whole if isinstance(weight, Slice) else weight


def _sliced(tensor: Tensor, weight: Slice) -> Tensor:
    return (columns if weight.axis else part)(tensor, weight.first, weight.shape[weight.axis])
