"""Refuses a request whose answer would not fit the context, or whose reply would be huge."""

from collections.abc import Sequence

from loadstone.engine.engine import Engine
from loadstone.engine.requests import ContextOverflowError, Prompt
from loadstone.errors import RequestError
from loadstone.sampling.params import SamplingParams
from loadstone.server.limits import MAX_LISTED_CHARS, MAX_PROMPT_SCORES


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


def require_few_scores(engine: Engine, prompts: Sequence[Prompt], params: SamplingParams) -> None:
    """Every choice repeats its prompt's scores, so a small request could ask for a reply of many gigabytes."""
    if params.prompt_logprobs is None:
        return
    per_token = len(engine.tokenizer) if params.prompt_logprobs == -1 else params.prompt_logprobs + 1
    scores = sum(len(prompt.token_ids) for prompt in prompts) * params.n * per_token
    if scores > MAX_PROMPT_SCORES:
        raise RequestError(
            f"The reply would hold {scores:,} log-probabilities of prompt tokens, but the limit is "
            f"{MAX_PROMPT_SCORES:,}. Send fewer prompts at once, or lower n or the number of alternatives.",
            "prompt",
        )


def require_listable(chars: int) -> None:
    """A reply that lists every token takes hundreds of times the text's size in memory."""
    if chars > MAX_LISTED_CHARS:
        raise RequestError(
            f"The text to tokenise has {chars:,} characters, but the limit is {MAX_LISTED_CHARS:,}. Send it in parts."
        )
