"""Steps that decode are padded to a few sizes, and each size's kernels are launched as one CUDA graph."""

import contextlib
import gc
import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import torch

from loadstone.backends.torch.device import Device
from loadstone.backends.torch.flavour import first_line
from loadstone.backends.torch.steps import Indices, Rows, staged

logger = logging.getLogger(__name__)

SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MOST_INDICES = 1 << 20  # Nearly all are pages, so this is for 32 million tokens in one step.
_SHORTEST_CONTEXT = 256

Pass = Callable[[Rows, torch.Tensor | None], torch.Tensor | None]
Feed = Callable[[torch.Tensor], None]
Replay = Callable[[], None]


def sizes_up_to(rows: int) -> tuple[int, ...]:
    return SIZES[: bisect_left(SIZES, rows) + 1]


class Camera:
    """Its graphs share their working memory, since one runs at a time and none leaves a result there."""

    def __init__(self, device: Device) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device.place)

    @staticmethod
    def works_on(device: Device) -> bool:
        return device.is_gpu

    def capture(self, work: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # torch keeps a workspace for each stream and lends streams twice, so a graph could get one that is in another
        # model's pool, and is freed with that. Its own compiler does the same.
        torch._C._cuda_clearCublasWorkspaces()
        # Other threads load adapters and move pages meanwhile.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        try:
            with _uncollected(), torch.cuda.stream(self._stream), capturing:  # On failure it leaves its stream current.
                work()
        except RuntimeError:
            self._pool = torch.cuda.graph_pool_handle()  # torch refuses one whose only graph is gone.
            raise
        replay: Replay = graph.replay
        return replay


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """The garbage collector may destroy a dropped model's graphs, which spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graphs:
    def __init__(
        self, device: Device, sizes: Sequence[int], taken_width: int | None, by_context: bool, may_fail: bool
    ) -> None:
        """`by_context` is for attention whose work `Reach.longest` sets. A rank may not go without a graph."""
        self._place, self._camera = device.place, Camera(device)
        self._sizes, self._by_context, self._may_fail = sizes, by_context, may_fail
        self._indices = torch.zeros(_MOST_INDICES, dtype=torch.int32, device=device.place)
        self._taken = torch.zeros(sizes[-1], taken_width, device=device.place) if taken_width else None
        self._result: torch.Tensor | None = None
        self._replays: dict[tuple[int, int], Replay] = {}

    def takes(self, indices: Indices) -> bool:
        return not indices.has_runs and indices.tokens <= self._sizes[-1] and indices.pages < _MOST_INDICES // 2

    def run(self, work: Pass, indices: Indices, taken: torch.Tensor | None, feed: Feed | None) -> torch.Tensor | None:
        """The result has rows that pad it. A step of a new size runs as usual, which compiles what the graph needs."""
        size = self._sizes[bisect_left(self._sizes, indices.tokens)]
        flat, places = indices.packed(size)
        self._indices[: len(flat)].copy_(staged(flat, self._place), non_blocking=True)
        if self._taken is not None:
            self._taken[: indices.tokens].copy_(taken)
        if feed:
            feed(self._indices[: indices.tokens])
        longest = max(_SHORTEST_CONTEXT, 1 << (indices.longest - 1).bit_length())
        if replay := self._replays.get(key := (size, longest if self._by_context else 0)):
            replay()
            return self._result

        rows = indices.rows_in(self._indices, places, longest if self._by_context else 1 << 30)

        def whole() -> None:
            if (result := work(rows, None if self._taken is None else self._taken[:size])) is not None:
                if self._result is None:
                    self._result = torch.empty(self._sizes[-1], result.shape[1], device=self._place)
                self._result[:size].copy_(result)

        whole()
        self._replays[key] = self._captured(whole, size)
        return self._result

    def _captured(self, work: Callable[[], None], size: int) -> Replay:
        try:
            return self._camera.capture(work)
        except RuntimeError as error:
            if not self._may_fail:
                raise
            logger.warning("Steps of %d tokens run without a CUDA graph, which is slower: %s", size, first_line(error))
            return work
