"""An HTTP connection that is dropped when its client stops reading, or never finishes a request's headers."""

import asyncio
import socket

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from loadstone.server import limits

_UNSENT_BYTES = 16 << 10


class Connection(H11Protocol):
    _watch: asyncio.TimerHandle | None = None
    _headers_due: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=1)  # So that the last bytes of a reply are watched too.
        sock = transport.get_extra_info("socket")
        # The system would otherwise take megabytes, which is many whole answers, from a server that nobody hears.
        if sock.proto == socket.IPPROTO_TCP and hasattr(socket, "TCP_NOTSENT_LOWAT"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        # uvicorn times only the silence after a reply, so a client that never begins could stay for good.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def handle_events(self) -> None:
        super().handle_events()
        if self.conn.their_state is not h11.IDLE:
            self._stop_awaiting_headers()
        elif self._headers_due is None and (self.timeout_keep_alive_task is None or self.conn.trailing_data[0]):
            self._headers_due = self.loop.call_later(limits.MAX_STALL_SECONDS, self.transport.abort)

    def shutdown(self) -> None:
        if not self.transport.is_closing():  # A TLS transport that is closed twice fails at every later call.
            super().shutdown()

    def _should_upgrade(self) -> bool:
        """Java's clients offer HTTP/2 in each request, and uvicorn would advise installing a WebSocket library."""
        return False

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_later()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_watching()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        self._stop_awaiting_headers()
        super().connection_lost(exc)

    def _check_later(self) -> None:
        self._watch = self.loop.call_later(
            limits.MAX_STALL_SECONDS, self._check, self.transport.get_write_buffer_size()
        )

    def _check(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._check_later()
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()

    def _stop_awaiting_headers(self) -> None:
        if self._headers_due:
            self._headers_due.cancel()
            self._headers_due = None
