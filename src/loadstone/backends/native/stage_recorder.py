"""The operations by which a part of a model meets the others."""

from collections.abc import Sequence

from loadstone.backends.native.collectives import Collectives
from loadstone.backends.native.recorder import Recorder
from loadstone.backends.native.values import Value, require


class StageRecorder(Recorder):
    """Implements all of `model.forward.Operations`."""

    collectives: Collectives | None = None

    def given(self, width: int) -> Value:
        """Activations that are filled in before each step."""
        return self._values.new(width, outputs_only=False)

    def columns(self, x: Value, columns: range) -> Value:
        require(0 <= columns.start < columns.stop <= x.width, "columns must lie within their rows")
        out = self._values.new(len(columns), x.outputs_only)
        self.program.take_columns(x.native, columns.start, out.native)
        return out

    def joined(self, parts: Sequence[Value]) -> Value:
        require(not any(part.outputs_only for part in parts), "the next stage needs every token")
        out, first = self._values.new(sum(part.width for part in parts), outputs_only=False), 0
        for part in parts:
            self.program.place_columns(part.native, first, out.native)
            first += part.width
        return out

    def sum(self, x: Value, residual: Value | None = None) -> Value:
        out = self._values.like(x)
        self._ranks().sum(self.program, x, residual, out)
        return out

    def gather(self, x: Value, widths: Sequence[int]) -> Value:
        out = self._values.new(sum(widths), x.outputs_only)
        self._ranks().gather(self.program, x, widths, out)
        return out

    def gather_on_first(self, x: Value, widths: Sequence[int]) -> Value | None:
        out = None if self._ranks().rank else self._values.new(sum(widths), x.outputs_only)
        self._ranks().gather(self.program, x, widths, out, first_only=True)
        return out

    def _ranks(self) -> Collectives:
        if self.collectives is None:
            raise ValueError("A rank cannot run without links to the others.")
        return self.collectives
