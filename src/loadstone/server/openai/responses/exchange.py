"""One request for a response, from its items to its last event."""

from collections.abc import Sequence

from fastapi import Response

from loadstone.engine.outputs import CompletionOutput, RequestOutput
from loadstone.engine.requests import ContextOverflowError
from loadstone.errors import RequestError
from loadstone.sampling.params import SamplingParams
from loadstone.server.exchange import Exchange
from loadstone.server.failures import Failure, failure_of
from loadstone.server.openai.logprobs import chat_logprobs
from loadstone.server.openai.responses.chat import Chat
from loadstone.server.openai.responses.errors import error_body
from loadstone.server.openai.responses.fields import ResponseFields, response_fields
from loadstone.server.openai.responses.output import Output
from loadstone.server.openai.responses.reply import Reply
from loadstone.server.openai.responses.store import Store
from loadstone.server.renaming import renaming
from loadstone.server.service import Service
from loadstone.server.wire import Json, json_response


def count(store: Store, service: Service, body: Json) -> Response:
    fields = response_fields(body)
    service.require_model(fields.model)
    with renaming(fields.own_names()):
        length = len(Chat(service, fields, store).turn(must_fit=False).prompt.token_ids)
    return json_response({"object": "response.input_tokens", "input_tokens": length})


def translate(store: Store, is_codex: bool, service: Service, body: Json) -> Exchange | Response:
    fields = response_fields(body)
    adapter = service.require_model(fields.model)
    try:
        with renaming(fields.own_names()):
            params = fields.params(service)
            reply = Reply(adapter or service.model_name, fields, params)
            return _ResponseExchange(service, fields, store, reply, params, adapter)
    except ContextOverflowError as error:
        if not (is_codex and fields.stream):
            raise
        # Codex knows an overflow only in the form that OpenAI streams. After a 400 it never shortens its history.
        worded = error_body(failure_of(error, service.engine))["error"]
        events = reply.opening() + reply.failure(worded["code"], worded["message"], worded["param"])
        return Response(events, media_type="text/event-stream")


class _ResponseExchange(Exchange):
    def __init__(
        self,
        service: Service,
        fields: ResponseFields,
        store: Store,
        reply: Reply,
        params: SamplingParams,
        adapter: str | None,
    ) -> None:
        chat = Chat(service, fields, store)
        turn = chat.turn()
        self.requests, self.stream = [turn.request(params, adapter, fields.cache_salt)], fields.stream
        self._service, self._fields, self._store, self._reply = service, fields, store, reply
        self._reader, self._output = turn.reader(), Output(reply.id, fields, chat.toolbox)
        self._history = chat.history() if fields.store else None
        self._output_tokens = 0
        self.hears_tokens = fields.wants_logprobs  # To tell which item each token belongs to.
        self._response: Json = {}

    @property
    def keep_alive(self) -> str:
        """An event, since Codex's idle timer does not count comments."""
        return self._reply.about(self._reply.response("in_progress", self._items()))

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        for output in outputs:
            self._take(output)
        return self._response

    def opening(self) -> str:
        return self._reply.opening()

    def news(self, output: RequestOutput) -> str:
        return self._reply.events(self._take(output))

    def closing(self, failure: Failure | None) -> str:
        if failure is None:
            return self._reply.about(self._response)
        for item in self._output.items[-1:]:
            item.status = "incomplete"
        code = "invalid_prompt" if isinstance(failure.cause, RequestError) else "server_error"
        return self._reply.failure(code, str(failure), failure.param, self._items())

    def _take(self, output: RequestOutput) -> list[Json]:
        (answer,) = output.outputs
        parts = self._reader.push(answer)
        is_reasoning = self._reader.reasoning_tokens > self._output_tokens
        events = list(self._output.add(parts, self._logprobs(answer), is_reasoning))
        self._output_tokens += len(answer.token_ids)
        if answer.finished():
            status = "incomplete" if self._reader.finish_reason == "length" else "completed"
            events += self._output.finish(status)
            self._response = self._reply.response(status, self._items(), usage=self._usage(output))
            if self._history is not None:
                self._store.keep(self._response, self._history)
        return events

    def _logprobs(self, answer: CompletionOutput) -> list[Json]:
        """Of one token. The end token is not part of a message."""
        fields, service = self._fields, self._service
        if not fields.wants_logprobs or answer.token_ids[-1] in self.requests[0].end_ids:
            return []
        rated = chat_logprobs(service.engine.tokenizer, answer, fields.top_logprobs, fields.tokens_as_ids(service))
        return list(rated["content"])

    def _items(self) -> list[Json]:
        return [item.json() for item in self._output.items]

    def _usage(self, output: RequestOutput) -> Json:
        return {
            "input_tokens": len(output.prompt_token_ids),
            "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reader.reasoning_tokens},
            "total_tokens": len(output.prompt_token_ids) + self._output_tokens,
        }
