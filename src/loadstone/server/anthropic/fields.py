"""The fields of a request for a message."""

from typing import Any, Literal

from pydantic import Field

from loadstone.errors import RequestError
from loadstone.sampling.params import SamplingParams
from loadstone.sampling.structured import StructuredOutputsParams
from loadstone.server.agents.objects import Content
from loadstone.server.fields import Fields
from loadstone.server.renaming import renaming
from loadstone.server.service import Service
from loadstone.server.wire import Json


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Content


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = None
    display: str = "summarized"


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Json | None = None


class CountFields(Fields):
    model: str | None = None
    messages: list[Message]
    system: Content = Field(default_factory=list)
    tools: list[Json] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None
    """The older place of output_config.format."""
    chat_template_kwargs: Json = Field(default_factory=dict)
    mcp_servers: list[Json] = Field(default_factory=list)
    context_management: Json = Field(default_factory=dict)

    # These are for Anthropic's billing, routing and cache, and do not change an answer.
    cache_control: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    metadata: Any = None
    service_tier: Any = None
    speed: Any = None


class MessageFields(CountFields):
    max_tokens: int = Field(ge=0)
    stream: bool = False
    stop_sequences: list[str] = Field(default_factory=list)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_tokens: int | None = None
    seed: int | None = None
    cache_salt: str = ""

    def sampling_params(self, service: Service) -> SamplingParams:
        given = self.model_dump(include={"temperature", "top_p", "top_k", "min_tokens", "seed"}, exclude_unset=True)
        given["max_tokens"] = max(1, self.max_tokens)  # 0 asks only to fill the cache.
        if self.stop_sequences:
            given["stop"] = self.stop_sequences
        if wanted := self.output_config.format or self.output_format:
            given["structured_outputs"] = _constraint(wanted)
        with renaming({"stop": "stop_sequences"}):
            return SamplingParams(**{**service.sampling_defaults, **given})


def _constraint(wanted: Json) -> StructuredOutputsParams:
    if wanted.get("type") != "json_schema" or not isinstance(schema := wanted.get("schema"), dict):
        raise RequestError('Write output_config.format as {"type": "json_schema", "schema": {...}}.', "output_config")
    return StructuredOutputsParams(json=schema)
