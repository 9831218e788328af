"""Cache pages from one GPU to another, without passing through either machine's own memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch

from loadstone.backends.torch.cache import Pages
from loadstone.backends.torch.collectives import Group
from loadstone.model.regions import Region

_BYTES_AT_ONCE = 32 << 20


class PairCourier:
    """The sender stops first, and waits for the receiver's step, which is the shorter.

    So a receiver that has stopped waits for nobody, and no circle of waits can close through a stage's ranks.
    """

    def __init__(
        self, pair: Group, in_turn: Callable[[], AbstractContextManager[None]], pages: Callable[[], Pages]
    ) -> None:
        self._pair, self._in_turn, self._pages = pair, in_turn, pages

    def send(self, region: Region, pages: Sequence[int], on_ready: Callable[[], None]) -> None:
        with self._in_turn():
            on_ready()
            for some in self._parcels(region, pages):
                self._pair.send(self._pages().read_on_device(region, some))

    def receive(self, region: Region, pages: Sequence[int]) -> None:
        with self._in_turn():
            cache = self._pages()
            for some in self._parcels(region, pages):
                values = self._pair.receive([cache.bytes_on_device(region, len(some))], torch.uint8)
                cache.write_on_device(region, some, values)

    def _parcels(self, region: Region, pages: Sequence[int]) -> Iterator[Sequence[int]]:
        count = max(1, _BYTES_AT_ONCE // self._pages().bytes_on_device(region, 1))
        return (pages[first : first + count] for first in range(0, len(pages), count))
