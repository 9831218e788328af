"""The engine as every protocol sees it, from the event loop."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus

from fastapi import Request as HttpRequest

from loadstone.diagnosis.checking import Report, load_and_report
from loadstone.engine.engine import Engine
from loadstone.engine.outputs import RequestOutput
from loadstone.engine.requests import Request
from loadstone.engine.settings import EngineSettings
from loadstone.errors import GenerationError
from loadstone.progress import Progress, no_progress
from loadstone.server.failures import Failure
from loadstone.server.limits import MAX_OPEN_SEQUENCES
from loadstone.server.settings import ServerSettings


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
    def __init__(self, engine: Engine, settings: ServerSettings, report: Report) -> None:
        self.engine, self.settings, self.report = engine, settings, report
        self.model_names = tuple(settings.served_model_name) or (str(engine.settings.model),)
        self.sampling_defaults = {**engine.sampling_defaults, **settings.request_defaults}
        """Arguments for SamplingParams, where a request leaves them out."""
        self.model_name = self.model_names[0]
        """The name that replies give."""
        self.started = int(time.time())
        self.open_sequences = 0
        self.large_body_turn = asyncio.Lock()

    def require_model(self, name: str | None) -> str | None:
        """The adapter of that name, or None for the model itself."""
        adapters = self.engine.requests.adapters
        if name in adapters:
            return name
        if name and name not in self.model_names and not self.settings.any_model_name:
            known = ", ".join([*self.model_names, *adapters])
            fix = "Use one of those, or add this name to --served-model-name."
            message = f"The model {name!r:.200} does not exist. This server has: {known}. {fix}"
            raise Failure(HTTPStatus.NOT_FOUND, message, "model")
        return None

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


def load_service(model: EngineSettings, settings: ServerSettings, progress: Progress = no_progress) -> Service:
    engine, report = load_and_report(model, progress)
    return Service(engine, settings, report)


def service_of(http: HttpRequest) -> Service:
    service: Service = http.app.state.service
    return service
