"""Chat completions."""

from collections.abc import Sequence
from typing import Any, Literal

from fastapi import Request, Response

from loadstone.engine.outputs import CompletionOutput, RequestOutput
from loadstone.errors import RequestError
from loadstone.server.chatting import ChatTurn
from loadstone.server.exchange import Exchange, respond
from loadstone.server.failures import Failure
from loadstone.server.fields import checked
from loadstone.server.openai.envelope import Envelope
from loadstone.server.openai.errors import error_body
from loadstone.server.openai.fields import GenerationFields
from loadstone.server.openai.logprobs import chat_logprobs, prompt_logprobs
from loadstone.server.openai.reply import Wording
from loadstone.server.openai.tools import ToolFields, with_function_calls
from loadstone.server.openai.unsupported import without_unsupported
from loadstone.server.renaming import renaming
from loadstone.server.routing import Routes
from loadstone.server.service import Service
from loadstone.server.toolset import Named
from loadstone.server.wire import Json
from loadstone.text.messages import plain_messages
from loadstone.text.parts import Part, Said

router = Routes("OpenAI", error_body)


class PromptFields(ToolFields):
    """Those that shape a chat's prompt."""

    messages: list[Any]
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[Any, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def turn(self, service: Service, keep_last: int | None = None, **options: Any) -> ChatTurn:
        variables = dict(self.chat_template_kwargs or {})
        among_variables = variables.pop("chat_template", None)
        template = among_variables if self.chat_template is None else self.chat_template
        if template is not None and not service.settings.trust_request_chat_template:
            raise RequestError(
                "chat_template is code, which this server does not take from a request. "
                "Leave it out, or start the server with --trust-request-chat-template.",
                "chat_template",
            )
        return ChatTurn(
            service,
            list(map(with_function_calls, self.messages)),
            **self.tool_options(),
            documents=self.documents or None,
            reasoning_effort=self.reasoning_effort,
            chat_template=template,
            template_kwargs=variables,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            keep_last=keep_last,
            **options,
        )


class ChatFields(GenerationFields, PromptFields):
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    echo: bool = False

    def own_names(self) -> dict[str, str]:
        names = super().own_names() | {"logprobs": "top_logprobs", "prompt": "messages"}
        return names | ({"tools": "functions", "tool_choice": "function_call"} if self.is_legacy else {})


@router.takes("/v1/chat/completions", ChatFields)
async def chat_completions(http: Request) -> Response:
    """The next message of a chat, with its reasoning and its calls of tools."""
    return await respond(http, ChatExchange)


class ChatExchange(Exchange):
    def __init__(self, service: Service, body: Json) -> None:
        engine, fields = service.engine, checked(ChatFields, without_unsupported(body))
        adapter = service.require_model(fields.model)
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set logprobs to true.", "top_logprobs")
        with renaming(fields.own_names()):
            params = fields.sampling_params(service, logprobs=fields.top_logprobs if fields.logprobs else None)
            turn = fields.turn(service, fields.prompt_tokens_kept(engine))
            fields.require_room(engine, turn.prompt)
            self.requests, self.stream = [turn.request(params, adapter, fields.cache_salt)], fields.stream
        kind = "chat.completion.chunk" if fields.stream else "chat.completion"
        self._envelope = Envelope("chatcmpl", kind, adapter or service.model_name, fields)
        self._fields, self._service, self._prompt = fields, service, turn.prompt
        self._readers, customs = [turn.reader() for _ in range(params.n)], fields.custom_names()
        self._wordings = [Wording(fields.include_reasoning, fields.is_legacy, customs) for _ in self._readers]

        (last,) = plain_messages([with_function_calls(fields.messages[-1])])
        self._role = service.settings.response_role if fields.add_generation_prompt else last["role"]
        self._echo: str = last["content"] if fields.echo and last["role"] == self._role else ""
        # OpenAI and vLLM say "stop" when the request named the tool.
        self._called = "function_call" if fields.is_legacy else "tool_calls"
        if isinstance(fields.tool_options()["tool_choice"], Named):
            self._called = "stop"

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        (output,) = outputs
        self._envelope.count(output)
        extra = self._prompt_ids()
        if (top := self._fields.prompt_logprobs) is not None:
            extra["prompt_logprobs"] = prompt_logprobs(output.prompt_token_ids, output.prompt_logprobs or (), top)
        choices = []
        for answer in output.outputs:
            message = self._wordings[answer.index].message([Said(self._echo), *self._parts(answer)])
            choices.append(self._choice(answer, message={"role": self._role, **message}))
        return self._envelope.whole(choices, **extra)

    def opening(self) -> str:
        start = {"delta": {"role": self._role, "content": self._echo}, "logprobs": None, "finish_reason": None}
        first = self._envelope.chunk({"index": 0, **start}, **self._prompt_ids())
        return first + "".join(
            self._envelope.chunk({"index": index, **start}) for index in range(1, len(self._readers))
        )

    def news(self, output: RequestOutput) -> str:
        self._envelope.count(output)
        (answer,) = output.outputs
        delta = self._wordings[answer.index].delta(self._parts(answer), answer.finished())
        return self._envelope.chunk(self._choice(answer, delta=delta or {"content": ""}))

    def closing(self, failure: Failure | None) -> str:
        return self._envelope.closing(failure)

    def _parts(self, answer: CompletionOutput) -> list[Part]:
        reader, envelope = self._readers[answer.index], self._envelope
        before, parts = reader.reasoning_tokens, reader.push(answer)
        envelope.reasoning_tokens = (envelope.reasoning_tokens or 0) + reader.reasoning_tokens - before
        return parts

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self._prompt.token_ids} if self._fields.return_token_ids else {}

    def _choice(self, answer: CompletionOutput, **said: Json) -> Json:
        fields, service, reason = self._fields, self._service, self._readers[answer.index].finish_reason
        as_ids, tokenizer = fields.tokens_as_ids(service), service.engine.tokenizer
        return {
            "index": answer.index,
            **said,
            "logprobs": chat_logprobs(tokenizer, answer, fields.top_logprobs, as_ids) if fields.logprobs else None,
            "finish_reason": self._called if reason == "tool_calls" else reason,
            "stop_reason": answer.stop_reason,
            **({"token_ids": answer.token_ids} if fields.return_token_ids else {}),
        }
