"""Runs the server until a signal ends it."""

import asyncio
import ipaddress
import logging
import socket
from contextlib import AbstractContextManager
from types import FrameType

import uvicorn

from loadstone.checkpoint import printable
from loadstone.engine.settings import EngineSettings
from loadstone.progress import Progress
from loadstone.server.address import authority, bind, listen
from loadstone.server.app import create_app
from loadstone.server.service import Service, load_service
from loadstone.server.settings import ServerSettings

logger = logging.getLogger(__name__)

_SECONDS_TO_HEAR_OF_SHUTDOWN = 1.0


def serve(model: EngineSettings, settings: ServerSettings, loading: AbstractContextManager[Progress]) -> None:
    """Load the model and answer until Ctrl-C or SIGTERM."""
    # Bound first, so that a port in use is reported before a long download.
    with bind(settings.host, settings.port) as sock:
        with loading as progress:
            service = load_service(model, settings, progress)
        listen(sock)
        Server(service, sock).run([sock])


class Server(uvicorn.Server):
    def __init__(self, service: Service, sock: socket.socket) -> None:
        app = create_app(service)
        super().__init__(uvicorn.Config(app, log_config=None, log_level="warning", lifespan="off", ws="none"))
        self._service = service
        self._host, self._port = sock.getsockname()[:2]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if not ipaddress.ip_address(self._host).is_loopback:
            logger.warning(
                "The server asks for no key, so anyone who can reach port %d can use it. "
                "To keep it to this machine, pass --host 127.0.0.1.",
                self._port,
            )
        logger.info("Serving %s at http://%s", printable(self._service.model_name), authority(self._host, self._port))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again afterwards, which makes a traceback of Ctrl-C.
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.engine.close()
        asyncio.get_running_loop().call_later(_SECONDS_TO_HEAR_OF_SHUTDOWN, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        """A client that has stopped sending or reading must not keep the process alive."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
