"""How a worker and a server come to trust each other, whichever of them dialled.

worker: a nonce
server: its name, the salt, a nonce, and its proof
worker: its introduction, signed

The server proves itself first, so a worker gives a stranger nothing against which to try keys. All later messages,
the address to join among them, are signed with keys that depend on the secret and on both nonces.
"""

import dataclasses
import functools
import hmac
import secrets
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import version

from loadstone.checkpoint.messages import printable
from loadstone.checks import FLAG
from loadstone.cluster.home.channel import FOREIGN, Broken, Channel, Message
from loadstone.cluster.home.secret import SALT_BYTES, Secret
from loadstone.cluster.home.settings import DEVICE, MODEL, NAME, THREADS
from loadstone.cluster.release import release

PROTOCOL = 1
GREETING_SECONDS = 10.0

_NONCE_BYTES = _PROOF_BYTES = 32


class Refused(Exception):
    """The message is for this side's log."""


class OtherKey(Refused):
    def __init__(self, name: object) -> None:
        super().__init__(name)
        self.name = printable(name, 100)
        """As the other side gave it, unproved."""


@functools.cache
def own_versions() -> dict[str, str]:
    """Objects and code pass between the machines, and Ray takes no node of another release."""
    return {"Loadstone": release(), "Ray": version("ray"), "Python": "{}.{}".format(*sys.version_info)}


@dataclass(frozen=True)
class Introduction:
    name: str
    is_named: bool
    """Whether the user chose the name. If not, the server may give it another."""
    cores: int
    model: str | None
    versions: dict[str, str]
    device: str = "auto"


async def greet_worker(channel: Channel, secret: Secret, name: str) -> Introduction:
    """Raises Refused, or Broken."""
    hello, _ = await channel.read()
    if hello.get("loadstone") != PROTOCOL:
        channel.send(loadstone=PROTOCOL)
        raise _other_protocol(channel, hello, "worker")
    nonces = _bytes(hello, "nonce", _NONCE_BYTES) + (ours := secrets.token_bytes(_NONCE_BYTES))
    proof = secret.sign(b"proof" + nonces)
    channel.send(loadstone=PROTOCOL, name=name, salt=secret.salt.hex(), nonce=ours.hex(), proof=proof.hex())
    channel.sign_with(secret.sign(b"server" + nonces), secret.sign(b"worker" + nonces))
    told, is_signed = await channel.read()
    if not is_signed:
        raise OtherKey(told.get("name"))
    rules = {"name": NAME, "is_named": FLAG, "cores": THREADS, "model": MODEL.or_none(), "device": DEVICE.or_none()}
    if not (all(rule.holds(told.get(key)) for key, rule in rules.items()) and isinstance(told.get("versions"), dict)):
        raise Broken(FOREIGN)
    return Introduction(
        told["name"], told["is_named"], told["cores"], told.get("model"), told["versions"], told.get("device") or "auto"
    )


async def greet_server(channel: Channel, secret_for: Callable[[bytes], Awaitable[Secret]]) -> tuple[str, Secret]:
    """The name and the secret of a server that knows the key. Raises Refused, or Broken."""
    channel.send(loadstone=PROTOCOL, nonce=(ours := secrets.token_bytes(_NONCE_BYTES)).hex())
    reply, _ = await channel.read()
    if reply.get("loadstone") != PROTOCOL:
        raise _other_protocol(channel, reply, "server")
    nonces, proof = ours + _bytes(reply, "nonce", _NONCE_BYTES), _bytes(reply, "proof", _PROOF_BYTES)
    secret = await secret_for(_bytes(reply, "salt", SALT_BYTES))
    if not hmac.compare_digest(proof, secret.sign(b"proof" + nonces)):
        raise OtherKey(reply.get("name"))
    channel.sign_with(secret.sign(b"worker" + nonces), secret.sign(b"server" + nonces))
    return printable(reply.get("name"), 100), secret


def introduce(channel: Channel, introduction: Introduction) -> None:
    channel.send(**dataclasses.asdict(introduction))


def _other_protocol(channel: Channel, message: Message, role: str) -> Exception:
    if "loadstone" not in message:
        return Broken(FOREIGN)
    return Refused(
        f"The {role} at {channel.peer_address} has another version of Loadstone than this machine's "
        f"{own_versions()['Loadstone']}. Install the same on both."
    )


def _bytes(message: Message, key: str, count: int) -> bytes:
    try:
        if len(value := bytes.fromhex(message[key])) == count:
            return value
    except (KeyError, TypeError, ValueError):
        pass
    raise Broken(FOREIGN)
