"""Writes tensors a few rows at a time, so that memory does not grow with the model."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint import Tensor
from loadstone.checkpoint.extents import stored_size
from loadstone.checkpoint.quantising.encode import OutOfRange, encoded_rows
from loadstone.convert.errors import Unconvertible
from loadstone.convert.reworking import TransposedStack
from loadstone.errors import Problem
from loadstone.progress import Progress

CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class Planned:
    """A tensor of the output, and the type that it is to have there."""

    tensor: Tensor
    encoding: str

    @property
    def nbytes(self) -> int:
        return stored_size(self.tensor.name, self.tensor.shape, self.encoding)

    def rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        if self.tensor.encoding == self.encoding and self.tensor.column_order() is None:
            return self.tensor.stored_rows(start, stop)
        try:
            return encoded_rows(self.tensor, start, stop, self.encoding)
        except OutOfRange as fault:
            fix = "Convert it with --type F32, or BF16 if that is the model's own type."
            raise Unconvertible([Problem(*fault.explained(fix))]) from None


class Stream:
    """Encodes chunks on a pool of threads, and writes them in order."""

    def __init__(self, pool: ThreadPoolExecutor, threads: int, total_bytes: int, progress: Progress) -> None:
        self._pool, self._threads = pool, threads
        self._done, self._total, self._progress = 0, total_bytes, progress

    def write(self, planned: Planned, file: BinaryIO) -> None:
        rows, step = planned.tensor.rows, max(1, CHUNK_VALUES // planned.tensor.shape[-1])
        if isinstance(planned.tensor, TransposedStack):
            step = planned.tensor.shape[1]
        pending: deque[Future[NDArray[np.uint8]]] = deque()
        for start in range(0, rows, step):
            pending.append(self._pool.submit(planned.rows, start, min(rows, start + step)))
            while len(pending) > self._threads or (pending and start + step >= rows):
                self._done += file.write(pending.popleft().result().data)
                self._progress("Converting", self._done, self._total)


@dataclass(frozen=True)
class Plan:
    """An output that is known to be possible, and of what size."""

    tensors: Sequence[Planned]
    other_bytes: int
    write: Callable[[Path, Stream], None]

    @property
    def tensor_bytes(self) -> int:
        return sum(planned.nbytes for planned in self.tensors)

    def carry_out(self, path: Path, threads: int, progress: Progress) -> None:
        with ThreadPoolExecutor(threads) as pool:
            self.write(path, Stream(pool, threads, self.tensor_bytes, progress))
