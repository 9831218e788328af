"""The fields of a request for a response."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from loadstone.errors import RequestError
from loadstone.sampling.params import SamplingParams
from loadstone.sampling.structured import StructuredOutputsParams
from loadstone.server.agents.objects import note
from loadstone.server.fields import Fields, checked
from loadstone.server.openai.fields import GenerationFields
from loadstone.server.openai.unsupported import without_unsupported
from loadstone.server.service import Service
from loadstone.server.wire import Json

# Why each is refused, and the values besides null with which it asks for nothing.
_REFUSED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "background": ("Responses run only while the client is connected. Leave it out, and set stream.", (False,)),
    "conversation": ("This server keeps no conversations. Use previous_response_id, or send the whole input.", ()),
    "prompt": ("This server keeps no prompt templates. Send the text as instructions.", ()),
    "context_management": ('This server does not compact a conversation. Use "truncation": "auto".', ([],)),
    "moderation": ("This server has no moderation model. Leave it out.", ()),
    "previous_input_messages": ("Send the earlier messages as input.", ()),
    "n": ("A response has one answer. Use /v1/chat/completions for more.", (1,)),
    "prompt_logprobs": ("A response has no place for them. Use /v1/chat/completions.", ()),
    "return_token_ids": ("A response has no place for them. Use /v1/chat/completions.", (False,)),
    "truncate_prompt_tokens": ('Use "truncation": "auto".', ()),
}


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Items = Annotated[list[Json], BeforeValidator(_as_items, json_schema_input_type=str | list[Json])]


class Reasoning(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class TextOptions(Fields):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: Literal["low", "medium", "high"] = "medium"


class ResponseFields(GenerationFields):
    input: Items = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    include_reasoning: bool = True
    text: TextOptions = TextOptions()
    include: list[str] = Field(default_factory=list)
    top_logprobs: int = 0
    metadata: dict[str, str] = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    # These are for OpenAI's records, cache and hosted tools, and do not change an answer.
    client_metadata: Any = None
    max_tool_calls: Any = None
    prompt_cache_options: Any = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def own_names(self) -> dict[str, str]:
        names = {"logprobs": "top_logprobs", "prompt": "input", "messages": "input"}
        is_formatted = self.text.format.get("type") != "text"
        return super().own_names() | names | ({"structured_outputs": "text.format"} if is_formatted else {})

    def params(self, service: Service) -> SamplingParams:
        if self.text.verbosity != "medium":
            note("text.verbosity is not applied. Ask for shorter or longer answers in the instructions.")
        decided: Json = {"logprobs": self.top_logprobs if self.wants_logprobs else None}
        if (constraint := _constraint(self.text.format)) is not None:
            if self.constraint() is not None:
                raise RequestError("text.format and another field both constrain the answer. Give one.", "text.format")
            decided["structured_outputs"] = constraint
        return self.sampling_params(service, **decided)

    def _limit_field(self) -> str:
        return super()._limit_field() if self.max_output_tokens is None else "max_output_tokens"


def response_fields(body: Json) -> ResponseFields:
    for name, (why, off) in _REFUSED.items():
        if body.get(name) not in (None, *off):
            raise RequestError(f"{name} is not supported. {why}", name)
    rest = {name: value for name, value in body.items() if name not in _REFUSED}
    idle_in_chats = {name: body.get(name) for name in ("metadata", "store")}
    return checked(ResponseFields, without_unsupported(rest) | idle_in_chats)


def _constraint(wanted: Json) -> StructuredOutputsParams | None:
    match wanted:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "schema": dict() as schema}:
            return StructuredOutputsParams(json=schema)
    raise RequestError(
        'text.format must be {"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "name": "...", '
        '"schema": {...}}.',
        "text.format",
    )
