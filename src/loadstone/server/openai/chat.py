"""Chat completions."""

from collections.abc import Sequence
from typing import Any

from fastapi import Request, Response

from loadstone.engine.outputs import CompletionOutput, RequestOutput
from loadstone.errors import RequestError
from loadstone.server.body import checked
from loadstone.server.exchange import Exchange, respond
from loadstone.server.failures import Failure
from loadstone.server.openai.envelope import Envelope
from loadstone.server.openai.errors import error_body
from loadstone.server.openai.fields import GenerationFields
from loadstone.server.openai.logprobs import chat_logprobs, prompt_logprobs
from loadstone.server.openai.unsupported import without_unsupported
from loadstone.server.routing import Routes
from loadstone.server.service import Service
from loadstone.server.wire import Json

router = Routes("OpenAI", error_body)


@router.post("/v1/chat/completions")
async def chat_completions(http: Request) -> Response:
    return await respond(http, ChatExchange)


class ChatFields(GenerationFields):
    messages: list[Any]
    logprobs: bool = False
    top_logprobs: int = 0
    chat_template_kwargs: dict[Any, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    echo: bool = False

    def own_names(self) -> dict[str, str]:
        return super().own_names() | {"logprobs": "top_logprobs", "prompt": "messages"}


class ChatExchange(Exchange):
    def __init__(self, service: Service, body: Json) -> None:
        # Tools that may not be called are still described to the model, as in vLLM.
        tools = body.pop("tools", None) if body.get("tool_choice") == "none" else None
        engine, fields = service.engine, checked(ChatFields, without_unsupported(body))
        service.require_model(fields.model)
        if fields.echo:
            raise RequestError("echo is not supported in a chat. Leave it out, or use /v1/completions.", "echo")
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set logprobs to true.", "top_logprobs")
        with fields.naming_own_fields():
            params = fields.sampling_params(engine, logprobs=fields.top_logprobs if fields.logprobs else None)
            self._prompt = engine.requests.chat_prompt(
                fields.messages,
                add_special_tokens=fields.add_special_tokens,
                keep_last=fields.prompt_tokens_kept(engine),
                tools=tools or None,
                add_generation_prompt=fields.add_generation_prompt,
                continue_final_message=fields.continue_final_message,
                template_kwargs=fields.chat_template_kwargs,
            )
            self.requests, self.stream = [fields.request(engine, self._prompt, params)], fields.stream
        kind = "chat.completion.chunk" if fields.stream else "chat.completion"
        self._envelope = Envelope("chatcmpl", kind, service.model_name, fields)
        self._fields, self._tokenizer = fields, engine.tokenizer

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        (output,) = outputs
        self._envelope.count(output)
        extra = self._prompt_ids()
        if (top := self._fields.prompt_logprobs) is not None:
            extra["prompt_logprobs"] = prompt_logprobs(output.prompt_token_ids, output.prompt_logprobs or (), top)
        choices = [self._choice(each, message={"role": "assistant", "content": each.text}) for each in output.outputs]
        return self._envelope.whole(choices, **extra)

    def opening(self) -> str:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        first = self._envelope.chunk({"index": 0, **start}, **self._prompt_ids())
        return first + "".join(self._envelope.chunk({"index": index, **start}) for index in range(1, self._fields.n))

    def news(self, output: RequestOutput) -> str:
        self._envelope.count(output)
        (answer,) = output.outputs
        return self._envelope.chunk(self._choice(answer, delta={"content": answer.text}))

    def closing(self, failure: Failure | None) -> str:
        return self._envelope.closing(failure)

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self._prompt.token_ids} if self._fields.return_token_ids else {}

    def _choice(self, answer: CompletionOutput, **said: Json) -> Json:
        fields = self._fields
        return {
            "index": answer.index,
            **said,
            "logprobs": chat_logprobs(self._tokenizer, answer, fields.top_logprobs) if fields.logprobs else None,
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
            **({"token_ids": answer.token_ids} if fields.return_token_ids else {}),
        }
