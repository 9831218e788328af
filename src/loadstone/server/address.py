"""The socket that the server listens on."""

import contextlib
import errno
import socket
from collections.abc import Iterator
from pathlib import Path

from loadstone.checkpoint import printable
from loadstone.checks import whole
from loadstone.errors import SettingsError

_CHOOSE_A_HOST = "Give --host an address of this machine: 127.0.0.1 for local clients, or 0.0.0.0 for all."
_FIXES = {
    errno.EADDRINUSE: "Stop the program that has this port, or choose another with {flag}.",
    errno.EACCES: "Choose a port of 1024 or above with {flag}.",
}


def bind(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Take the address without listening, so that clients are refused until `serve`. Port 0 picks a free one."""
    if fault := whole(0, 65535).fault("port", port):
        raise SettingsError(fault)
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        # Of a name's addresses, every client tries the IPv4 one.
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        # asyncio sends small writes at once only on sockets that name TCP as their protocol.
        sock = socket.socket(family, kind, protocol)
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot listen on the host {host!r:.80} ({error}). {_CHOOSE_A_HOST}") from None
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(address)
    except OSError as error:
        sock.close()
        raise _refusal(host.strip("[]"), port, error, flag) from None
    return sock


@contextlib.contextmanager
def bind_file(path: str) -> Iterator[socket.socket]:
    """A Unix socket, whose file is removed afterwards."""
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            sock.bind(path)
        except OSError as error:
            fix = "Give --uds a short path in a folder that exists. If no server uses a file there, remove it."
            raise SettingsError(f"Cannot listen on {printable(path)}: {error.strerror or error}. {fix}") from None
        try:
            yield sock
        finally:
            Path(path).unlink(missing_ok=True)


def listen(sock: socket.socket) -> None:
    """This fails if another server, started at the same time, was ready first."""
    try:
        sock.listen()
    except OSError as error:
        host, port = sock.getsockname()[:2]
        raise _refusal(host, port, error) from None


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _refusal(host: str, port: int, error: OSError, flag: str = "--port") -> SettingsError:
    fix = _FIXES.get(error.errno or 0, _CHOOSE_A_HOST).format(flag=flag)
    return SettingsError(f"Cannot listen on {printable(authority(host, port))}: {error.strerror}. {fix}")
