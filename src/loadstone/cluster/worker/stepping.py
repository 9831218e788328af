"""The path of a token through a worker. One thread reads, computes, samples and sends, so nothing is handed over."""

import contextlib
import time
from collections import deque

from loadstone.cluster.wire.links import framed
from loadstone.cluster.wire.messages import DropAdapter, Pull
from loadstone.cluster.wire.steps import AskUnpacker, Packed, pack_answers, unpack_step
from loadstone.cluster.wire.wiring import Wiring
from loadstone.cluster.worker.pages import Pages
from loadstone.cluster.worker.peers import Peers
from loadstone.cluster.worker.running import Runner

_LATEST = 32


class Tally:
    def __init__(self) -> None:
        self._steps, self._seconds = 0, 0.0
        self._latest: deque[float] = deque(maxlen=_LATEST)

    def add(self, seconds: float) -> None:
        self._steps += 1
        self._seconds += seconds
        self._latest.append(seconds)

    def figures(self) -> tuple[int, float, float]:
        latest = self._latest.copy()
        return self._steps, self._seconds, sum(latest) / max(len(latest), 1)


class Stepper:
    def __init__(self, runner: Runner, wiring: Wiring, peers: Peers, pages: Pages, tally: Tally) -> None:
        self._runner, self._wiring, self._peers, self._pages, self._tally = runner, wiring, peers, pages, tally
        self._driver, self._asks = peers.links[wiring.number], AskUnpacker()

    def run(self) -> None:
        with self._peers.blaming(self._wiring.number):
            while True:
                match self._driver.receive():
                    case (step, asks):
                        self._step(step, asks)
                    case Pull() as pull:
                        self._pages.pull(pull)
                    case DropAdapter(number):
                        with contextlib.suppress(KeyError):  # It may have failed to load here.
                            self._runner.drop_adapter(number)

    def _step(self, packed_step: Packed, packed_asks: Packed | None) -> None:
        step, links, taken = unpack_step(packed_step), self._peers.links, {}
        asks = self._asks.unpack(packed_asks) if packed_asks else []
        if (upstream := self._wiring.upstream) is not None:
            with self._peers.blaming(upstream):
                taken = links[upstream].receive()
        began = time.perf_counter()
        if self._wiring.samples:
            self._driver.post(pack_answers(self._runner.answers(step, taken, asks)))
        else:
            frame = framed(self._runner.states(step, taken))
            for peer in self._wiring.downstream:
                links[peer].post_frame(frame)
        self._tally.add(time.perf_counter() - began)
        self._pages.note_step()
