"""DistServe's /generate, which also tells when each stage of a request began and ended."""

import time
from collections.abc import Sequence

from loadstone.engine.outputs import RequestMetrics, RequestOutput
from loadstone.errors import RequestError
from loadstone.sampling.params import SamplingParams
from loadstone.server.exchange import Exchange
from loadstone.server.failures import Failure
from loadstone.server.fields import Fields, checked
from loadstone.server.openai.errors import error_body
from loadstone.server.room import require_room
from loadstone.server.service import Service
from loadstone.server.wire import Json, json_text

_ONLY_VALUES = {"n": 1, "best_of": 1, "use_beam_search": False}


class DistServeFields(Fields):
    prompt: str
    stream: bool = False
    max_tokens: int = 16
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool = False
    n: int = 1
    best_of: int = 1
    use_beam_search: bool = False
    logprobs: int | None = None
    """The reply has no place for them."""


class DistServeExchange(Exchange):
    media_type = "text/plain; charset=utf-8"
    keep_alive = ""  # Clients parse each piece that arrives as JSON.
    hears_tokens = True

    def __init__(self, service: Service, body: Json) -> None:
        engine, fields = service.engine, checked(DistServeFields, body)
        for name, only in _ONLY_VALUES.items():
            if getattr(fields, name) != only:
                raise RequestError(f"{name} is not supported here: the reply holds one answer. Leave it out.", name)
        given = fields.model_dump(exclude={"prompt", "stream", "logprobs", *_ONLY_VALUES}, exclude_none=True)
        params = SamplingParams(**{**service.sampling_defaults, **given, "include_stop_str_in_output": True})
        prompt = engine.requests.text_prompt(fields.prompt)
        require_room(engine, prompt, fields.max_tokens)
        self.requests, self.stream = [engine.requests.request(prompt, params)], fields.stream
        self._prompt = fields.prompt
        self._texts: list[str] = []
        self._timestamps: list[float] = []
        self._events: list[Json] = []

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        text = self._prompt + "".join(self._texts)
        return {"text": text, "timestamps": self._timestamps, "lifetime_events": self._events}

    def opening(self) -> str:
        return ""

    def news(self, output: RequestOutput) -> str:
        self._timestamps.append(time.perf_counter())
        self._texts.append(output.outputs[0].text)
        if output.finished:
            self._events = _lifetime_events(output.metrics)
        return json_text({"text": "".join(self._texts)}) if self.stream else ""

    def closing(self, failure: Failure | None) -> str:
        return json_text(error_body(failure)) if failure else ""


def _lifetime_events(metrics: RequestMetrics) -> list[Json]:
    """A request that stays on one worker migrates in no time."""
    read = metrics.first_token_time
    migrated = metrics.migration_end_time or metrics.migration_start_time or read
    times = {
        "issued": metrics.arrival_time,
        "context_begin": metrics.first_scheduled_time,
        "context_end": read,
        "migration_begin": metrics.migration_start_time or read,
        "migration_end": migrated,
        "decoding_begin": metrics.decoding_start_time or migrated,
        "decoding_end": metrics.finished_time,
    }
    return [{"timestamp": when, "event_type": name} for name, when in times.items()]
