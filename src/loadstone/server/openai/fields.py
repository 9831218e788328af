"""The fields that chats and completions share, and the engine's requests that they stand for."""

from typing import Any, ClassVar, Literal

from loadstone.engine.engine import Engine
from loadstone.engine.requests import Prompt, Request
from loadstone.errors import RequestError
from loadstone.sampling.params import MAX_STRING_CHARS, SamplingParams
from loadstone.server.fields import Fields
from loadstone.server.openai.constraints import ConstraintFields
from loadstone.server.openai.sampling_fields import SpeltFields
from loadstone.server.room import require_room
from loadstone.server.service import Service


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False
    """No effect."""


class GenerationFields(SpeltFields, ConstraintFields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    best_of: int = 1
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    cache_salt: str = ""
    request_id: str = ""

    can_keep_first_tokens: ClassVar[bool] = False

    @property
    def token_limit(self) -> int | None:
        limit: int | None = getattr(self, self._limit_field())
        return None if self.is_unlimited else limit

    @property
    def is_unlimited(self) -> bool:
        """llama.cpp's way to leave the length to the server."""
        return bool(getattr(self, self._limit_field()) == -1)

    def tokens_as_ids(self, service: Service) -> bool:
        asked = self.return_tokens_as_token_ids
        return service.settings.return_tokens_as_token_ids if asked is None else asked

    def own_names(self) -> dict[str, str]:
        return super().own_names() | {"max_tokens": self._limit_field(), "structured_outputs": self.constraint_field()}

    def sampling_params(self, service: Service, **decided: Any) -> SamplingParams:
        """`decided` comes first, then the request's fields, then the model's defaults."""
        self._require_coherent()
        arguments = {"max_tokens": None, **self.sampling_arguments(service.sampling_defaults)}
        if self.token_limit is not None:
            arguments["max_tokens"] = self.token_limit
        return SamplingParams(**{**arguments, "structured_outputs": self.constraint(), **decided})

    def prompt_tokens_kept(self, engine: Engine, default_room: int = 1) -> int | None:
        kept = self.truncate_prompt_tokens
        if kept is not None and self.truncation_side == "right" and not self.can_keep_first_tokens:
            raise RequestError(
                'truncation_side "right" would cut off the end of the chat, which asks for the answer. Leave it out.',
                "truncation_side",
            )
        if kept == -1:
            return max(1, engine.max_model_len - (self.token_limit or max(default_room, self.min_tokens or 0)))
        if kept is not None and kept < 1:
            raise RequestError(
                f"truncate_prompt_tokens must be at least 1, or -1 for what fits, but is {kept}.",
                "truncate_prompt_tokens",
            )
        return kept

    def require_room(self, engine: Engine, prompt: Prompt) -> None:
        require_room(engine, prompt, self.token_limit)
        require_room(engine, prompt, self.min_tokens, "min_tokens")

    def request(self, engine: Engine, prompt: Prompt, params: SamplingParams, adapter: str | None = None) -> Request:
        self.require_room(engine, prompt)
        return engine.requests.request(prompt, params, adapter, self.cache_salt)

    def _limit_field(self) -> str:
        if self.max_completion_tokens is not None:
            return "max_completion_tokens"
        return "n_predict" if self.max_tokens is None and self.n_predict is not None else "max_tokens"

    def _require_coherent(self) -> None:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        if self.best_of not in (1, self.n):
            raise RequestError(
                "best_of cannot be honoured: searching among answers is not supported. Make it equal to n.", "best_of"
            )
        for name in ("cache_salt", "request_id"):
            if len(getattr(self, name)) > MAX_STRING_CHARS:
                raise RequestError(f"{name} has more than {MAX_STRING_CHARS} characters. Shorten it.", name)
