"""What surrounds the choices in a reply: its id, its usage, and the end of a stream."""

import time
import uuid

from loadstone.engine.outputs import RequestOutput
from loadstone.server.failures import Failure
from loadstone.server.openai.errors import error_body
from loadstone.server.openai.fields import GenerationFields
from loadstone.server.wire import Json, event


class Envelope:
    def __init__(self, id_prefix: str, kind: str, model: str, fields: GenerationFields) -> None:
        identity = f"{id_prefix}-{fields.request_id or uuid.uuid4().hex}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": model}
        self._streams_usage = fields.stream_options.include_usage
        self._always_usage = self._streams_usage and fields.stream_options.continuous_usage_stats
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        self._begun: set[str] = set()
        self.reasoning_tokens: int | None = None

    def count(self, output: RequestOutput) -> None:
        self._completion_tokens += sum(len(answer.token_ids) for answer in output.outputs)
        if output.request_id not in self._begun:
            self._begun.add(output.request_id)
            self._prompt_tokens += len(output.prompt_token_ids)
        if output.finished:
            self._cached_tokens += output.num_cached_tokens

    def whole(self, choices: list[Json], **extra: object) -> Json:
        return {**self._head, "choices": choices, "usage": self._usage(), **extra}

    def chunk(self, choice: Json, **extra: object) -> str:
        usage = {"usage": self._usage() if self._always_usage else None} if self._streams_usage else {}
        return event({**self._head, "choices": [choice], **usage, **extra})

    def closing(self, failure: Failure | None) -> str:
        last = event(error_body(failure)) if failure else event(self.whole([])) if self._streams_usage else ""
        return f"{last}data: [DONE]\n\n"

    def _usage(self) -> Json:
        reasoning = self.reasoning_tokens
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            **({} if reasoning is None else {"completion_tokens_details": {"reasoning_tokens": reasoning}}),
        }
