"""Runs the server until a signal ends it."""

import asyncio
import contextlib
import logging
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn

from loadstone.checkpoint import printable
from loadstone.engine.settings import EngineSettings
from loadstone.errors import SettingsError
from loadstone.progress import Progress
from loadstone.server.address import authority, bind, bind_file, listen
from loadstone.server.app import create_app
from loadstone.server.connection import Connection
from loadstone.server.guards import is_loopback
from loadstone.server.service import Service, load_service
from loadstone.server.settings import ServerSettings
from loadstone.server.tls import tls_context

logger = logging.getLogger(__name__)

_SECONDS_TO_HEAR_OF_SHUTDOWN = 1.0
# Enough that a few slow grammars or prompts leave threads for everyone else's requests.
_PREPARING_THREADS = 32
# Longer than clients keep idle connections, or a request could be sent just as its connection is closed.
_IDLE_SECONDS = 95

Listening = Callable[[Service, str, int], contextlib.AbstractAsyncContextManager[int]]


def serve(
    model: EngineSettings, settings: ServerSettings, loading: contextlib.AbstractContextManager[Progress]
) -> None:
    """Load the model and answer until Ctrl-C or SIGTERM. The server's own faults are found before a long download."""
    # Until uvicorn takes over. By default, files would be left behind, and a container's first process would go on.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    tls, grpc = tls_context(settings), grpc_listening(settings)
    with bind_file(settings.uds) if settings.uds else bind(settings.host, settings.port) as sock:
        with loading as progress:
            service = load_service(model, settings, progress)
        listen(sock)
        Server(service, sock, tls, grpc).run([sock])


def grpc_listening(settings: ServerSettings) -> Listening | None:
    if settings.grpc_port is None:
        return None
    try:
        from loadstone.server.tgis import listening
    except ImportError:
        message = "TGIS's gRPC service needs grpcio and protobuf. Run: pip install 'loadstone[grpc]'"
        if not settings.grpc_is_optional:
            raise SettingsError(message) from None
        logger.warning("Only HTTP is served. %s", message)
        return None
    bind(settings.host, settings.grpc_port, "--grpc-port").close()
    return listening


class Server(uvicorn.Server):
    def __init__(
        self, service: Service, sock: socket.socket, tls: ssl.SSLContext | None = None, grpc: Listening | None = None
    ) -> None:
        self._service, self._grpc, self._address = service, grpc, sock.getsockname()
        self._is_file = isinstance(self._address, str)
        self._is_local = not self._is_file and is_loopback(self._address[0])
        self._at_once, self._others = False, contextlib.AsyncExitStack()
        self.grpc_port: int | None = None
        config = uvicorn.Config(
            create_app(service, self._is_local),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        service, settings = self._service, self._service.settings
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_PREPARING_THREADS, "loadstone-request"))
        host = settings.host if self._is_file else self._address[0]
        if self._grpc and settings.grpc_port is not None:
            self.grpc_port = await self._others.enter_async_context(self._grpc(service, host, settings.grpc_port))
            logger.info("TGIS's gRPC service is at %s", authority(host, self.grpc_port))
        await super().startup(sockets)
        ports = [port for port in (None if self._is_file else self._address[1], self.grpc_port) if port]
        if ports and not (settings.api_key or host == "localhost" or is_loopback(host.strip("[]"))):
            logger.warning(
                "The server asks for no key, so anyone who can reach port %s can use it. "
                "Set one with --api-key, or keep the server to this machine with --host 127.0.0.1.",
                " or ".join(map(str, ports)),
            )
        scheme = "https" if self.config.ssl else "http"
        where = f"unix:{self._address}" if self._is_file else f"{scheme}://{authority(*self._address[:2])}"
        logger.info("Serving %s at %s", printable(service.model_name), where)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again afterwards, which makes a traceback of Ctrl-C.
        self._at_once = self.should_exit or sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.stopping = True
        await asyncio.gather(super().shutdown(sockets), self._others.aclose(), self._end_open_requests())

    async def _end_open_requests(self) -> None:
        service, clock = self._service, asyncio.get_running_loop().time
        deadline = clock() + service.settings.shutdown_timeout
        if service.open_sequences and not self._at_once:
            logger.info("Finishing %d open answers. Another signal ends them at once.", service.open_sequences)
        while self._has_work() and not self._at_once and clock() < deadline:
            await asyncio.sleep(0.05)
        service.engine.close()
        asyncio.get_running_loop().call_later(_SECONDS_TO_HEAR_OF_SHUTDOWN, self._hang_up)

    def _has_work(self) -> bool:
        unsent = (connection.transport.get_write_buffer_size() for connection in self.server_state.connections)
        return bool(self._service.open_sequences or self._service.in_threads) or any(unsent)

    def _hang_up(self) -> None:
        """A client that has stopped sending or reading must not keep the process alive."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
