"""Decides whether a stop string may cut a constrained text."""

from collections.abc import Callable, Mapping


class Cuts:
    def __init__(self, stops: Mapping[bytes, bool]) -> None:
        """`stops` says of each whether it stays in the text."""
        self._stops, self._longest = stops, max(map(len, stops))
        self._tail, self._length = b"", 0
        self._valid_lengths: set[int] = set()

    def may_stop(self, data: bytes, accepts: Callable[[bytes], bool] | None) -> bool:
        """Reads on. True if `data` ends some stop strings, and each would leave a text that the grammar accepts."""
        if accepts:
            self._valid_lengths.update(self._length + size for size in range(len(data) + 1) if accepts(data[:size]))
        text, offset = self._tail + data, self._length - len(self._tail)
        found = ((text.find(stop, max(0, len(self._tail) - len(stop) + 1)), stop) for stop in self._stops)
        lengths = {offset + start + len(stop) * self._stops[stop] for start, stop in found if start >= 0}
        self._tail, self._length = text[-self._longest :], self._length + len(data)
        return bool(lengths) and lengths <= self._valid_lengths
