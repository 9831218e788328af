"""What every request passes before its route: the log, the guards, and CORS."""

import logging
import time
import uuid
from collections.abc import Callable

from fastapi import Request, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loadstone.checkpoint import printable
from loadstone.server.failures import Failure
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
        scope["root_path"] = self._service.settings.root_path.rstrip("/")
        http, began, status = Request(scope), time.monotonic(), None
        identity = http.headers.get("x-request-id", "")[:200] or uuid.uuid4().hex

        async def noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message["headers"], (b"x-request-id", identity.encode("latin-1"))]}
            await send(message)

        try:
            if self._guards_site:
                require_own_site(http, self._service.settings)
        except Failure as failure:
            await self._refuse(http, failure)(scope, receive, noting)
        else:
            await self._cors(scope, receive, noting)
        if self._service.settings.access_log and not (status == 200 and path_of(http) in _POLLED):
            # Without the query, which may hold a key or a prompt.
            client, took = http.client.host if http.client else "-", time.monotonic() - began
            logger.info(
                "%s %s %s %s %.2f s", printable(client), http.method, printable(scope["path"]), status or "left", took
            )

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, app = Request(scope), self._app
        try:
            require_key(http, self._service)
        except Failure as failure:
            app = self._refuse(http, failure)
        await app(scope, receive, send)


class _Cors(CORSMiddleware):
    also_admits: Callable[[str], bool] | None = None

    def is_allowed_origin(self, origin: str) -> bool:
        return super().is_allowed_origin(origin) or bool(self.also_admits and self.also_admits(origin))
