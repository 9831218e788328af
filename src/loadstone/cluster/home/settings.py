"""What a worker is told, and the checks that it shares with the server."""

import re
from dataclasses import dataclass, field
from typing import Any

from loadstone.backends.choice import DEVICES, device_named
from loadstone.checks import Rule, whole
from loadstone.errors import SettingsError

WORKER_PORT = 10128  # As cake's.
SERVER_PORT = 10129
EVERY_ADDRESS = "0.0.0.0"
LONGEST_KEY = 1024

_ADDRESS = re.compile(r"(?P<host>(?:[A-Za-z0-9_-]{1,63}\.?){1,16}+)?(?::(?P<port>[0-9]{1,5}))?")


def _is_line(value: Any, most: int) -> bool:
    return isinstance(value, str) and 0 < len(value) <= most and value.isprintable() and value == value.strip()


def _is_address(value: Any) -> bool:
    match = _ADDRESS.fullmatch(value) if _is_line(value, 260) else None
    return match is not None and int(match["port"] or 0) < 1 << 16


NAME = Rule("one line of at most 100 characters", lambda value: _is_line(value, 100))
MODEL = Rule("a path or id of at most 1024 characters", lambda value: isinstance(value, str) and 0 < len(value) <= 1024)
DEVICE = Rule(DEVICES, lambda value: isinstance(value, str) and device_named(value) is not None)
THREADS = whole(1, 4096)
ADDRESS = Rule("HOST or HOST:PORT, with a name or an IPv4 address, such as 192.168.1.2", _is_address)


def plain_key(key: str) -> str:
    """Without what an editor puts round a key in a file."""
    return key.removeprefix("\ufeff").strip()


def key_fault(name: str, value: Any) -> str | None:
    """Unlike a Rule, it never quotes the value."""
    if isinstance(value, str) and 0 < len(plain_key(value)) <= LONGEST_KEY:
        return None
    return f"{name} must be text of 1 to {LONGEST_KEY} characters."


def host_and_port(address: str | None, host: str) -> tuple[str, int | None]:
    """`host` stands in if the address names none."""
    given, _, port = (address or "").partition(":")
    return given or host, int(port) if port else None


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    key: str | None = field(default=None, repr=False)
    """Without one, only a server of the same user on the same machine is served."""
    join: str | None = None
    """The server, in place of looking for it."""
    name: str | None = None
    model: str | None = None
    threads: int | None = None
    address: str | None = None
    """Where a server can invite it."""
    device: str = "auto"

    def __post_init__(self) -> None:
        rules = {
            "join": ADDRESS,
            "name": NAME,
            "model": MODEL,
            "threads": THREADS,
            "address": ADDRESS,
            "device": DEVICE,
        }
        faults = [rule.or_none().fault(name, getattr(self, name)) for name, rule in rules.items()]
        faults.append(None if self.key is None else key_fault("key", self.key))
        if any(faults):
            raise SettingsError("\n".join(filter(None, faults)))
        object.__setattr__(self, "device", device_named(self.device))
