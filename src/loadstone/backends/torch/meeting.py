"""Where the members of a group leave their addresses for each other. torch's own stores admit anybody."""

import selectors
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Protocol

from torch.distributed import Store


class Line(Protocol):
    """To another member, who has proved who it is. A broken one raises ConnectionError."""

    socket: socket.socket

    def post(self, message: object) -> None: ...

    def receive(self) -> Any: ...


class Meeting(Store):  # type: ignore[misc]
    """Until it is adjourned, whatever one member sets is sent to all. Till then torch uses it from one thread."""

    def __init__(self, lines: Sequence[Line]) -> None:
        super().__init__()
        self.was_cut_short = False
        self._lines, self._speaking = lines, list(lines)
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        for line in self._lines:
            line.post((key, value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """Without a limit, since whoever finds a member lost closes the lines."""
        while not self.check(keys):
            self._listen()

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def clone(self) -> "Meeting":
        return self

    def adjourn(self) -> None:
        """Leaves nothing unread on the lines, which are then free for other messages."""
        lines, self._lines = self._lines, ()  # torch's watchdog sets a key whenever NCCL fails.
        for line in lines:
            line.post(None)
        while self._speaking:
            self._listen()

    def _listen(self) -> None:
        if not self._speaking:
            raise LookupError("no member is left to give what is awaited")
        with selectors.DefaultSelector() as selector:
            for each in self._speaking:
                selector.register(each.socket, selectors.EVENT_READ, each)
            line = selector.select()[0][0].data
        try:
            message = line.receive()
        except ConnectionError:
            self.was_cut_short = True  # torch may wrap the error in one of its own.
            raise
        if message is None:
            self._speaking.remove(line)
        else:
            self._values.update([message])
