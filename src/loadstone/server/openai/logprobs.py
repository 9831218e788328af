"""Log-probabilities in the three shapes that replies have for them."""

import itertools
from collections.abc import Sequence

from loadstone.engine.outputs import CompletionOutput, Logprob, Logprobs
from loadstone.server.wire import Json
from loadstone.text import Tokenizer, token_bytes

# JSON has no minus infinity. This is what OpenAI sends in its place.
_LOWEST = -9999.0


def chat_logprobs(tokenizer: Tokenizer, answer: CompletionOutput, top: int, as_ids: bool = False) -> Json:
    def entry(token_id: int, rated: Logprob) -> Json:
        data = list(token_bytes(tokenizer, token_id))
        return {"token": _name(tokenizer, token_id, as_ids), "logprob": _finite(rated), "bytes": data}

    content = [
        {**entry(token_id, position[token_id]), "top_logprobs": [entry(*each) for each in likeliest(position, top)]}
        for token_id, position in zip(answer.token_ids, answer.logprobs or (), strict=True)
    ]
    return {"content": content}


def completion_logprobs(
    tokenizer: Tokenizer,
    token_ids: Sequence[int],
    positions: Sequence[Logprobs | None],
    top: int,
    offset: int,
    as_ids: bool = False,
) -> Json:
    """`offset` is the length of the tokens that earlier chunks have listed."""

    def text(token_id: int) -> str:
        return _name(tokenizer, token_id, as_ids)

    def alternatives(token_id: int, position: Logprobs) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for other, rated in likeliest(position, top, also=token_id):
            by_text.setdefault(text(other), _finite(rated))  # Parts of characters all read alike; the best one stays.
        return by_text

    tokens, pairs = list(map(text, token_ids)), list(zip(token_ids, positions, strict=True))
    return {
        "tokens": tokens,
        "token_logprobs": [_finite(position[token_id]) if position else None for token_id, position in pairs],
        "top_logprobs": [alternatives(token_id, position) if position else None for token_id, position in pairs],
        "text_offset": list(itertools.accumulate(map(len, tokens), initial=offset))[:-1],
    }


def prompt_logprobs(token_ids: Sequence[int], positions: Sequence[Logprobs | None], top: int) -> list[Json | None]:
    def entries(token_id: int, position: Logprobs) -> Json:
        # As in vLLM, the prompt's own token comes first.
        shown = {token_id: position[token_id], **dict(likeliest(position, top))}
        return {
            str(other): {"logprob": _finite(rated), "rank": rated.rank, "decoded_token": rated.decoded_token}
            for other, rated in shown.items()
        }

    pairs = zip(token_ids, positions, strict=True)
    return [entries(token_id, position) if position else None for token_id, position in pairs]


def _name(tokenizer: Tokenizer, token_id: int, as_id: bool) -> str:
    return f"token_id:{token_id}" if as_id else token_bytes(tokenizer, token_id).decode(errors="replace")


def likeliest(position: Logprobs, count: int, also: int | None = None) -> list[tuple[int, Logprob]]:
    """The likeliest first. A count of -1 means all."""
    ranked = sorted(position.items(), key=lambda item: item[1].rank)
    return [(token_id, rated) for token_id, rated in ranked if count == -1 or rated.rank <= count or token_id == also]


def _finite(rated: Logprob) -> float:
    return max(rated.logprob, _LOWEST)
