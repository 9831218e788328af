"""Messages, whole or streamed, and the count of a prompt's tokens."""

import uuid
from collections.abc import Iterable, Sequence

from fastapi import Request, Response

from loadstone.engine.outputs import CompletionOutput, RequestOutput
from loadstone.engine.requests import ContextOverflowError
from loadstone.errors import RequestError
from loadstone.server.agents.objects import note
from loadstone.server.anthropic.blocks import Blocks
from loadstone.server.anthropic.chat import chat_of
from loadstone.server.anthropic.errors import error_body
from loadstone.server.anthropic.fields import CountFields, MessageFields
from loadstone.server.chatting import ChatTurn
from loadstone.server.exchange import Exchange, respond
from loadstone.server.failures import Failure
from loadstone.server.fields import checked
from loadstone.server.routing import Routes
from loadstone.server.service import Service
from loadstone.server.wire import Json, event, json_response

_MAX_COUNTED_CHARS = 1 << 20
"""Past this, a prompt that is plainly too long is refused without being tokenised."""

router = Routes("Anthropic", error_body)


@router.takes("/v1/messages", MessageFields)
async def create_message(http: Request) -> Response:
    """The next message of a conversation."""
    return await respond(http, MessageExchange)


@router.takes("/v1/messages/count_tokens", CountFields)
async def count_tokens(http: Request) -> Response:
    """The length of a conversation's prompt, even if it does not fit the context."""
    return await respond(http, _count)


def _count(service: Service, body: Json) -> Response:
    fields = checked(CountFields, body)
    service.require_model(fields.model)
    messages, options = chat_of(fields)
    prompt = ChatTurn(service, messages, must_fit=False, **options).prompt
    return json_response({"input_tokens": len(prompt.token_ids)})


def _turn(service: Service, fields: MessageFields) -> ChatTurn:
    messages, options = chat_of(fields)
    try:
        return ChatTurn(service, messages, **options)
    except ContextOverflowError as error:
        # Agents match these words and cut their history by the difference, so a lower bound is the last resort.
        length = f"at least {error.prompt_tokens}"
        if len(str((messages, options))) <= _MAX_COUNTED_CHARS:
            length = str(len(ChatTurn(service, messages, must_fit=False, **options).prompt.token_ids))
        raise RequestError(f"prompt is too long: {length} tokens > {error.context - 1} maximum") from None


class MessageExchange(Exchange):
    def __init__(self, service: Service, body: Json) -> None:
        self._fields = fields = checked(MessageFields, body)
        adapter = service.require_model(fields.model)
        params, turn = fields.sampling_params(service), _turn(service, fields)
        self.requests, self.stream = [turn.request(params, adapter, fields.cache_salt)], fields.stream
        thinking = fields.thinking
        if thinking and thinking.budget_tokens is not None and (turn.prompt.reasoning or turn.prompt.channels):
            note("thinking.budget_tokens is not enforced: only max_tokens limits the model's reasoning.")
        self._reader, self._blocks = turn.reader(), Blocks(not thinking or thinking.display != "omitted")
        self._model, self._has_started = adapter or service.model_name, False
        self._prompt_tokens, self._cached_tokens, self._output_tokens = len(turn.prompt.token_ids), 0, 0
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    @property
    def keep_alive(self) -> str:
        return self._start() + _events([{"type": "ping"}])

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        self._take(*outputs)
        return self._message()

    def opening(self) -> str:
        return ""

    def news(self, output: RequestOutput) -> str:
        self._cached_tokens = output.num_cached_tokens
        return self._start() + _events(self._take(output))

    def closing(self, failure: Failure | None) -> str:
        if failure:
            return _events([error_body(failure)])
        last = {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        return _events([last, {"type": "message_stop"}])

    def _start(self) -> str:
        """Put off until there is something to send: some clients read the cached tokens only here."""
        if self._has_started:
            return ""
        self._has_started = True
        return _events([{"type": "message_start", "message": self._message()}])

    def _take(self, output: RequestOutput) -> list[Json]:
        (answer,) = output.outputs
        self._cached_tokens = output.num_cached_tokens
        if not self._fields.max_tokens:
            self._stop["stop_reason"] = "max_tokens"
            return []
        self._output_tokens += len(answer.token_ids)
        events = list(self._blocks.add(self._reader.push(answer)))
        if answer.finished():
            events += self._blocks.close()
            reason = self._stop_reason(answer)
            self._stop = {
                "stop_reason": reason,
                "stop_sequence": answer.stop_reason if reason == "stop_sequence" else None,
            }
        return events

    def _stop_reason(self, answer: CompletionOutput) -> str:
        if self._reader.finish_reason == "length":
            return "max_tokens" if self._output_tokens == self._fields.max_tokens else "model_context_window_exceeded"
        if isinstance(answer.stop_reason, str):  # Before tool_use, since it may have cut a call short.
            return "stop_sequence"
        return "tool_use" if self._reader.finish_reason == "tool_calls" else "end_turn"

    def _message(self) -> Json:
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": self._blocks.content, **self._stop, "usage": self._usage()}

    def _usage(self) -> Json:
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"thinking_tokens": self._reader.reasoning_tokens},
        }


def _events(events: Iterable[Json]) -> str:
    return "".join(event(each, each["type"]) for each in events)
