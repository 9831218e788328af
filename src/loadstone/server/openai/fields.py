"""The fields that chats and completions share, and the engine's requests that they stand for."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from loadstone.engine.engine import Engine
from loadstone.engine.requests import ContextOverflowError, Prompt, Request
from loadstone.errors import RequestError
from loadstone.sampling.params import SamplingParams
from loadstone.server.body import Fields
from loadstone.server.service import Service


class StreamOptions(Fields):
    include_usage: bool = False


class SamplingFields(Fields):
    """Those that go to SamplingParams as they are. It checks their ranges and their items."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: Any = None
    stop_token_ids: list[Any] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    allowed_token_ids: list[Any] | None = None
    bad_words: list[Any] | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class GenerationFields(SamplingFields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: dict[Any, Any] | None = None
    truncate_prompt_tokens: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    cache_salt: str = ""
    user: str | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def tokens_as_ids(self, service: Service) -> bool:
        asked = self.return_tokens_as_token_ids
        return service.settings.return_tokens_as_token_ids if asked is None else asked

    def own_names(self) -> dict[str, str]:
        """The fields that the engine knows under other names, by those names."""
        return {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}

    @contextlib.contextmanager
    def naming_own_fields(self) -> Iterator[None]:
        """Makes a refusal name the field that the client sent."""
        try:
            yield
        except RequestError as error:
            names, message = self.own_names(), str(error)
            # Messages about other fields may quote the request, and "prompt" is also a plain word.
            if error.param in ("logprobs", "max_tokens", "min_tokens"):
                message = re.sub(r"\b(logprobs|max_tokens)\b", lambda word: names.get(word[0], word[0]), message)
            error.args, error.param = (message,), names.get(error.param or "", error.param)
            raise

    def sampling_params(self, service: Service, **decided: Any) -> SamplingParams:
        """`decided` comes first, then the request's fields, then the model's defaults."""
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        given = {name: getattr(self, name) for name in self.model_fields_set & SamplingFields.model_fields.keys()}
        if self.token_limit is not None:
            given["max_tokens"] = self.token_limit
        if self.logit_bias:
            given["logit_bias"] = {_token_id(key): bias for key, bias in self.logit_bias.items()}
        return SamplingParams(**{"max_tokens": None, **service.sampling_defaults, **given, **decided})

    def prompt_tokens_kept(self, engine: Engine, default_room: int = 1) -> int | None:
        kept = self.truncate_prompt_tokens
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


def require_room(engine: Engine, prompt: Prompt, wanted: int | None, name: str = "max_tokens") -> None:
    """The engine would cut an answer that does not fit, but a client that names a length relies on it."""
    length, context = len(prompt.token_ids), engine.max_model_len
    if wanted and length + wanted > context:
        raise ContextOverflowError(
            f"This model's maximum context length is {context} tokens, but the prompt has {length} and {name} asks "
            f"for {wanted} more. Shorten the prompt, or lower {name} to {context - length}.",
            name,
            context=context,
            prompt_tokens=length,
            answer_tokens=wanted,
        )


def _token_id(key: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", key):
        raise RequestError(f'logit_bias has the key {key!r:.40}. Its keys must be token ids, like "42".', "logit_bias")
    return int(key)
