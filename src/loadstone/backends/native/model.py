"""A loaded model: recorded once, then replayed in one native call per step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.backends.native.adapters import ResidentAdapter, Sites
from loadstone.backends.native.collectives import Collectives
from loadstone.backends.native.machine import Machine
from loadstone.backends.native.pages import Pages
from loadstone.backends.native.stage_recorder import StageRecorder
from loadstone.backends.native.steps import Bounds, LaidOut, lay_out
from loadstone.backends.native.values import Buffer, Value
from loadstone.backends.native.weights import Weights
from loadstone.backends.states import ENCODED, HIDDEN, LOGITS
from loadstone.checkpoint import Tensor
from loadstone.model.adapters import Changes
from loadstone.model.forward import encode, forward
from loadstone.model.regions import Region
from loadstone.model.spec import ModelSpec, Weight
from loadstone.model.stage import Stack, StageSpec, as_stage
from loadstone.model.step import Piece, Step, StepLimits
from loadstone.progress import Progress, no_progress


@dataclass
class _Pass:
    """The encoder's program, or the decoder's."""

    name: str
    """Of its hidden states, between stages."""
    recorder: StageRecorder
    bounds: Bounds
    traced: bool
    states: dict[str, Value]
    taken: Value | None
    result: Value | None = None
    latest: LaidOut | None = None

    def watch(self, place: str, x: Value) -> None:
        if self.traced:
            self.states[place] = x

    def run(
        self,
        machine: Machine,
        pieces: Sequence[Piece],
        adapters: Mapping[int, ResidentAdapter],
        taken: Mapping[str, Buffer],
    ) -> bool:
        self.latest = lay_out(pieces, self.bounds, self.latest)
        if self.taken:
            rows = self.rows_of(self.taken)
            if self.name not in taken or taken[self.name].shape != rows.shape:
                raise ValueError(f"this stage must be given {self.name} states of shape {rows.shape}")
            rows[:] = taken[self.name]
        # This keeps them in memory for the whole step, whatever another thread drops.
        used = {piece.adapter: adapters[piece.adapter] for piece in pieces if piece.adapter}
        chosen = [used[piece.adapter].native if piece.adapter else None for piece in pieces] if used else []
        token_ids, positions, shares, pages, table_starts, output_rows = self.latest.arrays
        program = self.recorder.program
        return program.run(machine.native, token_ids, positions, shares, pages, table_starts, output_rows, chosen)

    def rows_of(self, x: Value) -> NDArray[np.float32]:
        count = (self.latest.outputs if x.outputs_only else self.latest.tokens) if self.latest else 0
        return x.buffer[:count]


class NativeModel:
    def __init__(
        self,
        spec: ModelSpec | StageSpec,
        tensors: Mapping[Weight, Tensor] | Weights,
        machine: Machine,
        pages: int | Sequence[int],
        limits: StepLimits,
        progress: Progress = no_progress,
        collectives: Collectives | None = None,
        traced: bool = False,
    ) -> None:
        """`pages` is the size of every cache group, or of each. `traced` keeps all layers' results for `trace`."""
        weights = tensors if isinstance(tensors, Weights) else Weights(tensors, machine, progress)
        stage = as_stage(spec)
        groups = stage.cache_groups
        counts = [pages] * len(groups) if isinstance(pages, int) else pages
        self._machine, self._pages, self._is_last = machine, Pages(stage, counts), stage.head is not None
        self._sites = Sites()
        self._adapters: dict[int, ResidentAdapter] = {}

        def new_pass(name: str, stack: Stack) -> _Pass:
            embedding, of_encoder = stack.embedding, name == ENCODED
            bounds = Bounds.of(stage, counts, limits, of_encoder)
            recorder = StageRecorder(weights, groups, self._pages.caches, bounds.limits, self._sites, of_encoder)
            recorder.collectives = collectives
            return _Pass(name, recorder, bounds, traced, {}, None if embedding else recorder.given(stage.taken_width))

        self._passes: list[_Pass] = []
        if stage.encoder:
            self._passes.append(each := new_pass(ENCODED, stage.encoder))
            each.result = encode(stage, each.recorder, each.taken, each.watch)
        if stage.decoder:
            self._passes.append(each := new_pass(HIDDEN, stage.decoder))
            each.result = forward(stage, each.recorder, each.taken, each.watch)

    @property
    def crew(self) -> object:
        """Its threads, which the thread that runs steps may borrow between them."""
        return self._machine.crew

    def run(self, step: Step) -> NDArray[np.float32] | None:
        """A row of logits for each output, valid until the next step; or None, if it was interrupted."""
        results = self.run_stage(step, {})
        return None if results is None else results[LOGITS]

    def run_stage(self, step: Step, taken: Mapping[str, Buffer]) -> dict[str, Buffer] | None:
        """From what the stage before gave to what the next must take. Rank 0 of the last stage gives the LOGITS.

        Every rank takes the same arrays. Those that are given are valid until the next step.
        """
        given = {}
        for each in self._passes:
            if each.name == ENCODED and not step.encodings:
                continue
            pieces = step.encodings if each.name == ENCODED else step.pieces
            if not each.run(self._machine, pieces, self._adapters, taken):
                return None
            if each.result:
                given[each.name] = each.rows_of(each.result)
        if not self._is_last:
            return given
        return {LOGITS: given[HIDDEN]} if HIDDEN in given else {}

    def export_pages(self, region: Region, pages: Sequence[int]) -> NDArray[np.uint8]:
        """A copy, by page, layer and head. Any thread may call this, during any step that does not write the pages."""
        return self._pages.read(region, pages)

    def import_pages(self, region: Region, pages: Sequence[int], values: NDArray[np.uint8]) -> None:
        """What `export_pages` gave for the same region, in any cut of the model."""
        self._pages.write(region, pages, values)

    def add_adapter(self, number: int, changes: Changes, progress: Progress = no_progress) -> None:
        """Read an adapter, which pieces may then name. Any thread may call this, even during a step."""
        machine = Machine(1, self._machine.instruction_set)  # The model's own threads may be busy.
        self._adapters[number] = ResidentAdapter(changes, self._sites, machine, progress)

    def drop_adapter(self, number: int) -> None:
        """Once no later step will name it. Any thread may call this."""
        del self._adapters[number]

    def trace(self) -> dict[str, NDArray[np.float32]]:
        """The latest hidden states after the embedding and each layer. The last has a row for each output only."""
        return {place: each.rows_of(x).copy() for each in self._passes for place, x in each.states.items()}

    def set_interrupted(self, interrupted: bool) -> None:
        """While set, `run` gives up after its current operation. Any thread may call this."""
        for each in self._passes:
            each.recorder.program.set_interrupted(interrupted)
