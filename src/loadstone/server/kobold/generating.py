"""Answers in the making, which their clients can look at and stop by a key of their own choice."""

import asyncio
from collections.abc import Sequence
from functools import cached_property
from weakref import WeakValueDictionary

from loadstone.engine.outputs import RequestOutput
from loadstone.errors import RequestError
from loadstone.server.exchange import Exchange
from loadstone.server.failures import Failure
from loadstone.server.fields import checked
from loadstone.server.kobold.fields import KoboldFields, default_bad_tokens, request_for
from loadstone.server.service import Service
from loadstone.server.wire import Json, event
from loadstone.text import Tokenizer

_ERROR_TYPES = {401: "unauthorized", 429: "service_unavailable", 500: "server_error", 503: "service_unavailable"}


class KoboldState:
    """What one server keeps between requests."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.by_genkey: WeakValueDictionary[str, KoboldExchange] = WeakValueDictionary()

    @cached_property
    def default_bans(self) -> list[int]:
        return default_bad_tokens(self._tokenizer)


class KoboldExchange(Exchange):
    hears_tokens = True
    ended_early: asyncio.Event

    def __init__(self, service: Service, body: Json, state: KoboldState, stream: bool) -> None:
        fields = checked(KoboldFields, body)
        if stream and fields.n > 1:
            raise RequestError("A stream holds one answer. Leave out n, or use /api/v1/generate.", "n")
        self.requests, self.stream = [request_for(service, fields, lambda: state.default_bans)], stream
        self.ended_early = asyncio.Event()
        self._texts: list[list[str]] = [[] for _ in range(fields.n)]
        self._by_genkey, self._genkey = state.by_genkey, fields.genkey
        if fields.genkey:
            state.by_genkey[fields.genkey] = self

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        return {"results": [{"text": "".join(texts)} for texts in self._texts]}

    def opening(self) -> str:
        return ""

    def news(self, output: RequestOutput) -> str:
        (answer,) = output.outputs
        self._texts[answer.index].append(answer.text)
        return event({"token": answer.text}, "message")

    def closing(self, failure: Failure | None) -> str:
        return event(error_body(failure), "error") if failure else ""

    def close(self) -> None:
        if self._by_genkey.get(self._genkey) is self:  # A later request may have taken the key.
            del self._by_genkey[self._genkey]


def error_body(failure: Failure) -> Json:
    return {"detail": {"msg": str(failure), "type": _ERROR_TYPES.get(failure.status, "bad_input")}}
