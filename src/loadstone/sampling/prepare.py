"""Works out, once for each request, whatever of its settings needs the model or its tokenizer."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from loadstone.checks import is_whole
from loadstone.errors import RequestError
from loadstone.sampling.chain import chain_for
from loadstone.sampling.draw import Sampler
from loadstone.sampling.params import SamplingParams
from loadstone.text import Tokenizer

_DRY_BREAKERS = ("\n", ":", '"', "*")


def sampler_for(
    params: SamplingParams, seed: int, end_ids: Collection[int], tokenizer: Tokenizer, vocab_size: int
) -> Sampler:
    params.stop_token_ids = known_tokens(params.stop_token_ids or (), vocab_size, "stop_token_ids")
    allowed, bias = params.allowed_token_ids, params.logit_bias or {}
    biased = np.array(known_tokens(bias, vocab_size, "logit_bias"), np.int64)
    banned = known_tokens(params.custom_token_bans or (), vocab_size, "custom_token_bans")
    return Sampler(
        params=params,
        seed=seed,
        stop_ids=np.array([*end_ids, *params.stop_token_ids], np.int64),
        allowed_ids=None if allowed is None else np.array(known_tokens(allowed, vocab_size, "allowed_token_ids")),
        bias=(biased, np.array(list(bias.values()), np.float32)) if bias else None,
        banned_sequences=_spellings(params.bad_words or (), tokenizer, vocab_size),
        banned_ids=np.array(banned, np.int64) if banned else None,
        end_ids=tuple(end_ids),
        dry_breakers=_breakers(params, tokenizer, vocab_size) if params.dry_multiplier else frozenset(),
        chain=chain_for(params),
    )


def known_tokens(token_ids: Collection[Any], vocab_size: int, name: str) -> list[int]:
    for token in token_ids:
        if not ((type(token) is int or is_whole(token)) and 0 <= token < vocab_size):
            raise RequestError(
                f"{name} holds the token id {token!r:.40}, which is out of range: this model's ids are whole "
                f"numbers from 0 to {vocab_size - 1}. Use the tokenizer that belongs to the model.",
                name,
            )
    return list(map(int, token_ids))


def _breakers(params: SamplingParams, tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    texts, token_ids = params.dry_sequence_breakers, params.dry_sequence_breaker_ids
    if texts is None and token_ids is None:
        texts = _DRY_BREAKERS
    # After a letter, a text is spelt as it would be in the middle of an answer.
    encoded = (_encoded(f"a{text}", tokenizer, "dry_sequence_breakers") for text in texts or ())
    lasts = [ids[-1] for ids in encoded if ids]
    return frozenset(lasts + known_tokens(token_ids or (), vocab_size, "dry_sequence_breaker_ids"))


def _spellings(words: Sequence[str], tokenizer: Tokenizer, vocab_size: int) -> tuple[tuple[bytes, int], ...]:
    """Each word's tokens at the start of a text, and after a space."""
    texts = (lead + (word.lstrip() or word) for word in words for lead in ("", " "))
    encoded = (_encoded(text, tokenizer, "bad_words") for text in texts)
    known = (known_tokens(token_ids, vocab_size, "bad_words") for token_ids in encoded if token_ids)
    return tuple({(np.array(lead, np.int64).tobytes(), last) for *lead, last in known})


def _encoded(text: str, tokenizer: Tokenizer, name: str) -> list[int]:
    try:
        return tokenizer.encode(text, add_special_tokens=False)
    except RequestError as error:
        raise RequestError(f"{name}: {error}", name) from None
