"""A machine that waits for a server, lends itself as a node, and waits again."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from loadstone.checkpoint.location import expanded
from loadstone.checkpoint.messages import printable
from loadstone.cluster.home.addresses import LOOPBACK, host_name, is_loopback, is_own, resolved
from loadstone.cluster.home.background import Background
from loadstone.cluster.home.channel import BEAT_SECONDS, Broken, reason_of
from loadstone.cluster.home.door import RETRY_SECONDS, dial, listening
from loadstone.cluster.home.handshake import Introduction, own_versions
from loadstone.cluster.home.secret import ADD_A_KEY, key_of_this_user
from loadstone.cluster.home.seeking import Seeker, Tie
from loadstone.cluster.home.settings import EVERY_ADDRESS, SERVER_PORT, WORKER_PORT, WorkerSettings, host_and_port
from loadstone.cluster.ray.starting import join_head
from loadstone.cluster.supply.copies import files_of
from loadstone.errors import SettingsError
from loadstone.resources import usable_cores

logger = logging.getLogger(__name__)

_LONGEST_REST_SECONDS = 30.0


def work(settings: WorkerSettings) -> NoReturn:
    """Until an exception, such as Ctrl-C's, is raised in this thread."""
    host, port = host_and_port(settings.address, EVERY_ADDRESS)
    server, server_port = host_and_port(settings.join, LOOPBACK)
    if settings.key is None and not (is_loopback(host) and is_loopback(server)):
        raise SettingsError(f"A worker runs what its server sends, so across machines it needs a key. {ADD_A_KEY}")
    host, name, cores = resolved(host, "--address"), settings.name or host_name(), settings.threads or usable_cores()
    join = (server, server_port or SERVER_PORT) if settings.join else None
    browse_at = None if join or settings.key is None else host
    introduction = Introduction(
        name, settings.name is not None, cores, _own_copy(settings.model), own_versions(), settings.device
    )
    seeker = Seeker(settings.key or key_of_this_user(), introduction, join, browse_at)

    with listening(host, port, WORKER_PORT, "--address") as listener, contextlib.closing(Background()) as background:
        background.start(seeker.take_invitations(listener))
        way = f"calling {join[0]}:{join[1]}, and " if join else "looking by mDNS, and " if browse_at else ""
        rest = RETRY_SECONDS
        while True:
            logger.info("%s is waiting for a server: %slistening at %s:%d.", name, way, *listener.getsockname())
            if _serve(background, background.run(seeker.find()), host, cores):
                rest = RETRY_SECONDS
            else:
                time.sleep(rest)
                rest = min(2 * rest, _LONGEST_REST_SECONDS)


def _own_copy(model: str | None) -> str | None:
    """As a process in any folder can find it."""
    if model is None:
        return None
    if (path := expanded(model)).exists():
        return str(path.absolute())
    if not files_of(model, ()):
        logger.warning("This machine has no copy of %s, so the server will send what is needed.", printable(model))
    return model


def _serve(background: Background, tie: Tie, host: str, cores: int) -> bool:
    """Whether it got as far as joining."""
    logger.info("Found the server %s. Waiting for it to start the cluster.", tie.server)
    try:
        head, address = background.run(_directions(tie, host))
        logger.info("Joining it as %s, from %s.", tie.name, address)
        with contextlib.closing(join_head(head, tie.token, address, cores)) as member:
            logger.info("Serving %s.", tie.server)
            reason = "it was stopped"
            try:
                reason = background.run(_stay(tie, member.node_id, address, lambda: member.alive))
            finally:  # Before the node ends, so that the server gives it no more work.
                background.run(_leave(tie, reason))
        logger.info("No longer serving %s: %s.", tie.server, reason)
        return True
    except (Broken, SettingsError) as error:
        logger.warning("Cannot join %s: %s.", tie.server, printable(error, 2000).removesuffix("."))
        background.run(_leave(tie, str(error)))
        return False


async def _directions(tie: Tie, host: str) -> tuple[str, str]:
    """Where Ray's head is, and the address of this machine that reaches it."""
    head = str((await tie.channel.receive()).get("join"))
    head_host, port = host_and_port(head, LOOPBACK)
    try:
        if is_loopback(head_host) and not is_own(tie.channel.peer_address):
            raise ConnectionError("it is on loopback")
        probe = await dial((head_host, port or 0), None if is_loopback(host) or is_loopback(head_host) else host)
    except OSError as error:
        raise SettingsError(
            f"the worker cannot reach the cluster at {head} ({reason_of(error)}). Let that port through the firewall, "
            f"or start the server with --cluster-address {tie.channel.peer_address}."
        ) from None
    probe.close()
    return head, probe.own_address


async def _stay(tie: Tie, node_id: str, address: str, is_alive: Callable[[], bool]) -> str:
    """Returns why it is over."""
    tie.channel.send(node=node_id, address=address)
    try:
        while is_alive():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BEAT_SECONDS):
                    await tie.channel.receive()
    except Broken as error:
        return str(error)
    return "the worker's Ray node has ended"


async def _leave(tie: Tie, reason: str) -> None:
    tie.channel.send(leaving=reason[:1000])
    tie.channel.close()
