"""A request's fields, checked by TGI's rules, and the engine's requests that they stand for."""

from typing import Any, Literal

from loadstone.checks import Rule, list_of, whole
from loadstone.engine.requests import ContextOverflowError, Prompt, Request
from loadstone.errors import RequestError
from loadstone.sampling.params import MAX_CHOICES, MAX_STRINGS, SamplingParams
from loadstone.sampling.structured import StructuredOutputsParams
from loadstone.server.fields import Fields
from loadstone.server.plain_text import adapter_named, cut_prompt
from loadstone.server.renaming import renaming
from loadstone.server.room import require_few_scores
from loadstone.server.service import Service

_AS_THEY_ARE = {"temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty", "seed", "stop"}
_OWN_NAMES = {"max_tokens": "max_new_tokens", "logprobs": "top_n_tokens", "structured_outputs": "grammar"}
_FRACTION = Rule("above 0 and below 1", lambda value: 0 < value < 1)


class Grammar(Fields):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: Any

    def constraint(self) -> StructuredOutputsParams:
        if self.type == "regex":
            return StructuredOutputsParams(regex=self.value)
        if self.type != "json_schema":
            return StructuredOutputsParams(json=self.value)
        if not isinstance(self.value, dict) or self.value.get("schema") is None:
            raise RequestError('A json_schema grammar has no schema. Give its value as {"schema": {...}}.', "grammar")
        return StructuredOutputsParams(json=self.value["schema"])


class Parameters(Fields):
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    best_of: int = 1
    max_new_tokens: int | None = None
    stop: list[str] | None = None
    truncate: int | None = None
    grammar: Grammar | None = None
    adapter_id: str | None = None
    watermark: bool = False
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0

    @property
    def samples(self) -> bool:
        """As in TGI, a temperature of 1 does not switch sampling on."""
        return self.do_sample or self.temperature not in (None, 1) or any((self.top_k, self.top_p, self.typical_p))


class GenerateFields(Fields):
    inputs: str
    parameters: Parameters = Parameters(do_sample=True)
    stream: bool = False
    """Only POST / heeds it."""


def stated_limits(service: Service) -> dict[str, int]:
    """Under the names that /info has for them."""
    settings, context = service.settings, service.engine.max_model_len
    most_stops = MAX_STRINGS if settings.max_stop_sequences is None else settings.max_stop_sequences
    return {
        "max_best_of": min(settings.max_best_of or MAX_CHOICES, MAX_CHOICES),
        "max_stop_sequences": min(most_stops, MAX_STRINGS),
        "max_input_tokens": min(settings.max_input_tokens or context, context - 1),
        "max_total_tokens": context,
    }


def requests_for(service: Service, fields: GenerateFields, stream: bool) -> list[Request]:
    """One for each of `best_of`, so that each has a seed that gives its answer again."""
    engine, given = service.engine, fields.parameters
    _require_in_range(service, given)
    _require_compatible(given, stream)
    adapter, prompt = adapter_named(service, given.adapter_id, "adapter_id"), _prompt(service, fields)
    with renaming(_OWN_NAMES):
        params = _sampling_params(service, given, stream)
        require_few_scores(engine, [prompt] * given.best_of, params)
        return [engine.requests.request(prompt, params, adapter) for _ in range(given.best_of)]


def _require_in_range(service: Service, given: Parameters) -> None:
    settings, limits = service.settings, stated_limits(service)
    rules = {
        "temperature": Rule("strictly positive (leave it out for greedy decoding)", lambda value: value > 0),
        "top_k": whole(1),
        "top_p": _FRACTION,
        "typical_p": _FRACTION,
        "seed": whole(0, 2**64 - 1),
        "best_of": whole(1, limits["max_best_of"]),
        "max_new_tokens": whole(1, settings.max_new_tokens) if settings.max_new_tokens else whole(1),
        "stop": list_of("stop sequences", lambda _: True, limits["max_stop_sequences"]),
        "truncate": whole(1, limits["max_input_tokens"]),
        "top_n_tokens": whole(0) if settings.max_top_n_tokens is None else whole(0, settings.max_top_n_tokens),
    }
    for name, rule in rules.items():
        if fault := rule.or_none().fault(f"`{name}`", getattr(given, name)):
            raise RequestError(fault, name)


def _require_compatible(given: Parameters, stream: bool) -> None:
    if given.watermark:
        raise RequestError("`watermark` is not supported. Leave it out.", "watermark")
    if stream and (given.best_of > 1 or given.decoder_input_details):
        name = "best_of" if given.best_of > 1 else "decoder_input_details"
        raise RequestError(f"`{name}` cannot be streamed. Leave it out, or use /generate.", name)
    if given.best_of > 1 and not (given.samples or given.temperature):
        raise RequestError("`best_of` needs sampling. Set `do_sample` to true.", "best_of")
    if given.best_of > 1 and given.seed is not None:
        raise RequestError("With a `seed`, all of `best_of` would be the same. Leave one of them out.", "seed")


def _prompt(service: Service, fields: GenerateFields) -> Prompt:
    if not fields.inputs:
        raise RequestError("`inputs` cannot be empty. Give the text to continue.", "inputs")
    try:
        prompt = cut_prompt(service.engine, fields.inputs, fields.parameters.truncate)
    except ContextOverflowError as error:
        _require_fit(service, error.prompt_tokens, 0)
        raise
    _require_fit(service, len(prompt.token_ids), fields.parameters.max_new_tokens or 0)
    return prompt


def _require_fit(service: Service, length: int, wanted: int) -> None:
    """Clients recognise an overflow by how these messages begin."""
    limits = stated_limits(service)
    if wanted and length + wanted > limits["max_total_tokens"]:
        raise RequestError(
            f"`inputs` tokens + `max_new_tokens` must be <= {limits['max_total_tokens']}. Given: {length} `inputs` "
            f"tokens and {wanted} `max_new_tokens`. Lower `max_new_tokens`, or set `truncate`.",
            "max_new_tokens",
        )
    if length > limits["max_input_tokens"]:
        raise RequestError(
            f"`inputs` must have less than {limits['max_input_tokens'] + 1} tokens. Given: {length}. "
            "Shorten it, or set `truncate`.",
            "inputs",
        )


def _sampling_params(service: Service, given: Parameters, stream: bool) -> SamplingParams:
    chosen = {**service.sampling_defaults, **given.model_dump(include=_AS_THEY_ARE, exclude_none=True)}
    defaults = filter(None, (chosen.get("max_tokens"), service.settings.max_new_tokens))
    rates_tokens = stream or given.details or given.decoder_input_details or given.best_of > 1
    rates_prompt = given.decoder_input_details and not service.engine.requests.encoder_decoder
    chosen |= {
        "temperature": (chosen.get("temperature") or 1.0) if given.samples else 0.0,
        "max_tokens": given.max_new_tokens or min(defaults, default=None),
        "logprobs": given.top_n_tokens if rates_tokens else None,
        "prompt_logprobs": 0 if rates_prompt else None,
        "structured_outputs": given.grammar and given.grammar.constraint(),
        "include_stop_str_in_output": True,
        "skip_special_tokens": not service.settings.output_special_tokens,
    }
    if given.best_of > 1:  # With the server's default seed, all would be the same.
        chosen["seed"] = None
    return SamplingParams(**chosen)
