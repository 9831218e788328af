"""An adapter that only some requests go through, as what it changes at each use of a weight. Nothing is read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from loadstone.checkpoint import Adapter, Layout, Tensor
from loadstone.checkpoint.lora import Canonical, apply_adapter
from loadstone.checkpoint.messages import listing
from loadstone.checkpoint.views import Adapted, Rescaled, computed
from loadstone.errors import Problem
from loadstone.model.binding import taken
from loadstone.model.spec import Attention, Experts, Linear, ModelSpec, Norm, PositionBias, Weight, parts_of

_MERGE = "Merge it into its base with PEFT's merge_and_unload(), and serve the result by itself."
_ALONE = "Serve it by itself: name its folder as the model."


@dataclass(frozen=True)
class Lookup:
    """One use of an embedding's table. An adapter can change it and leave the others that are tied to it."""

    table: Weight
    of_encoder: bool = False


Site = Linear | Norm | Lookup


@dataclass(frozen=True)
class Change:
    """A weight becomes `scales * (whole + up @ down)`, row by row. What is None stays as in the base."""

    whole: Tensor | None = None
    up: Tensor | None = None
    down: Tensor | None = None
    scales: Tensor | None = None
    bias: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in vars(self).values() if tensor]


Changes = Mapping[Site, Change]


def rank_of(changes: Changes) -> int:
    return max((change.down.shape[0] for change in changes.values() if change.down), default=0)


@dataclass(frozen=True)
class AdapterBase:
    """All that is needed to fit an adapter to a model, even after it is loaded."""

    spec: ModelSpec
    layout: Layout
    stored: Mapping[str, Tensor]
    canonical: Canonical
    ties: Mapping[str, str]

    def fit(self, adapter: Adapter) -> tuple[Changes, list[Problem]]:
        """What the adapter changes, and every fault."""
        adapted, problems = apply_adapter(adapter, self._tensors, self.canonical, self.ties)
        resized: dict[str, tuple[int, int]] = {}

        def changed(weight: Weight | None) -> Tensor | None:
            if weight is None or (old := self._tensors.get(weight.hf.name)) is None:
                return None
            new = adapted.get(weight.tied_name) or adapted[weight.hf.name]
            if new.shape != old.shape:
                resized[weight.tied_name or weight.hf.name] = (old.shape[0], new.shape[0])
            return None if new is old or new.shape != old.shape else taken(new, weight.hf, weight)

        changes: dict[Site, Change] = {}
        for site in self._sites:
            weight, bias = (site.table, None) if isinstance(site, Lookup) else (site.weight, site.bias)
            change = self._split(weight, new) if (new := changed(weight)) and weight else Change()
            if (change := replace(change, bias=changed(bias))).tensors:
                changes[site] = _turned(change, self._turned[site]) if site in self._turned else change
        for weights, reason, fix in self._fixed:
            if names := dict.fromkeys(weight.hf.name for weight in weights if changed(weight)):
                problems.append(Problem(f"The adapter changes {listing(names, 3)}, and {reason}.", fix))
        for rows, wanted in set(resized.values()):
            cause = f"The adapter has a vocabulary of {wanted} tokens ({listing(resized)}), and its base one of {rows}."
            problems.append(Problem(f"{cause} All requests share one tokenizer.", _ALONE))
        return changes, problems

    def _split(self, weight: Weight, new: Tensor) -> Change:
        """Into the terms that the adapter adds, so that the base's own matrix is not multiplied twice."""
        change = Change()
        if isinstance(new, Rescaled):
            change, new = Change(scales=new.scales), new.directions
        if isinstance(new, Adapted):
            change, new = replace(change, up=new.up, down=new.down), new.base
        return change if new == taken(self._tensors[weight.hf.name], weight.hf, weight) else replace(change, whole=new)

    @cached_property
    def _tensors(self) -> Mapping[str, Tensor]:
        """As PEFT knows them. A GGUF names and arranges them otherwise, so stand-ins give their shapes."""
        if self.layout == "hf":
            return self.stored
        shapes = {weight.hf.name: weight.stored_shape("hf") for weight in self.spec.weights if weight.hf.name}
        return {name: _StandIn(name, shape, "GGUF", 0) for name, shape in shapes.items()}

    @cached_property
    def _sites(self) -> list[Site]:
        spec = self.spec
        of_experts = set(parts_of(self._experts, Linear))
        linears = (linear for linear in parts_of(spec, Linear) if linear not in of_experts)
        return [*_lookups(spec), *linears, *parts_of(spec, Norm)]

    @cached_property
    def _fixed(self) -> list[tuple[list[Weight], str, str]]:
        """The weights that are no site's, why, and what to do with an adapter that changes them."""
        tables = [bias.table for bias in parts_of(self.spec, PositionBias)]
        covered = {*tables, *parts_of((tuple(self._sites), self._experts), Weight)}
        return [
            (list(parts_of(self._experts, Weight)), "Loadstone cannot apply one to an expert", _MERGE),
            (tables, "all requests share one table of position biases", _ALONE),
            ([each for each in self.spec.weights if each not in covered], "all requests share those", _ALONE),
        ]

    @property
    def _experts(self) -> tuple[object, ...]:
        return tuple(body.experts for body in self.spec.bodies if isinstance(body, Experts))

    @cached_property
    def _turned(self) -> dict[Site, int]:
        """The products whose rows GGUF's converter has reordered, each with its size of heads."""
        turned = (body for body in self.spec.bodies if isinstance(body, Attention) and body.is_paired_anew)
        return {linear: each.head_size for each in turned for linear in (each.query, each.key)}


class _StandIn(Tensor):
    def stored_rows(self, start: int, stop: int) -> np.ndarray:
        raise TypeError(f"{self.name} only stands for a tensor of the base")


def _lookups(spec: ModelSpec) -> Iterator[Lookup]:
    for embedding, of_encoder in ((spec.embedding, False), (spec.encoder.embedding if spec.encoder else None, True)):
        if embedding:
            yield from (Lookup(table, of_encoder) for table in embedding.tables)


def _turned(change: Change, head_size: int) -> Change:
    """Rotary pairs are one row from each half of a head in PEFT's order, and neighbours in GGUF's."""

    def reordered(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        order = np.arange(tensor.shape[0]).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()
        return computed(tensor.name, tensor.shape, lambda: tensor.to_float32()[order])

    return replace(change, whole=reordered(change.whole), up=reordered(change.up), bias=reordered(change.bias))
