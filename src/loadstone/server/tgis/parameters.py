"""Checks a generation call by TGIS's rules, and turns it into the engine's requests."""

from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from loadstone.checks import number
from loadstone.engine.requests import Request
from loadstone.errors import RequestError
from loadstone.sampling.params import SamplingParams
from loadstone.server.failures import Failure
from loadstone.server.plain_text import adapter_named, cut_prompt
from loadstone.server.renaming import renaming
from loadstone.server.room import require_few_scores, require_room
from loadstone.server.service import Service
from loadstone.server.tgis.messages import ENUMS, Message

_DEFAULT_NEW_TOKENS = 20
_MAX_STOPS, _MAX_STOP_BYTES = 6, 240
_OWN_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "logprobs": "top_n_tokens",
    "prompt_logprobs": "top_n_tokens",
    "exponential_decay_length_penalty": "length_penalty",
}


def requests_for(service: Service, call: Message, texts: Sequence[str]) -> list[Request]:
    engine, given, most = service.engine, call.params, service.settings.max_concurrent_requests
    if len(texts) > most:
        message = f"The batch has {len(texts)} requests, but the server takes at most {most} at once. Split it."
        raise Failure(HTTPStatus.TOO_MANY_REQUESTS, message)
    adapter = adapter_named(service, call.prefix_id, "prefix_id")
    with renaming(_OWN_NAMES):
        params = SamplingParams(
            **_sampling(given),
            **_decoding(given.decoding),
            **_stopping(service, given.stopping),
            **_details(given.response, engine.requests.encoder_decoder),
            skip_special_tokens=not service.settings.output_special_tokens,
        )
        prompts = [cut_prompt(engine, text, given.truncate_input_tokens or None) for text in texts]
        for prompt in prompts:
            require_room(engine, prompt, params.min_tokens, "min_new_tokens")
        require_few_scores(engine, prompts, params)
        return [_with_short_seed(engine.requests.request(prompt, params, adapter)) for prompt in prompts]


def _sampling(given: Message) -> dict[str, Any]:
    methods, sampling = dict(enumerate(ENUMS["DecodingMethod"].split())), given.sampling
    if given.method not in methods:
        raise RequestError(f"method must be GREEDY or SAMPLE, but is {given.method}.")
    if methods[given.method] == "GREEDY":
        return {"temperature": 0.0}
    if fault := number(0.05).fault("temperature", sampling.temperature or 1.0):
        raise RequestError(f"{fault} For less randomness, use the method GREEDY.")
    return {
        "temperature": sampling.temperature or 1.0,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p or 1.0,
        "typical_p": sampling.typical_p or 1.0,
        "seed": sampling.seed if sampling.HasField("seed") else None,
    }


def _decoding(decoding: Message) -> dict[str, Any]:
    chosen, penalty = {"repetition_penalty": decoding.repetition_penalty or 1.0}, decoding.length_penalty
    if not decoding.HasField("length_penalty"):
        return chosen
    if fault := number(1, 10).fault("length_penalty.decay_factor", penalty.decay_factor):
        raise RequestError(fault)
    return chosen | {"exponential_decay_length_penalty": (penalty.start_index, penalty.decay_factor)}


def _stopping(service: Service, stopping: Message) -> dict[str, Any]:
    cap, stops = service.settings.max_new_tokens, stopping.stop_sequences
    if cap and stopping.max_new_tokens > cap:
        raise RequestError(
            f"max_new_tokens must be <= {cap}, but is {stopping.max_new_tokens}. Lower it, or raise --max-new-tokens."
        )
    if len(stops) > _MAX_STOPS or not all(0 < len(stop.encode()) <= _MAX_STOP_BYTES for stop in stops):
        raise RequestError(f"stop_sequences must be at most {_MAX_STOPS} strings of 1 to {_MAX_STOP_BYTES} bytes.")
    says_whether = stopping.HasField("include_stop_sequence")
    includes = stopping.include_stop_sequence if says_whether else service.settings.default_include_stop_seqs
    return {
        "max_tokens": stopping.max_new_tokens or min(_DEFAULT_NEW_TOKENS, cap or _DEFAULT_NEW_TOKENS),
        "min_tokens": stopping.min_new_tokens,
        "stop": list(stops),
        "include_stop_str_in_output": includes,
    }


def _details(response: Message, encoder_decoder: bool) -> dict[str, Any]:
    if not (response.token_logprobs or response.token_ranks or response.top_n_tokens):
        return {}
    if not (response.generated_tokens or response.input_tokens):
        raise RequestError(
            "token_logprobs, token_ranks and top_n_tokens describe listed tokens. "
            "Also set generated_tokens or input_tokens."
        )
    return {
        "logprobs": response.top_n_tokens if response.generated_tokens else None,
        "prompt_logprobs": response.top_n_tokens if response.input_tokens and not encoder_decoder else None,
    }


def _with_short_seed(request: Request) -> Request:
    """The seeds that TGIS picks have 32 bits, and clients may keep them in no more."""
    if request.params.seed is not None:
        return request
    return replace(request, sampler=replace(request.sampler, seed=request.sampler.seed % 2**32))
