"""Mixtures of experts that run here, for a model whose other operations run on a GPU."""

from collections.abc import Sequence

from loadstone.backends.native.adapters import Sites
from loadstone.backends.native.machine import Machine
from loadstone.backends.native.stage_recorder import StageRecorder
from loadstone.backends.native.steps import Bounds, lay_out
from loadstone.backends.native.values import Buffer, Values
from loadstone.backends.native.weights import Weights
from loadstone.model.spec import Experts
from loadstone.model.step import Piece, StepLimits


class Mixture:
    def __init__(
        self, experts: Experts, weights: Weights, machine: Machine, limits: StepLimits, values: Values
    ) -> None:
        self._machine, self._bounds = machine, Bounds(1, None, (), (), limits)
        self._recorder = StageRecorder(weights, (), (), limits, Sites(), values=values)
        count, width = experts.router.weight.shape
        x, scores = self._recorder.given(width), self._recorder.given(count)
        self._x, self._scores = x.buffer, scores.buffer
        self._out = self._recorder.experts(x, scores, experts).buffer

    def __call__(self, x: Buffer, scores: Buffer) -> Buffer:
        """The result is valid until the next call of any mixture that shares its `values`."""
        if rows := len(x):
            self._x[:rows], self._scores[:rows] = x, scores
            layout, program = lay_out([Piece((0,) * rows, 0, (), 0)], self._bounds), self._recorder.program
            token_ids, positions, shares, pages, table_starts, output_rows = layout.arrays
            program.run(self._machine.native, token_ids, positions, shares, pages, table_starts, output_rows)
        return self._out[:rows]


def mixtures(bodies: Sequence[Experts], weights: Weights, machine: Machine, limits: StepLimits) -> list[Mixture]:
    values = Values(limits)
    return [Mixture(body, weights, machine, limits, values) for body in bodies]
