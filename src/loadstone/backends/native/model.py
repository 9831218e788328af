"""A loaded model: recorded once, then replayed in one native call per step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.backends.native.adapters import ResidentAdapter, Sites
from loadstone.backends.native.machine import Machine
from loadstone.backends.native.memory import reserve_pages
from loadstone.backends.native.recorder import Recorder
from loadstone.backends.native.steps import Bounds, LaidOut, lay_out
from loadstone.backends.native.values import Value
from loadstone.backends.native.weights import Weights
from loadstone.checkpoint import Tensor
from loadstone.model.adapters import Changes
from loadstone.model.forward import encode, forward
from loadstone.model.spec import Embedding, ModelSpec, Weight
from loadstone.model.step import Piece, Step, StepLimits
from loadstone.progress import Progress, no_progress


@dataclass
class _Pass:
    """The encoder's program, or the decoder's."""

    recorder: Recorder
    bounds: Bounds
    traced: bool
    states: dict[str, Value]
    latest: LaidOut | None = None

    def watch(self, place: str, x: Value) -> None:
        if self.traced:
            self.states[place] = x

    def run(self, machine: Machine, pieces: Sequence[Piece], adapters: Mapping[int, ResidentAdapter]) -> bool:
        self.latest = lay_out(pieces, self.bounds)
        # This keeps them in memory for the whole step, whatever another thread drops.
        used = {piece.adapter: adapters[piece.adapter] for piece in pieces if piece.adapter}
        chosen = [used[piece.adapter].native if piece.adapter else None for piece in pieces] if used else []
        return self.recorder.program.run(machine.native, *self.latest, chosen)

    def rows_of(self, x: Value) -> NDArray[np.float32]:
        count = len(self.latest.output_rows if x.outputs_only else self.latest.token_ids) if self.latest else 0
        return x.buffer[:count]


class NativeModel:
    def __init__(
        self,
        spec: ModelSpec,
        tensors: Mapping[Weight, Tensor],
        machine: Machine,
        pages: int | Sequence[int],
        limits: StepLimits,
        progress: Progress = no_progress,
        traced: bool = False,
    ) -> None:
        """`pages` is the size of every cache group, or of each. `traced` keeps all layers' results for `trace`."""
        groups, weights = spec.cache_groups, Weights(tensors, machine, progress)
        counts = [pages] * len(groups) if isinstance(pages, int) else pages
        caches = [reserve_pages(group, count) for group, count in zip(groups, counts, strict=True)]
        self._sites = Sites()
        self._adapters: dict[int, ResidentAdapter] = {}

        def new_pass(embedding: Embedding, limits: StepLimits, of_encoder: bool = False) -> _Pass:
            bounds = Bounds(embedding, groups, counts, limits, of_encoder)
            return _Pass(Recorder(weights, groups, caches, limits, self._sites, of_encoder), bounds, traced, {})

        self._machine, self._decoder = machine, new_pass(spec.embedding, limits)
        self._logits = forward(spec, self._decoder.recorder, self._decoder.watch)
        self._encoder = None
        if spec.encoder:
            self._encoder = new_pass(spec.encoder.embedding, StepLimits(limits.encoder_tokens, 0), of_encoder=True)
            encode(spec, spec.encoder, self._encoder.recorder, self._encoder.watch)
        self._passes = [each for each in (self._encoder, self._decoder) if each]

    def run(self, step: Step) -> NDArray[np.float32] | None:
        """A row of logits for each output, valid until the next step; or None, if it was interrupted."""
        if self._encoder and step.encodings and not self._encoder.run(self._machine, step.encodings, self._adapters):
            return None
        finished = self._decoder.run(self._machine, step.pieces, self._adapters)
        return self._decoder.rows_of(self._logits) if finished else None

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
