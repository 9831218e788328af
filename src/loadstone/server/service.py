"""The engine as every protocol sees it, from the event loop."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus

from fastapi import Request as HttpRequest

from loadstone.engine.engine import Engine
from loadstone.engine.outputs import RequestOutput
from loadstone.engine.requests import Request
from loadstone.errors import GenerationError
from loadstone.server.failures import Failure
from loadstone.server.limits import MAX_OPEN_SEQUENCES


class Outputs:
    """The outputs of some requests, as they come. Iterating raises the GenerationError that ends any of them."""

    def __init__(self, requests: int) -> None:
        self._unfinished = requests
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[RequestOutput | GenerationError] = asyncio.Queue()

    def hand_over(self, output: RequestOutput | GenerationError) -> None:
        """Called in the engine's thread, which must outlive a loop that has closed."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, output)

    def __aiter__(self) -> "Outputs":
        return self

    async def __anext__(self) -> RequestOutput:
        if not self._unfinished:
            raise StopAsyncIteration
        output = await self._inbox.get()
        if isinstance(output, GenerationError):
            raise output
        self._unfinished -= output.finished
        return output


class Service:
    def __init__(self, engine: Engine, model_names: Sequence[str]) -> None:
        self.engine, self.model_names = engine, tuple(model_names)
        self.model_name = self.model_names[0]
        """The name that replies give."""
        self.started = int(time.time())
        self.open_sequences = 0
        self.large_body_turn = asyncio.Lock()

    def require_model(self, name: str | None) -> None:
        if name and name not in self.model_names:
            message = f"The model {name!r:.200} does not exist. This server has: {', '.join(self.model_names)}."
            raise Failure(HTTPStatus.NOT_FOUND, message, "model")

    @contextlib.contextmanager
    def generating(self, requests: Sequence[Request], stream: bool) -> Iterator[Outputs]:
        """Leaving the block cancels whatever is left."""
        sequences = sum(request.params.n for request in requests)
        if self.open_sequences + sequences > MAX_OPEN_SEQUENCES:
            message = (
                f"The server has {self.open_sequences} answers open, and takes at most {MAX_OPEN_SEQUENCES}. "
                "Try again shortly, or send fewer requests at once."
            )
            raise Failure(HTTPStatus.TOO_MANY_REQUESTS, message, headers={"Retry-After": "1"})
        outputs = Outputs(len(requests))
        self.open_sequences += sequences
        try:
            self.engine.submit(requests, outputs.hand_over, stream)
            yield outputs
        finally:
            self.open_sequences -= sequences
            self.engine.cancel(requests)


def service_of(http: HttpRequest) -> Service:
    service: Service = http.app.state.service
    return service
