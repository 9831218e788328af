"""A request's fields, and the engine's request that they stand for."""

from collections.abc import Callable, Sequence
from typing import Any

from loadstone.checks import whole
from loadstone.engine.requests import Request
from loadstone.errors import RequestError
from loadstone.sampling.params import SamplingParams
from loadstone.sampling.structured import StructuredOutputsParams
from loadstone.server.fields import Fields
from loadstone.server.plain_text import cut_prompt
from loadstone.server.renaming import renaming
from loadstone.server.room import require_room
from loadstone.server.service import Service
from loadstone.text import Tokenizer, end_token_ids
from loadstone.text.spans import token_spelling

_OWN_NAMES = {
    "max_tokens": "max_length",
    "repetition_penalty": "rep_pen",
    "repetition_penalty_range": "rep_pen_range",
    "typical_p": "typical",
    "epsilon_cutoff": "eps_cutoff",
    "mirostat_mode": "mirostat",
    "seed": "sampler_seed",
    "stop": "stop_sequence",
    "structured_outputs": "grammar",
}
_ENGINE_NAMES = {own: name for name, own in _OWN_NAMES.items()}
_OFF_AT_ZERO = ("rep_pen", "top_p", "typical", "tfs", "smoothing_curve")


class SamplingFields(Fields):
    """Those that go to SamplingParams with at most a change of name."""

    max_length: int
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    top_a: float | None = None
    min_p: float | None = None
    tfs: float | None = None
    typical: float | None = None
    eps_cutoff: float | None = None
    eta_cutoff: float | None = None
    nsigma: float | None = None
    rep_pen: float | None = None
    rep_pen_range: int | None = None
    presence_penalty: float | None = None
    dynatemp_exponent: float | None = None
    smoothing_factor: float | None = None
    smoothing_curve: float | None = None
    xtc_threshold: float | None = None
    xtc_probability: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_sequence_breakers: list[str] | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    sampler_seed: int | None = None
    stop_sequence: list[str] | None = None
    include_stop_str_in_output: bool = False


class KoboldFields(SamplingFields):
    prompt: str
    max_context_length: int
    memory: str = ""
    genkey: str = ""
    dynatemp_range: float = 0.0
    sampler_order: list[int] | None = None
    grammar: str = ""
    use_default_badwordsids: bool = False
    quiet: bool = False
    """The log holds no prompts anyway."""


def request_for(service: Service, fields: KoboldFields, default_bans: Callable[[], Sequence[int]]) -> Request:
    engine = service.engine
    if fault := whole(1, fields.max_context_length).fault("max_length", fields.max_length):
        raise RequestError(f"{fault} max_context_length counts both the prompt and the answer.", "max_length")
    kept = max(1, min(fields.max_context_length, engine.max_model_len) - fields.max_length)
    prompt = cut_prompt(engine, fields.prompt, kept, lasting=fields.memory)
    require_room(engine, prompt, fields.max_length, "max_length")
    chosen = _sampling(service, fields)
    if fields.use_default_badwordsids:
        # A tokenizer may have tokens that the model lacks.
        bans = [each for each in default_bans() if each < engine.requests.vocab_size]
        chosen |= {"custom_token_bans": bans, "ignore_eos": True}
    with renaming(_OWN_NAMES):
        if fields.grammar:
            chosen["structured_outputs"] = StructuredOutputsParams(grammar=fields.grammar)
        return engine.requests.request(prompt, SamplingParams(**chosen))


def default_bad_tokens(tokenizer: Tokenizer) -> list[int]:
    """The end tokens, and those with square brackets, in which stories keep their author's notes."""
    ordinary = (each for each in range(len(tokenizer)) if each != tokenizer.pad_token_id)
    bracketed = (each for each in ordinary if not {"[", "]"}.isdisjoint(token_spelling(tokenizer, each)))
    return [*end_token_ids(tokenizer), *bracketed]


def _sampling(service: Service, fields: KoboldFields) -> dict[str, Any]:
    given = fields.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
    given |= {name: 1.0 for name in _OFF_AT_ZERO if given.get(name) == 0}
    chosen = service.sampling_defaults | {_ENGINE_NAMES.get(name, name): value for name, value in given.items()}
    if fields.dynatemp_range > 0:
        middle, reach = chosen.get("temperature", 1.0), fields.dynatemp_range
        chosen |= {"dynatemp_min": max(0.0, middle - reach), "dynatemp_max": middle + reach}
    if fields.sampler_order:
        chosen["sampler_priority"] = _priority(fields.sampler_order)
    return chosen


def _priority(order: list[int]) -> list[int]:
    """Aphrodite's ids from 0 to 6 are KoboldAI's, except that top-p runs with top-k, and min-p has its place."""
    if sorted(order) not in (list(range(6)), list(range(7))):
        raise RequestError(f"sampler_order must hold each of 0 to 6 once, but is {order!r:.80}.", "sampler_order")
    return [7, 8, *([] if 6 in order else [6]), *order, *range(9, 14)]
