"""The engine's results as a blocking iterator."""

import queue
from collections.abc import Generator, Sequence

from loadstone.engine.engine import Engine
from loadstone.engine.outputs import RequestOutput
from loadstone.engine.requests import Request
from loadstone.errors import GenerationError


def outputs_of(engine: Engine, requests: Sequence[Request], stream: bool) -> Generator[RequestOutput, None, None]:
    """Outputs as they come. Closing the iterator, an error or Ctrl-C cancels whatever is left."""
    inbox: queue.SimpleQueue[RequestOutput | GenerationError] = queue.SimpleQueue()
    try:
        engine.submit(requests, inbox.put, stream)
        unfinished = len(requests)
        while unfinished:
            output = inbox.get()
            if isinstance(output, GenerationError):
                raise output
            unfinished -= output.finished
            yield output
    finally:
        engine.cancel(requests)
