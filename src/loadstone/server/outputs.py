"""Brings the engine's outputs from its thread to the event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

from loadstone.engine.outputs import RequestOutput
from loadstone.engine.requests import Request
from loadstone.errors import GenerationError
from loadstone.server.metrics import Metrics


class Outputs:
    """The outputs of some requests, as they come. Iterating raises the GenerationError that ends any of them."""

    def __init__(self, requests: Sequence[Request], courier: "Courier", metrics: Metrics) -> None:
        self.unfinished_answers = sum(request.params.n for request in requests)
        self.failed = self._cut_short = False
        self._courier, self._metrics = courier, metrics
        self._inbox: deque[RequestOutput | GenerationError] = deque()
        self._arrived = asyncio.Event()

    def hand_over(self, output: RequestOutput | GenerationError) -> None:
        """Called in the engine's thread."""
        self._inbox.append(output)
        self._courier.announce(self._arrived)

    @property
    def ended(self) -> bool:
        return self._cut_short or not self.unfinished_answers

    async def end_on(self, event: asyncio.Event) -> None:
        await event.wait()
        self._cut_short = True
        self._arrived.set()

    async def wait(self, until: float | None = None) -> None:
        """For an output, or for that time on the loop's clock. It always yields, so other clients get their turn."""
        if self._inbox or self.ended:
            await asyncio.sleep(0)
            return
        self._arrived.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await self._arrived.wait()

    def take(self, most: int) -> Iterator[RequestOutput]:
        for _ in range(min(most, len(self._inbox))):
            output = self._inbox.popleft()
            if isinstance(output, GenerationError):
                self.failed = True
                raise output
            self.unfinished_answers -= self._metrics.count_reasons(output)
            yield output

    def __aiter__(self) -> "Outputs":
        return self

    async def __anext__(self) -> RequestOutput:
        while not self.ended:
            await self.wait()
            for output in self.take(1):
                return output
        raise StopAsyncIteration


class Courier:
    """Wakes the loop once for all the tokens of a step, since each call from another thread costs a system call."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._on_its_way = False

    def announce(self, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._on_its_way:
            self._on_its_way = True
            with contextlib.suppress(RuntimeError):  # The engine's thread must outlive a loop that has closed.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._on_its_way = False
        while self._due:
            self._due.popleft().set()
