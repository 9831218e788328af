"""The server's side: takes workers in, invites those of a topology, and knows which are there."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from loadstone.checkpoint.messages import listing, printable
from loadstone.cluster.home.addresses import Address, host_name, is_own
from loadstone.cluster.home.channel import Broken, Channel, reason_of
from loadstone.cluster.home.door import RETRY_SECONDS, dial
from loadstone.cluster.home.handshake import (
    GREETING_SECONDS,
    Introduction,
    OtherKey,
    Refused,
    greet_worker,
    own_versions,
)
from loadstone.cluster.home.notices import Notices
from loadstone.cluster.home.secret import Secret
from loadstone.cluster.home.settings import NAME
from loadstone.cluster.hosts import Node

logger = logging.getLogger(__name__)

MOST_WORKERS = 256
MOST_MISSED_BEATS = 5


@dataclass(eq=False)
class Guest:
    name: str
    channel: Channel
    node: Node | None = None
    """Once its Ray has joined."""
    task: asyncio.Task[None] | None = None


class Reception:
    """Other threads may read `guests`, which is replaced and never changed. All else belongs to the event loop."""

    def __init__(self, secret: Secret, names: Sequence[str]) -> None:
        """If there are `names`, only those workers are taken."""
        self._secret = secret
        self.on_gone: Callable[[Node], None] = lambda node: None
        self._names = {name.casefold(): name for name in names}
        self.name = next(name for name in _variants(host_name()) if name.casefold() not in self._names)
        self.guests: tuple[Guest, ...] = ()
        self.changed, self.notices = asyncio.Event(), Notices()
        self.trouble: dict[str, str] = {}
        """Why the latest invitation of each worker failed."""
        self._head, self._is_open = "", asyncio.Event()

    def has(self, name: str) -> bool:
        return any(guest.name.casefold() == name.casefold() for guest in self.guests)

    def address_most_reached(self) -> str | None:
        """By workers on other machines."""
        reached = Counter(guest.channel.own_address for guest in self.guests if not is_own(guest.channel.peer_address))
        return max(reached, key=reached.__getitem__, default=None)

    async def open(self, head: str) -> None:
        """Tell the workers, present and future, where Ray's head is."""
        self._head = head
        self._is_open.set()

    async def greet(self, channel: Channel, invited: str | None = None) -> None:
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                told = await greet_worker(channel, self._secret, self.name)
            self._admit(channel, told, invited)
        except OtherKey as other:
            self.notices.warn(
                f"Refused the worker {other.name} at {channel.peer_address}: it has another key. "
                "If it belongs here, give both the same --cluster-key."
            )
        except Refused as refusal:
            self.notices.warn(str(refusal))
        except OSError as error:
            if invited:
                self.trouble[invited] = f"{reason_of(error)}; it may be serving another server"
        finally:
            if not any(guest.channel is channel for guest in self.guests):
                channel.close()

    async def invite(self, name: str, address: Address) -> None:
        """Whenever that worker is missing, until cancelled."""
        while True:
            if not self.has(name):
                try:
                    channel = await dial(address)
                    self.trouble.pop(name, None)
                    await self.greet(channel, name)
                except OSError as error:
                    self.trouble[name] = f"{printable(address[0])}:{address[1]}: {reason_of(error)}"
            await asyncio.sleep(RETRY_SECONDS)

    def _admit(self, channel: Channel, told: Introduction, invited: str | None) -> None:
        name = self._name_for(told, invited)
        if objection := self._objection(name, told):
            channel.send(refused=objection)
            raise Refused(f"Refused the worker {name} at {channel.peer_address}: {objection}")
        channel.send(name=name)
        channel.keep_alive(MOST_MISSED_BEATS)
        guest = Guest(name, channel)
        guest.task = asyncio.create_task(self._attend(guest, told))
        self.guests += (guest,)
        self.changed.set()

    def _name_for(self, told: Introduction, invited: str | None) -> str:
        if told.is_named or (self._names and not invited):
            return self._names.get(told.name.casefold(), told.name)
        return invited or next(name for name in _variants(told.name) if not self._is_taken(name))

    def _is_taken(self, name: str) -> bool:
        return self.has(name) or name.casefold() == self.name.casefold()

    def _objection(self, name: str, told: Introduction) -> str | None:
        if differences := [
            f"{part} {printable(told.versions.get(part), 40)} and the server has {version}"
            for part, version in own_versions().items()
            if told.versions.get(part) != version
        ]:
            return f"the worker has {'; '.join(differences)}. Install the same on both."
        if self._names and name.casefold() not in self._names:
            return f"the topology has only {listing(self._names.values())}. Start it with one of those as its --name."
        if self._is_taken(name):
            return f"the name {name} is taken. Start it with another --name."
        return f"a cluster has {MOST_WORKERS} workers at most." if len(self.guests) >= MOST_WORKERS else None

    async def _attend(self, guest: Guest, told: Introduction) -> None:
        channel, shown = guest.channel, f"{printable(guest.name)} at {guest.channel.peer_address}"
        self.notices.inform(f"Found the worker {shown}.")
        directions = asyncio.create_task(self._direct(channel))
        try:
            reply = await channel.receive()
            if NAME.holds(reply.get("node")) and NAME.holds(reply.get("address")):
                guest.node = Node(
                    reply["node"], guest.name, reply["address"], told.cores, model=told.model, device=told.device
                )
                logger.info("%s has joined, with %d %s.", shown, told.cores, "cores" if told.cores > 1 else "core")
                self.changed.set()
                reply = await channel.receive()
            reason = printable(reply.get("leaving"), 1000).removesuffix(".")
        except Broken as error:
            reason = str(error)
        finally:
            directions.cancel()
            channel.close()
            self.guests = tuple(other for other in self.guests if other is not guest)
            self.changed.set()
        if guest.node:
            logger.warning("The worker %s is gone: %s. It can join again at any time.", shown, reason)
            self.on_gone(guest.node)
        else:
            self.notices.warn(f"The worker {shown} did not join: {reason}.")

    async def _direct(self, channel: Channel) -> None:
        await self._is_open.wait()
        channel.send(join=self._head)


def _variants(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
