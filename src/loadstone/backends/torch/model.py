"""A stage of a model on a device, with its cache."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from loadstone.backends.native.steps import Bounds
from loadstone.backends.states import ENCODED, HIDDEN, LOGITS
from loadstone.backends.torch import rehearsal
from loadstone.backends.torch.adapters import AdaptedRows, Adapter, load_adapter, rows_by_adapter
from loadstone.backends.torch.cache import Pages
from loadstone.backends.torch.checking import Examiner
from loadstone.backends.torch.graphs import Camera, Feed, Graphs, sizes_up_to
from loadstone.backends.torch.kernels import Flavour, kernels_of
from loadstone.backends.torch.operations import Collectives, Operations
from loadstone.backends.torch.steps import Indices, Rows, sent
from loadstone.backends.torch.weights import Weights
from loadstone.model.adapters import Changes
from loadstone.model.forward import Watcher, encode, forward
from loadstone.model.regions import Region
from loadstone.model.spec import ModelSpec
from loadstone.model.stage import StageSpec, as_stage
from loadstone.model.step import Piece, Step, StepLimits
from loadstone.progress import Progress, no_progress

States = Mapping[str, NDArray[np.float32] | torch.Tensor]


class _Interrupted(Exception):
    pass


class TorchModel:
    takes_tokens_on_device = True

    def __init__(
        self,
        spec: ModelSpec | StageSpec,
        weights: Weights,
        pages: Sequence[int],
        limits: StepLimits,
        *,
        graphs: bool = True,
        collectives: Collectives | None = None,
    ) -> None:
        self.device, self._stage, self._weights = weights.device, (stage := as_stage(spec)), weights
        self.device.enter()
        self.pages = Pages(stage, [count + 1 for count in pages], self.device.place)
        self.watch: Watcher[torch.Tensor] | None = None
        """Is shown the hidden states of steps that are not graphs."""
        self._limits, self._collectives, self._kernels = limits, collectives, weights.kernels
        self._wants_graphs = graphs and Camera.works_on(self.device) and stage.decoder is not None
        self._graphs: Graphs | None = None
        self._adapters: dict[int, Adapter] = {}
        self._is_interrupted = False
        self._bounds = self._bounds_with(pages)

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None

    def run(self, step: Step, token_ids: Feed | None = None) -> torch.Tensor | None:
        results = self.run_stage(step, {}, token_ids)
        return None if results is None else results[LOGITS]

    def run_stage(self, step: Step, taken: States, token_ids: Feed | None = None) -> dict[str, torch.Tensor] | None:
        """As `NativeModel.run_stage`, but the device is still at work when this returns.

        `token_ids` is shown those of the pieces once they are on the device, and may overwrite some.
        """
        self.device.enter()
        given = {}
        try:
            for name in self._bounds:
                pieces, feed = (step.encodings, None) if name == ENCODED else (step.pieces, token_ids)
                if (name == HIDDEN or pieces) and (x := self._run_pass(name, pieces, taken, feed)) is not None:
                    given[name] = x
        except _Interrupted:
            return None
        if self._stage.head is None:
            return given
        return {LOGITS: given[HIDDEN]} if HIDDEN in given else {}

    def warm_up(self, only_largest: bool = False) -> None:
        """Before any request, since it writes into the cache. All ranks of a stage call this together."""
        if not self._weights.are_kernels_checked:
            self._check_kernels()
        if self._wants_graphs and (sizes := self._prepare_graphs()):
            for size in sizes[-1:] if only_largest else reversed(sizes):  # The smaller then fit in the larger's memory.
                self._rehearse(rehearsal.decoding(self._stage, min(size, self._limits.outputs)))

    def rehearse_largest_step(self, context: int) -> None:
        self._rehearse(rehearsal.largest(self._stage, self._limits, context))

    def export_pages(self, region: Region, pages: Sequence[int]) -> NDArray[np.uint8]:
        """As the native back end has them. Any thread may call this, during any step that does not write the pages."""
        return self.pages.read(region, pages)

    def import_pages(self, region: Region, pages: Sequence[int], values: NDArray[np.uint8]) -> None:
        self.pages.write(region, pages, values)

    def add_adapter(self, number: int, changes: Changes, progress: Progress = no_progress) -> None:
        self._adapters[number] = load_adapter(changes, self.device)

    def drop_adapter(self, number: int) -> None:
        del self._adapters[number]

    def set_interrupted(self, interrupted: bool) -> None:
        """While set, a step that is not a graph is given up after its current layer. Any thread may call this."""
        self._is_interrupted = interrupted

    def _bounds_with(self, pages: Sequence[int]) -> dict[str, Bounds]:
        stacks = ((ENCODED, self._stage.encoder), (HIDDEN, self._stage.decoder))
        return {name: Bounds.of(self._stage, pages, self._limits, name == ENCODED) for name, stack in stacks if stack}

    def _run_pass(self, name: str, pieces: Sequence[Piece], taken: States, feed: Feed | None) -> torch.Tensor | None:
        indices, place = Indices(pieces, self._bounds[name], feed is not None), self.device.place
        x, adapted = self._taken(name, taken, indices.tokens), rows_by_adapter(pieces, self._adapters, place)
        if name == HIDDEN and self._graphs and not adapted and self._graphs.takes(indices):
            result = self._graphs.run(partial(self._compute, name, (), _unwatched), indices, x, feed)
            return None if result is None else result[: indices.outputs if self._stage.head else indices.tokens]
        flat, places = indices.packed()
        rows = indices.rows_in(sent(flat, place), places, indices.longest)
        if feed:
            feed(rows.token_ids)
        return self._compute(name, adapted, self._between_layers, rows, x)

    def _taken(self, name: str, taken: States, tokens: int) -> torch.Tensor | None:
        if not self._takes(name):
            return None
        if name not in taken or tuple(taken[name].shape) != (tokens, self._stage.taken_width):
            raise ValueError(f"this stage must be given {name} states of shape {tokens, self._stage.taken_width}")
        return sent(taken[name], self.device.place)

    def _takes(self, name: str) -> bool:
        stack = self._stage.encoder if name == ENCODED else self._stage.decoder
        return stack is not None and stack.embedding is None

    def _compute(
        self,
        name: str,
        adapted: Sequence[AdaptedRows],
        watch: Watcher[torch.Tensor],
        rows: Rows,
        x: torch.Tensor | None,
    ) -> torch.Tensor | None:
        stage, of_encoder = self._stage, name == ENCODED
        ops = Operations(
            self._weights, self._kernels, stage.cache_groups, self.pages, rows, adapted, self._collectives, of_encoder
        )
        result = (encode if of_encoder else forward)(stage, ops, x, watch)
        return None if result is None else result.float()

    def _between_layers(self, place: str, x: torch.Tensor) -> None:
        if self._is_interrupted:
            raise _Interrupted
        if self.watch:
            self.watch(place, x)

    def _rehearse(self, step: Step) -> None:
        def states(pieces: Sequence[Piece]) -> torch.Tensor:
            shape = sum(len(piece.token_ids) for piece in pieces), self._stage.taken_width
            return torch.randn(shape, generator=torch.Generator().manual_seed(0))

        self.run_stage(step, {ENCODED: states(step.encodings), HIDDEN: states(step.pieces)})

    def _check_kernels(self) -> None:
        examiner, probe = Examiner(self._kernels, self.device), copy.copy(self)
        probe.pages = rehearsal.ScratchPages(self._stage, self.device.place)
        probe._bounds, probe._kernels = self._bounds_with(probe.pages.counts), examiner.kernels
        for step in rehearsal.of_every_kind(self._stage, self._limits):
            probe._rehearse(step)
        self._kernels = self._weights.kernels = examiner.passed
        self._weights.are_kernels_checked = True

    def _prepare_graphs(self) -> Sequence[int]:
        """NCCL needs all ranks to capture the same steps, though their experts and kernels may differ."""
        weights, ranks, plain = self._weights, self._collectives, kernels_of("plain")
        if weights.elsewhere or (ranks and not ranks.can_be_captured):
            return ()
        flavour: Flavour = "plain" if self._kernels.mix is plain.mix else "triton"
        sizes = sizes_up_to(self._limits.outputs)
        vetoes = [not all(each.can_be_captured(flavour, size) for each in weights.experts.values()) for size in sizes]
        votes = [self._kernels.attend is plain.attend, *vetoes]
        if ranks:
            votes = ranks.sum(torch.tensor([votes], dtype=torch.float32, device=self.device.place))[0].tolist()
        sizes = sizes[: next((index for index, veto in enumerate(votes[1:]) if veto), None)]
        if sizes:
            width = self._stage.taken_width if self._takes(HIDDEN) else None
            self._graphs = Graphs(self.device, sizes, width, by_context=bool(votes[0]), may_fail=ranks is None)
        return sizes


def _unwatched(place: str, x: torch.Tensor) -> None:
    pass
