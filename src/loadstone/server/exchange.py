"""Carries one HTTP request to the engine, and the answer back. A protocol supplies only the translation."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol

from fastapi import Request as HttpRequest
from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from loadstone.engine.outputs import RequestOutput
from loadstone.engine.requests import Request
from loadstone.errors import LoadstoneError, RequestError
from loadstone.server import limits
from loadstone.server.body import json_object, read_body
from loadstone.server.failures import Failure, failure_of
from loadstone.server.outputs import Outputs
from loadstone.server.service import Service, service_of
from loadstone.server.wire import Json, json_response

_MOST_IN_ONE_WRITE = 64


class Exchange(Protocol):
    """One checked HTTP request: what it asks of the engine, and how its protocol words the results."""

    requests: Sequence[Request]
    stream: bool
    """Whether the reply is a stream."""
    media_type: str = "text/event-stream; charset=utf-8"
    hears_tokens: bool = False
    """Whether `news` is called even without a stream. Its text is then dropped, and `whole` gets no outputs."""
    ended_early: asyncio.Event | None = None
    """Setting it ends generation, and the reply is finished with what there is."""

    @property
    def keep_alive(self) -> str:
        """Read and sent whenever a stream has been silent for some seconds."""
        return ": keep-alive\n\n"

    def whole(self, outputs: Sequence[RequestOutput]) -> Json | list[Any]:
        """The reply when there is no stream, from one output per request, in their order."""

    def opening(self) -> str:
        """The stream's text before the first token."""

    def news(self, output: RequestOutput) -> str:
        """The stream's text for one token, which may be none."""

    def closing(self, failure: Failure | None) -> str:
        """The stream's last text."""

    def close(self) -> None:
        """Called last, however the reply ends, unless the client left while this was being made."""
        return


async def respond(http: HttpRequest, translate: Callable[[Service, Json], Exchange | Response]) -> Response:
    """`translate` runs in a worker thread, so a long prompt does not hold up other clients' streams."""
    service = service_of(http)
    with service.preparing():
        body = await read_body(http)
        async with _while_connected(http.receive):
            translated = await service.in_thread(len(body), lambda: translate(service, json_object(body)))
            return translated if isinstance(translated, Response) else _Reply(service, translated)
    raise RequestError("The connection closed before the answer began.")


@contextlib.asynccontextmanager
async def _while_connected(receive: Receive) -> AsyncIterator[None]:
    """Leaves the block if the client goes. The body has been read, so the only message left is the disconnect."""

    async def watch() -> None:
        await receive()
        limit.reschedule(0)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as limit:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()


class _Reply(Response):
    """Generates only for as long as the client stays connected."""

    def __init__(self, service: Service, exchange: Exchange) -> None:
        super().__init__()
        self._service, self._exchange = service, exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        by_token = exchange.stream or exchange.hears_tokens
        with contextlib.closing(exchange), self._service.generating(exchange.requests, by_token) as outputs:
            reply = self._stream(outputs, send) if exchange.stream else self._whole(outputs, scope, receive, send)
            ending = exchange.ended_early and asyncio.create_task(outputs.end_on(exchange.ended_early))
            try:
                async with _while_connected(receive):
                    await reply
            finally:
                if ending:
                    ending.cancel()

    async def _whole(self, outputs: Outputs, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, ordered = self._exchange, []
        if exchange.hears_tokens:
            async for output in outputs:
                exchange.news(output)
        else:
            by_id = {output.request_id: output async for output in outputs}
            ordered = [by_id[request.id] for request in exchange.requests]
        response = await asyncio.to_thread(lambda: json_response(exchange.whole(ordered)))
        await response(scope, receive, send)

    async def _stream(self, outputs: Outputs, send: Send) -> None:
        exchange, clock = self._exchange, asyncio.get_running_loop().time
        texts, failure = [exchange.opening()], None

        async def flush(more: bool = True) -> float:
            """Returns when the next keep-alive is due."""
            await send({"type": "http.response.body", "body": "".join(texts).encode(), "more_body": more})
            texts.clear()
            return clock() + limits.KEEP_ALIVE_SECONDS

        # The last header keeps nginx from holding the stream back.
        headers = {"content-type": exchange.media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})
        due = await flush()
        try:
            while not outputs.ended:
                await outputs.wait(until=due)
                for output in outputs.take(_MOST_IN_ONE_WRITE):
                    texts.append(exchange.news(output))
                if not any(texts):
                    texts[:] = [exchange.keep_alive] if clock() >= due else []
                if texts:
                    due = await flush()
        except LoadstoneError as error:
            failure = failure_of(error, self._service.engine)
        texts.append(exchange.closing(failure))
        await flush(more=False)
