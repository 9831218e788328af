"""Decides, after a loss or when a node joins, whether to wait, restart, move or declare an outage."""

import logging
import time
from collections.abc import Iterable, Sequence
from typing import Protocol

from loadstone.checkpoint.messages import listing
from loadstone.cluster.driver.crew import Crew
from loadstone.cluster.driver.watch import Exhausted
from loadstone.cluster.hosts import Node
from loadstone.cluster.lanes import Unavailable, WorkerLost
from loadstone.cluster.placement import Placement, Usage, nodes_of
from loadstone.cluster.placing.placer import Offer
from loadstone.cluster.upkeep.bulletin import Bulletin, Loss
from loadstone.cluster.upkeep.roster import Roster
from loadstone.cluster.upkeep.setbacks import Setbacks, Timing
from loadstone.progress import Progress, no_progress

logger = logging.getLogger(__name__)


class Strategy(Protocol):
    def moved(self, placement: Placement, offers: Sequence[Offer]) -> Placement | None:
        """The nearest one that fits these nodes."""

    def improved(self, placement: Placement, offers: Sequence[Offer]) -> Placement | None:
        """One that is worth a move."""

    def fitted(self, placement: Placement, usages: Sequence[tuple[Node, Usage]]) -> Placement: ...

    def make_room(self, node: Node) -> None:
        """From now on, it has a smaller cache."""

    def described(self, placement: Placement) -> str: ...


class Recovery:
    """For one thread at a time, though any may read its attributes."""

    def __init__(self, crew: Crew, roster: Roster, strategy: Strategy, bulletin: Bulletin, timing: Timing) -> None:
        self._crew, self._roster, self._strategy = crew, roster, strategy
        self._bulletin, self._timing, self._setbacks = bulletin, timing, Setbacks(timing)
        self.placement: Placement = ()
        """The last that was loaded."""
        self.is_formed = False
        self.nodes: list[Node] = []
        self._considered = self._offers()
        self._row, self._last_loss, self._cause, self._loading_seconds = 0, 0.0, "", 0.0
        self._had_worked = False
        """Whether the last setback came after all workers had loaded."""
        self._used: dict[str, None] = {}
        self._doubted: set[Node] = set()
        self._shunned: set[Node] = set()
        """They answer, but loading there has failed since the loss. Perhaps other nodes cannot reach them."""

    def form(self, placement: Placement, progress: Progress = no_progress) -> None:
        is_same, began = placement == self.placement, time.monotonic()
        logger.info("%s", "Starting the lost workers again." if is_same else self._strategy.described(placement))
        try:
            lanes = self._crew.form(placement, progress, self._strategy.fitted)
        finally:
            self._loading_seconds += time.monotonic() - began
        self.placement, self.is_formed = placement, True
        self._used |= dict.fromkeys(node.name for node in nodes_of(placement))
        self._bulletin.publish(lanes)

    def tend(self, losses: list[Loss]) -> None:
        """Does what can be done now, and waits only for workers to load."""
        if losses:
            self._note_setback(str(losses[0][0]), [post.node.machine for _, post in losses])
        for node in (post.node for error, post in losses if isinstance(error, Exhausted)):
            self._strategy.make_room(node)
        if self.is_formed:
            self._improve(self._offers())
        else:
            self._doubt_the_silent()
            self._recover(self._offers())

    def _now(self) -> float:
        """It stands still while workers load, or a long load that always fails would look like a calm."""
        return time.monotonic() - self._loading_seconds

    def _offers(self) -> list[Offer]:
        offers = self._roster.offers()
        self.nodes = _machines(offer.node for offer in offers)
        return offers

    def _note_setback(self, cause: str, nodes: list[Node], *, for_certain: bool = False) -> None:
        logger.warning("%s", cause)
        now = self._now()
        self._row = self._row + 1 if now - self._last_loss < self._timing.calm else 1
        self._cause, self._last_loss, self._considered = cause, now, []
        self._setbacks.note(nodes, now, for_certain=for_certain)
        self._shunned = set() if self.is_formed else self._shunned | set(nodes)
        self._doubted, self._had_worked, self.is_formed = set(nodes), self.is_formed, False
        self._roster.doubt(nodes)

    def _doubt_the_silent(self) -> None:
        """Only one loss is reported, and nobody has heard from idle nodes lately."""
        silent = {*self.nodes} - {worker.post.node.machine for worker in self._crew.status()} - self._doubted
        self._doubted |= silent
        self._roster.doubt(silent)

    def _recover(self, answering: list[Offer]) -> None:
        waited, awaited = self._now() - self._last_loss, self._roster.awaited
        offers = [offer for offer in answering if not self._setbacks.rests(offer.node, self._now())]
        if self._row > self._timing.losses:  # Perhaps it is a request that kills them, wherever they run.
            self._give_up(f"Workers have failed {self._row} times in a row.")
            self._row = self._row if waited < self._timing.rest else 0
        elif awaited and waited < self._timing.answer and self._absent(offers):
            return
        elif offers != self._considered and (placement := self._moved(offers)):
            self._move(placement)
        else:
            self._considered = offers
            awaits_a_rest = self._had_worked and offers != answering
            if not (awaited or awaits_a_rest) or waited >= self._timing.last_answer:
                self._give_up(self._obstacle(offers, answering))
                self._roster.ask_again(self._timing.longest_rest)

    def _absent(self, offers: list[Offer]) -> list[Node]:
        present = {offer.node for offer in offers}
        return [node for node in nodes_of(self.placement) if node not in present]

    def _obstacle(self, offers: list[Offer], answering: list[Offer]) -> str:
        """Names the nodes that were lost earlier too, since any of them might do."""
        if resting := list(dict.fromkeys(offer.node.name for offer in answering if offer not in offers)):
            return f"Workers keep failing on {listing(resting)}."
        present = {offer.node.name for offer in offers}
        if names := [name for name in self._used if name not in present]:
            return f"The model cannot run without {listing(names)}."
        return f"The model no longer fits in the free memory of {listing(sorted(present))}."

    def _moved(self, offers: list[Offer]) -> Placement | None:
        trusted = [offer for offer in offers if offer.node.machine not in self._shunned]
        tries = (trusted, offers) if trusted != offers else (offers,)
        return next(filter(None, (self._strategy.moved(self.placement, each) for each in tries)), None)

    def _give_up(self, reason: str) -> None:
        message = f"{reason} {self._cause} Serving resumes by itself as soon as it can."
        if message != str(self._bulletin.outage) and not self._bulletin.is_closed:
            logger.error("%s", message)
            self._bulletin.publish(Unavailable(message))

    def _improve(self, offers: list[Offer]) -> None:
        working, now = set(_machines(nodes_of(self.placement))), self._now()
        trusted = [
            it for it in offers if it.node.machine in working or not self._setbacks.is_on_probation(it.node, now)
        ]
        if trusted != self._considered and not self._absent(offers) and working.isdisjoint(self._roster.awaited):
            self._considered = trusted
            if placement := self._strategy.improved(self.placement, trusted):
                self.is_formed, self._shunned = False, set()
                self._bulletin.publish(None)
                self._move(placement)

    def _move(self, placement: Placement) -> None:
        self._considered = []
        try:
            self.form(placement)
        except Exception as error:
            if self._bulletin.is_closed or (isinstance(error, WorkerLost) and self._bulletin.has_losses):
                return
            newcomers = [node for node in nodes_of(placement) if node not in nodes_of(self.placement)]
            self._note_setback(str(error), _machines(newcomers or nodes_of(placement)), for_certain=True)


def _machines(nodes: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys(node.machine for node in nodes))
