"""A request's sampling fields, in the spellings of OpenAI, vLLM, Aphrodite and llama.cpp."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from loadstone.checks import is_number, is_whole
from loadstone.errors import RequestError
from loadstone.sampling import llama_cpp
from loadstone.sampling.params import MAX_NGRAM, MAX_STRING_CHARS, SamplingParams
from loadstone.server.fields import Fields

_ONLY_THE_BEST = 1e-30


class SamplingFields(Fields):
    """Those that go to SamplingParams as they are. It checks their ranges and their items."""

    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop_token_ids: list[Any] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    allowed_token_ids: list[Any] | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    repetition_penalty_range: int | None = None
    exponential_decay_length_penalty: list[Any] | None = None
    no_repeat_ngram_size: int | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_range: int | None = None
    dry_sequence_breaker_ids: list[Any] | None = None
    dry_max_ngram: int | None = None
    dry_max_occurrences: int | None = None
    dry_early_exit_match_len: int | None = None
    dynatemp_min: float | None = None
    dynatemp_max: float | None = None
    dynatemp_exponent: float | None = None
    temperature_last: bool | None = None
    nsigma: float | None = None
    top_a: float | None = None
    tfs: float | None = None
    eta_cutoff: float | None = None
    epsilon_cutoff: float | None = None
    typical_p: float | None = None
    smoothing_factor: float | None = None
    smoothing_curve: float | None = None
    xtc_threshold: float | None = None
    xtc_probability: float | None = None
    skew: float | None = None
    mirostat_mode: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    sampler_priority: list[Any] | None = None


class SpeltFields(SamplingFields):
    """Adds those that SamplingParams has in another form, or under another name."""

    top_p: float | None = None
    stop: Any = None
    bad_words: list[Any] | None = None
    banned_phrases: list[Any] | None = None
    logit_bias: Any = None
    custom_token_bans: Any = None
    dry_sequence_breakers: Any = None
    dry_penalty_last_n: int | None = None
    sampler_order: list[Any] | None = None

    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    tfs_z: float | None = None
    top_n_sigma: float | None = None
    dynatemp_range: float | None = None
    mirostat: int | None = None
    samplers: Any = None

    def sampling_arguments(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments for SamplingParams: the request's, over the defaults."""
        given = self._respelt() | {name: getattr(self, name) for name in self.model_fields_set & _PLAIN}
        if "temperature_last" in given:  # An order among the defaults would overrule it.
            given.setdefault("sampler_priority", None)
        theirs = {name: getattr(self, name) for name in llama_cpp.NAMES}
        if self.temperature and self.dynatemp_range is None and defaults.get("dynatemp_max"):
            # The default bounds would overrule it, so they move with it.
            theirs["dynatemp_range"] = max(defaults["dynatemp_max"] - defaults.get("temperature", 1), 0)
        return _with_room_for_dry(llama_cpp.translated(given | theirs, {**defaults, **given}))

    def own_names(self) -> dict[str, str]:
        """The fields that the engine knows under other names, by those names."""
        aliases = {
            "sampler_priority": "sampler_order",
            "dry_range": "dry_penalty_last_n",
            "bad_words": "banned_phrases",
        }
        sent = self.model_fields_set
        return {name: alias for name, alias in aliases.items() if alias in sent and name not in sent}

    def _respelt(self) -> dict[str, Any]:
        forms = {
            "top_p": _ONLY_THE_BEST if self.top_p == 0 else self.top_p,
            "stop": _without_empty(self.stop),
            "bad_words": _with_phrases(self.bad_words, self.banned_phrases),
            "logit_bias": _biases(self.logit_bias),
            "custom_token_bans": _token_list(self.custom_token_bans),
            "dry_sequence_breakers": _without_empty(_breakers(self.dry_sequence_breakers)),
            "dry_range": 0 if self.dry_penalty_last_n == -1 else self.dry_penalty_last_n,
            "sampler_priority": self.sampler_order,
        }
        return {name: value for name, value in forms.items() if value is not None}


_PLAIN = frozenset(SamplingFields.model_fields)


def _with_room_for_dry(arguments: dict[str, Any]) -> dict[str, Any]:
    """Front ends offer allowed lengths that the search's default bounds do not reach, but not the bounds."""
    allowed, usual = arguments.get("dry_allowed_length", 0), SamplingParams
    if not usual.dry_max_ngram <= allowed <= MAX_NGRAM - usual.dry_max_ngram:
        return arguments
    bounds = ("dry_max_ngram", "dry_early_exit_match_len")
    return {name: getattr(usual, name) + allowed - usual.dry_allowed_length for name in bounds} | arguments


def _with_phrases(words: list[Any] | None, phrases: list[Any] | None) -> list[Any] | None:
    """Aphrodite also bans a phrase as it would begin a sentence."""
    if not phrases:
        return words
    capitalised = [each[0].upper() + each[1:] for each in phrases if isinstance(each, str) and each[:1].islower()]
    return [*(words or ()), *phrases, *capitalised]


def _without_empty(texts: Any) -> Any:
    """A form's blank line asks for nothing."""
    return [text for text in texts if text != ""] if isinstance(texts, list) else [] if texts == "" else texts


def _biases(given: Any) -> Any:
    """OpenAI's object, or llama.cpp's list of pairs, in which false bans a token."""
    if isinstance(given, dict):
        return {_token_id(key, "logit_bias"): _bias(bias) for key, bias in given.items()}
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        return {_token_id(token, "logit_bias"): _bias(bias) for token, bias in given}
    return given


def _bias(given: Any) -> Any:
    """As in vLLM and Aphrodite, one that is too large counts as the largest."""
    return -math.inf if given is False else min(max(given, -100), 100) if is_number(given) else given


def _token_list(given: Any) -> Any:
    """Front ends also send the ids as one text, with commas between them."""
    if isinstance(given, str):
        return [_token_id(word, "custom_token_bans") for word in given.replace(",", " ").split()]
    return given


def _token_id(given: Any, name: str) -> int:
    if not (is_whole(given) or (isinstance(given, str) and re.fullmatch(r"-?[0-9]{1,18}", given))):
        raise RequestError(f'{name} holds {given!r:.40} where a token id belongs, like "42".', name)
    return int(given)


def _breakers(given: Any) -> Any:
    """Front ends also send the list as a JSON text, and a line break as a backslash and an n."""
    if isinstance(given, str) and len(given) <= MAX_STRING_CHARS:
        try:
            given = json.loads(given or "[]")
        except (ValueError, RecursionError):
            return given
    if isinstance(given, list):
        return [each.replace("\\n", "\n") if isinstance(each, str) else each for each in given]
    return given
