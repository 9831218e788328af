"""One lane's workers, as the engine sees them."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from loadstone.cluster.driver.remote import Remote
from loadstone.cluster.lanes import Executor, PagePairs
from loadstone.cluster.threads import start_thread
from loadstone.cluster.wire.links import Link, LinkBroken, framed
from loadstone.cluster.wire.messages import DropAdapter, Pull
from loadstone.cluster.wire.steps import AskPacker, pack_step, unpack_answers
from loadstone.model.step import Step
from loadstone.sampling.draw import Answer, Ask


class LaneExecutor:
    """A step is sent by the thread that submits it, and its answers are read by one other."""

    def __init__(self, lane: int, links: dict[Remote, Link], sampling: Remote, on_break: Callable[[], None]) -> None:
        """`links` are in the order of the stages. `on_break` is called if the answers' link breaks."""
        self._lane, self._links, self._answering = lane, links, links[sampling]
        self._asks = AskPacker()
        self._sending, self._finishing = threading.Lock(), threading.RLock()
        self._steps: deque[Future[list[Answer] | None]] = deque()
        self._pulls: dict[Future[None], int] = {}
        """How many workers each still waits for."""
        self._finished = 0
        self._failure: Exception | None = None
        start_thread("answers", self._read_answers, on_break)

    def submit(self, step: Step, asks: Sequence[Ask]) -> Future[list[Answer] | None]:
        future, packed = _running(), pack_step(step)
        with self._sending:
            if self._failure:
                future.set_exception(copy.copy(self._failure))
                return future
            with_asks = framed((packed, self._asks.pack(asks)))
            without = framed((packed, None)) if len(self._links) > 1 else with_asks
            self._steps.append(future)
            for link in self._links.values():
                link.post_frame(with_asks if link is self._answering else without)
        return future

    def set_interrupted(self, interrupted: bool) -> None:
        """Steps that follow may count on this one's pages, so none is given up."""

    def pull(self, source: Executor, pages: PagePairs) -> Future[None]:
        assert isinstance(source, LaneExecutor)
        future = _running()
        with self._sending:
            if self._failure:
                future.set_exception(copy.copy(self._failure))
                return future
            self._pulls[future] = len(self._links)
            parts = []
            for remote, link in self._links.items():
                ticket, part = remote.expect()
                link.post(Pull(ticket, source._lane, source._finished, pages))
                parts.append(part)
        for part in parts:
            part.add_done_callback(lambda _: self._count_pulled(future))
        return future

    def drop_adapter(self, number: int) -> None:
        for link in self._links.values():
            link.post(DropAdapter(number))

    def stop_listening(self, error: Exception) -> None:
        """No answer counts from now on. `fail` must follow."""
        with self._sending:
            self._failure = self._failure or error

    def fail(self, error: Exception) -> None:
        """Each future gets a copy, since raising an error ties the caller's frames to it."""
        self.stop_listening(error)
        for link in self._links.values():
            link.close()
        with self._finishing:
            futures: list[Future[Any]] = [*self._steps, *self._pulls]
            self._steps.clear()
            self._pulls.clear()
            for future in futures:
                future.set_exception(copy.copy(error))

    def _read_answers(self, on_break: Callable[[], None]) -> None:
        try:
            while True:
                self._finish(unpack_answers(self._answering.receive()))
        except LinkBroken:
            on_break()
        except Exception as error:
            self.fail(error)

    def _finish(self, answers: list[Answer]) -> None:
        with self._finishing:
            if not self._failure:
                self._finished += 1
                self._steps.popleft().set_result(answers)

    def _count_pulled(self, future: Future[None]) -> None:
        with self._finishing:
            if future in self._pulls and not self._failure:
                self._pulls[future] -= 1
                if not self._pulls[future]:
                    del self._pulls[future]
                    future.set_result(None)


def _running() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
