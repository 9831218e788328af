"""What every request passes before its route: the log, the guards, and CORS."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable
from http import HTTPStatus

from fastapi import Request, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loadstone.checkpoint import printable
from loadstone.server import limits
from loadstone.server.failures import Failure, failure_of
from loadstone.server.guards import admits_origin, require_key, require_own_site
from loadstone.server.routing import path_of
from loadstone.server.service import Service

logger = logging.getLogger(__name__)

_POLLED = ("/health", "/ping", "/metrics", "/load")


class Doorway:
    def __init__(
        self, app: ASGIApp, service: Service, is_local: bool, refuse: Callable[[Request, Failure], Response]
    ) -> None:
        """`is_local` is whether the server listens on loopback."""
        settings = service.settings
        self._app, self._service, self._refuse = app, service, refuse
        self._guards_site = is_local and not settings.api_key
        self._cors = _Cors(
            self._with_key,
            allow_origins=(() if self._guards_site else ["*"])
            if settings.allowed_origins is None
            else settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["Retry-After", "X-Request-Id"],
        )
        if self._guards_site and settings.allowed_origins is None:
            self._cors.also_admits = lambda origin: admits_origin(origin, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = self._service.settings.root_path
        http, began = Request(scope), time.monotonic()
        passage = http.state.passage = _Passage(http, receive, send)
        try:
            if self._guards_site:
                require_own_site(http, self._service.settings)
        except Failure as failure:
            await self._refuse(http, failure)(scope, passage.receive, passage.send)
        else:
            await self._cors(scope, passage.receive, passage.send)
        status = passage.status
        if self._service.settings.access_log and not (status == 200 and path_of(http) in _POLLED):
            # Without the query, which may hold a key or a prompt.
            client, took = http.client.host if http.client else "-", time.monotonic() - began
            logger.info(
                "%s %s %s %s %.2f s", printable(client), http.method, printable(scope["path"]), status or "left", took
            )

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope)
        try:
            require_key(http, self._service)
            await self._app(scope, receive, send)
        except Exception as error:
            if http.state.passage.status:  # Only a broken connection can still tell the client.
                raise
            if not isinstance(error, Failure):
                logger.exception("A request failed.")
            await self._refuse(http, failure_of(error, self._service.engine))(scope, receive, send)


class _Passage:
    """One request's messages, in and out."""

    def __init__(self, http: Request, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._identity = http.headers.get("x-request-id", "")[:200].strip() or uuid.uuid4().hex
        self._has_more_body = "content-length" in http.headers or "transfer-encoding" in http.headers
        self.status: int | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_more_body = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message = {**message, "headers": [*message["headers"], (b"x-request-id", self._identity.encode("latin-1"))]}
        elif self._has_more_body and not message.get("more_body") and self.status != HTTPStatus.REQUEST_TIMEOUT:
            await self._send({**message, "more_body": True})
            await self._discard_body()
            message = {"type": message["type"]}
        await self._send(message)

    async def _discard_body(self) -> None:
        """If the connection closed while the client was sending, it would see a reset and not the refusal."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limits.MAX_STALL_SECONDS):
                while self._has_more_body:
                    await self.receive()


class _Cors(CORSMiddleware):
    also_admits: Callable[[str], bool] | None = None

    def is_allowed_origin(self, origin: str) -> bool:
        return super().is_allowed_origin(origin) or bool(self.also_admits and self.also_admits(origin))
