"""Completions of plain prompts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastapi import Request, Response

from loadstone.engine.engine import Engine
from loadstone.engine.outputs import CompletionOutput, Logprobs, RequestOutput
from loadstone.engine.requests import Prompt
from loadstone.errors import RequestError
from loadstone.sampling.params import SamplingParams
from loadstone.server.exchange import Exchange, respond
from loadstone.server.failures import Failure
from loadstone.server.fields import checked
from loadstone.server.limits import MAX_SEQUENCES_PER_REQUEST
from loadstone.server.openai.envelope import Envelope
from loadstone.server.openai.errors import error_body
from loadstone.server.openai.fields import GenerationFields
from loadstone.server.openai.logprobs import completion_logprobs, prompt_logprobs
from loadstone.server.openai.unsupported import without_unsupported
from loadstone.server.renaming import renaming
from loadstone.server.room import require_few_scores
from loadstone.server.routing import Routes
from loadstone.server.service import Service
from loadstone.server.wire import Json

_DEFAULT_MAX_TOKENS = 16
_MOST_LISTED = 4_000_000

router = Routes("OpenAI", error_body)


class CompletionFields(GenerationFields):
    prompt: Any
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    can_keep_first_tokens = True

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.token_limit == 0


@router.takes("/v1/completions", CompletionFields)
async def completions(http: Request) -> Response:
    """Continues one prompt or several, or scores them."""
    return await respond(http, CompletionExchange)


class CompletionExchange(Exchange):
    def __init__(self, service: Service, body: Json) -> None:
        engine, fields = service.engine, checked(CompletionFields, without_unsupported(body))
        adapter = service.require_model(fields.model)
        with renaming(fields.own_names()):
            params = _params(service, fields)
            kept = fields.prompt_tokens_kept(engine, default_room=params.max_tokens or 1)
            prompts = [_prompt(engine, fields, given, kept) for given in _prompts(fields, params)]
            self.requests = [fields.request(engine, prompt, params, adapter) for prompt in prompts]
        self.stream = fields.stream
        require_few_scores(engine, prompts, params)
        self._envelope = Envelope("cmpl", "text_completion", adapter or service.model_name, fields)
        self._fields, self._tokenizer, self._as_ids = fields, engine.tokenizer, fields.tokens_as_ids(service)
        self._first_index = {request.id: number * params.n for number, request in enumerate(self.requests)}
        self._offsets: dict[int, int] = {}
        """For each choice that has begun, the length of the tokens in its log-probabilities so far."""

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        return self._envelope.whole([choice for output in outputs for choice in self._choices(output)])

    def opening(self) -> str:
        return ""

    def news(self, output: RequestOutput) -> str:
        return "".join(map(self._envelope.chunk, self._choices(output)))

    def closing(self, failure: Failure | None) -> str:
        return self._envelope.closing(failure)

    def _choices(self, output: RequestOutput) -> list[Json]:
        if self._fields.only_echoes:
            nothing = [CompletionOutput(index=answer.index, finish_reason="length") for answer in output.outputs]
            output = replace(output, outputs=nothing)
        self._envelope.count(output)
        return [self._choice(output, answer) for answer in output.outputs]

    def _choice(self, output: RequestOutput, answer: CompletionOutput) -> Json:
        fields, index = self._fields, self._first_index[output.request_id] + answer.index
        begins, offset = index not in self._offsets, self._offsets.setdefault(index, 0)
        text, token_ids = answer.text, answer.token_ids
        positions: Sequence[Logprobs | None] = answer.logprobs or ()
        if begins and fields.echo:
            text = (self._tokenizer.decode(output.prompt_token_ids) if output.prompt is None else output.prompt) + text
            token_ids, positions = output.prompt_token_ids + token_ids, [*(output.prompt_logprobs or ()), *positions]
        choice: Json = {
            "index": index,
            "text": text,
            "logprobs": None,
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
        }
        if fields.logprobs is not None:
            choice["logprobs"] = completion_logprobs(
                self._tokenizer, token_ids, positions, fields.logprobs, offset, self._as_ids
            )
            self._offsets[index] += sum(map(len, choice["logprobs"]["tokens"]))
        if (top := fields.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = prompt_logprobs(output.prompt_token_ids, output.prompt_logprobs or (), top)
        if fields.return_token_ids:
            choice |= {"token_ids": answer.token_ids, "prompt_token_ids": output.prompt_token_ids if begins else None}
        return choice


def _params(service: Service, fields: CompletionFields) -> SamplingParams:
    default = service.settings.request_defaults.get("max_tokens", None if fields.is_unlimited else _DEFAULT_MAX_TOKENS)
    max_tokens = default if fields.token_limit is None else fields.token_limit
    if fields.only_echoes:
        max_tokens = 1  # The engine always makes a token. It is dropped from the reply.
    params = fields.sampling_params(service, logprobs=fields.logprobs, max_tokens=max_tokens)
    if fields.echo and fields.logprobs is not None:
        counts = (fields.logprobs, fields.prompt_logprobs or 0)
        params.prompt_logprobs = -1 if -1 in counts else max(counts)
    return params


def _prompt(engine: Engine, fields: CompletionFields, given: Any, kept: int | None) -> Prompt:
    if kept is not None and fields.truncation_side == "right":
        token_ids = engine.tokenizer.encode(given, fields.add_special_tokens) if isinstance(given, str) else given
        if len(token_ids) > kept:
            return engine.requests.token_prompt(token_ids[:kept])
    if isinstance(given, str):
        return engine.requests.text_prompt(given, fields.add_special_tokens, keep_last=kept)
    return engine.requests.token_prompt(given, keep_last=kept)


def _listed(params: SamplingParams) -> int:
    """How many token ids and characters must be worked through for each prompt."""
    tokens = (params.allowed_token_ids, params.custom_token_bans, params.logit_bias, params.dry_sequence_breaker_ids)
    texts = (*(params.bad_words or ()), *(params.dry_sequence_breakers or ()))
    return sum(len(each) for each in (*tokens, *texts) if each)


def _prompts(fields: CompletionFields, params: SamplingParams) -> list[Any]:
    given = fields.prompt
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts: list[Any] = given if several else [given]
    if len(prompts) * params.n > MAX_SEQUENCES_PER_REQUEST:
        raise RequestError(
            f"{len(prompts)} prompts with n={params.n} ask for {len(prompts) * params.n} answers, but one request "
            f"may ask for at most {MAX_SEQUENCES_PER_REQUEST}. Split it into several.",
            "prompt",
        )
    if (listed := len(prompts) * _listed(params)) > _MOST_LISTED:
        raise RequestError(
            f"Every prompt gets its own copy of the lists of tokens and words, which makes {listed:,} entries, but "
            f"the limit is {_MOST_LISTED:,}. Send fewer prompts at once, or shorten the lists.",
            "prompt",
        )
    for prompt in prompts:
        if not isinstance(prompt, str | list):
            raise RequestError(
                f"prompt must be a string, a list of token ids, or a list of either, but holds {prompt!r:.80}.",
                "prompt",
            )
    return prompts
