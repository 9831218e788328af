"""Carries one HTTP request to the engine, and the answer back. A protocol supplies only the translation."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from fastapi import Request as HttpRequest
from fastapi import Response
from starlette.types import Receive, Scope, Send

from loadstone.engine.outputs import RequestOutput
from loadstone.engine.requests import Request
from loadstone.errors import GenerationError
from loadstone.server.body import json_object, read_body
from loadstone.server.failures import Failure, failure_of
from loadstone.server.limits import MAX_CONCURRENT_BODY_BYTES
from loadstone.server.service import Outputs, Service, service_of
from loadstone.server.wire import Json, json_response


class Exchange(Protocol):
    """One checked HTTP request: what it asks of the engine, and how its protocol words the results."""

    requests: Sequence[Request]
    stream: bool
    """Whether the reply is a stream."""
    media_type: str = "text/event-stream; charset=utf-8"
    keep_alive: str = ": keep-alive\n\n"
    """Sent when a stream has been silent for some seconds."""

    def whole(self, outputs: Sequence[RequestOutput]) -> Json | list[Any]:
        """The reply when there is no stream, from one output per request, in their order."""

    def opening(self) -> str:
        """The stream's text before the first token."""

    def news(self, output: RequestOutput) -> str:
        """The stream's text for one token, which may be none."""

    def closing(self, failure: Failure | None) -> str:
        """The stream's last text."""


async def respond(http: HttpRequest, translate: Callable[[Service, Json], Exchange | Response]) -> Response:
    """`translate` runs in a worker thread, so a long prompt does not hold up other clients' streams."""
    service, body = service_of(http), await read_body(http)
    # Tokenising takes hundreds of times a text's size in memory, so large ones take turns.
    async with service.large_body_turn if len(body) > MAX_CONCURRENT_BODY_BYTES else contextlib.nullcontext():
        translated = await asyncio.to_thread(lambda: translate(service, json_object(body)))
    return translated if isinstance(translated, Response) else _Reply(http, translated)


class _Reply(Response):
    """Generates only for as long as the client stays connected."""

    def __init__(self, http: HttpRequest, exchange: Exchange) -> None:
        super().__init__()
        self._http, self._exchange = http, exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        with service_of(self._http).generating(exchange.requests, exchange.stream) as outputs:
            sending = asyncio.create_task((self._send_stream if exchange.stream else self._send_whole)(outputs, send))
            # The body has been read, so the only message left to receive is the disconnect.
            disconnect = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
                if sending.done():
                    sending.result()
            finally:
                sending.cancel()
                disconnect.cancel()

    async def _send_whole(self, outputs: Outputs, send: Send) -> None:
        by_id = {output.request_id: output async for output in outputs}
        ordered = [by_id[request.id] for request in self._exchange.requests]
        response = await asyncio.to_thread(lambda: json_response(self._exchange.whole(ordered)))
        await response(self._http.scope, self._http.receive, send)

    async def _send_stream(self, outputs: Outputs, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        headers = [(b"content-type", self._exchange.media_type.encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(self._exchange.opening())
        failure = None
        try:
            async for output in outputs:
                if text := self._exchange.news(output):
                    await write(text)
                    # With tokens waiting nothing above yields, and a lost connection would go unnoticed.
                    await asyncio.sleep(0)
        except GenerationError as error:
            failure = failure_of(error, self._http)
        await write(self._exchange.closing(failure), more=False)
