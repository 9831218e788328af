"""Turns what users send into checked requests. This runs in the caller's thread, so it never delays generation."""

import itertools
import logging
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from loadstone.engine.grammar.compiler import Compiler
from loadstone.engine.settings import EngineSettings
from loadstone.errors import RequestError
from loadstone.sampling.draw import Sampler
from loadstone.sampling.params import SamplingParams
from loadstone.sampling.prepare import known_tokens, sampler_for
from loadstone.text import (
    Reasoning,
    Tokenizer,
    TurnEnd,
    chat_channels,
    chat_turn_end,
    doubtful_end_ids,
    encode_chat,
    false_end_ids,
    fewest_tokens,
    longest_token_chars,
    reasoning_after,
)
from loadstone.text.constrained import control_tokens_in, starts_with_spare_space
from loadstone.text.harmony.channels import Channels

if TYPE_CHECKING:
    from loadstone.engine.grammar.guide import Guide

logger = logging.getLogger(__name__)


class ContextOverflowError(RequestError):
    """A prompt that leaves no room for an answer, or for one of the length that is asked for."""

    def __init__(self, message: str, param: str, *, context: int, prompt_tokens: int, answer_tokens: int = 0) -> None:
        super().__init__(message, param)
        self.context, self.prompt_tokens, self.answer_tokens = context, prompt_tokens, answer_tokens


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: list[int]
    turn_end: TurnEnd | None = None
    """Where a chat's answer ends."""
    ends_in_label: bool = False
    """Whether the answer follows a speaker's name, so that its first space is not part of it."""
    reasoning: Reasoning | None = None
    """How the answer to a chat may begin with reasoning."""
    channels: Channels | None = None
    """Set in place of `reasoning` if the answer is in Harmony."""
    markers: Mapping[str, int] = field(default_factory=dict)
    """The control tokens that set the answer's reasoning apart."""


@dataclass(frozen=True, eq=False)
class Request:
    id: str
    prompt: Prompt
    sampler: Sampler
    max_tokens: int
    """Cut to what the context has room for."""
    end_ids: frozenset[int]
    """The model's end tokens and a chat's end of turn, unless they are to be ignored."""
    encoder_decoder: bool = False
    """Whether the prompt goes to an encoder, so that the answer is a new text and does not continue it."""
    end_text: str | None = None
    """A chat's end of turn where that is not a token, unless it is to be ignored."""
    adapter: int = 0
    """Its number among the engine's adapters, or 0 for none."""
    cache_salt: str = ""
    """Only requests with the same salt share cached prefixes."""
    shown_ids: frozenset[int] = frozenset()
    """Special tokens that stay in the text, since they mark its parts."""
    signs: Mapping[int, str] | None = None
    """What stands in the text for some tokens, for a reader that must tell them from words that spell them."""
    guide: "Guide | None" = None
    """A constraint at its start. Each answer follows a copy."""

    @property
    def params(self) -> SamplingParams:
        return self.sampler.params

    def shows(self, token_id: int) -> bool:
        """Whether it stays in the text if it is a control token."""
        return not self.params.skip_special_tokens or token_id in self.shown_ids


class RequestMaker:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        max_model_len: int,
        end_ids: Collection[int],
        settings: EngineSettings,
        encoder_decoder: bool = False,
    ) -> None:
        self.encoder_decoder = encoder_decoder
        self.adapters: dict[str, int] = {}
        """The numbers of the loaded adapters, from 1, by name."""
        self._tokenizer, self.vocab_size, self._max_model_len = tokenizer, vocab_size, max_model_len
        self._end_ids = frozenset(token for token in end_ids if 0 <= token < vocab_size) - false_end_ids(tokenizer)
        self._settings = settings
        self._grammars = Compiler(tokenizer, vocab_size)
        self._has_warned = False
        self._numbers = itertools.count()
        # The system's randomness, or forked processes would all give the same answers.
        self._seeds = random.SystemRandom() if settings.seed in (None, -1) else random.Random(str(settings.seed))

    def index_vocabulary(self) -> None:
        """Otherwise the first constraint does it, which pauses all other threads. For a server, before it listens."""
        self._grammars.lexicon()

    def text_prompt(self, text: str, add_special_tokens: bool = True, keep_last: int | None = None) -> Prompt:
        if keep_last is None:
            self._require_room_for_text(text)
        return self.token_prompt(self._tokenizer.encode(text, add_special_tokens), text, keep_last)

    def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], keep_last: int | None = None, must_fit: bool = True, **options: Any
    ) -> Prompt:
        """`options` are those of `text.encode_chat`. Without `must_fit`, the prompt is only good for counting."""
        if self.encoder_decoder and options.get("continue_final_message"):
            raise RequestError(
                "An encoder-decoder model always begins a new answer, so it cannot continue a message. "
                "Leave out continue_final_message.",
                "continue_final_message",
            )
        text, token_ids = encode_chat(
            self._tokenizer,
            messages,
            trust_control_tokens=self._settings.trust_control_tokens,
            approve=self._require_room_for_text if must_fit and keep_last is None else None,
            **options,
        )
        prompt = self.token_prompt(token_ids, text, keep_last) if must_fit else Prompt(text, token_ids)
        form = (options.get("chat_template"), options.get("tools") is not None)
        continued = messages[-1] if options.get("continue_final_message") else None
        parser = self._settings.reasoning_parser
        if channels := chat_channels(self._tokenizer, token_ids, *form, parser=parser):
            prompt = replace(prompt, channels=channels, markers=channels.ids)
        elif reasoning := reasoning_after(self._tokenizer, text, *form, parser=parser, continued=continued):
            markers = control_tokens_in(self._tokenizer, reasoning.start + reasoning.end)
            prompt = replace(prompt, reasoning=reasoning, markers=markers)
        end = chat_turn_end(self._tokenizer, *form)
        if end is None or (end.token_id or 0) >= self.vocab_size:
            return prompt
        self._warn_if_unknown_to_model(end)
        ends_in_label = end.of_transcript and options.get("add_generation_prompt", True)
        return replace(prompt, turn_end=end, ends_in_label=ends_in_label)

    def token_prompt(self, token_ids: Sequence[int], text: str | None = None, keep_last: int | None = None) -> Prompt:
        if not isinstance(token_ids, list | tuple | np.ndarray) or getattr(token_ids, "ndim", 1) != 1:
            raise RequestError(f"The prompt's token ids must be a list, but are {token_ids!r:.80}.", "prompt")
        if not len(token_ids):
            raise RequestError("The prompt is empty. Give at least one token to continue from.", "prompt")
        if keep_last is not None and len(token_ids) > keep_last:
            token_ids, text = token_ids[-keep_last:], None
        self._require_room(len(token_ids))
        return Prompt(text, known_tokens(token_ids, self.vocab_size, "prompt"))

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        adapter: str | None = None,
        cache_salt: str = "",
        calls: str | None = None,
    ) -> Request:
        """`calls` is a grammar for the answer. If `params` has a constraint too, the answer may satisfy either."""
        params = replace(params)  # A checked copy: the caller may have changed the original, and may again.
        if self.encoder_decoder and params.prompt_logprobs is not None:
            raise RequestError(
                "An encoder-decoder model does not predict its prompt's tokens, so they have no log-probabilities. "
                "Leave out prompt_logprobs, and do not ask for echo together with logprobs.",
                "prompt_logprobs",
            )
        for name in ("logprobs", "prompt_logprobs"):
            self._require_few_logprobs(name, getattr(params, name))
        end_ids, end_text = self._end_ids, None
        if (end := prompt.turn_end) is not None:
            end_ids, end_text = (end_ids, end.text) if end.token_id is None else (end_ids | {end.token_id}, None)
        seed = self._seeds.getrandbits(64) if params.seed is None or params.seed == -1 else params.seed
        sampler = sampler_for(params, seed, end_ids, self._tokenizer, self.vocab_size)
        room = self._max_model_len - len(prompt.token_ids)
        max_tokens = min(params.max_tokens or room, room)
        if params.ignore_eos:
            end_ids, end_text = frozenset(), None
        guide = None
        if params.structured_outputs is not None or calls is not None:
            before = () if self.encoder_decoder else prompt.token_ids
            drops_space = prompt.ends_in_label or starts_with_spare_space(self._tokenizer, before)
            matcher = self._grammars.matcher(params.structured_outputs, calls, prompt.channels, drops_space)
            guide = self._grammars.guide(matcher, params, prompt.reasoning, end_ids, end_text, drops_space)
        return Request(
            id=str(next(self._numbers)),
            prompt=prompt,
            sampler=sampler,
            max_tokens=max_tokens,
            end_ids=end_ids,
            encoder_decoder=self.encoder_decoder,
            end_text=end_text,
            adapter=0 if adapter is None else self.adapters[adapter],
            cache_salt=cache_salt,
            shown_ids=frozenset(prompt.markers.values()) - self._end_ids,
            guide=guide,
        )

    def _warn_if_unknown_to_model(self, end: TurnEnd) -> None:
        known = end.token_id in self._end_ids - doubtful_end_ids(self._tokenizer)
        if not (known or end.of_transcript or self._has_warned):
            self._has_warned = True
            logger.warning(
                "The chat template ends a turn with %.80r, which is not one of the model's end tokens, so this is "
                "probably a base model. Chats stop there all the same, but its instruct version will answer better.",
                end.text,
            )

    def _require_room_for_text(self, text: str) -> None:
        """Refuse a huge text without tokenising it."""
        if len(text) > 8 * self._max_model_len:  # Spares short prompts the search for the longest token.
            self._require_room(len(text) // longest_token_chars(self._tokenizer), "at least ")
            self._require_room(fewest_tokens(self._tokenizer, text, self._max_model_len), "at least ")

    def _require_room(self, length: int, qualifier: str = "") -> None:
        if length >= self._max_model_len:
            raise ContextOverflowError(
                f"This model's maximum context length is {self._max_model_len} tokens, but the prompt has "
                f"{qualifier}{length}, which leaves no room for an answer. Shorten the prompt, or raise "
                "max_model_len if the model allows it.",
                "prompt",
                context=self._max_model_len,
                prompt_tokens=length,
            )

    def _require_few_logprobs(self, name: str, asked: int | None) -> None:
        most = self._settings.max_logprobs
        if asked is not None and most != -1 and not 0 <= asked <= most:
            fix = "Lower it, or raise max_logprobs." if asked > 0 else "To get all of them, set max_logprobs to -1."
            raise RequestError(f"{name} is {asked}, but at most {most} are given. {fix}", name)
