"""Makes the engine's prompts, with the two edits that protocols ask for: special tokens, and truncation."""

from collections.abc import Sequence
from typing import Any

from loadstone.engine.engine import Engine
from loadstone.engine.requests import Prompt
from loadstone.text import encode_chat


def plain_prompt(engine: Engine, given: str | list[int], *, add_special_tokens: bool, keep_last: int | None) -> Prompt:
    if not isinstance(given, str):
        return _truncated(engine, None, given, keep_last)
    if keep_last is None:
        return engine.requests.text_prompt(given, add_special_tokens)
    return _truncated(engine, given, engine.tokenizer.encode(given, add_special_tokens), keep_last)


def chat_prompt(
    engine: Engine, messages: Sequence[Any], *, add_special_tokens: bool, keep_last: int | None, **options: Any
) -> Prompt:
    """`options` are those of `text.encode_chat`."""
    trusted, vocabulary = engine.requests._settings.trust_control_tokens, engine.tokenizer._vocabulary
    text, token_ids = encode_chat(engine.tokenizer, messages, trust_control_tokens=trusted, **options)
    if add_special_tokens:
        token_ids = [*vocabulary.leading_ids, *token_ids, *vocabulary.trailing_ids]
    return _truncated(engine, text, token_ids, keep_last)


def _truncated(engine: Engine, text: str | None, token_ids: list[int], keep_last: int | None) -> Prompt:
    if keep_last is not None and len(token_ids) > keep_last:
        return engine.requests.token_prompt(token_ids[-keep_last:])
    return engine.requests.token_prompt(token_ids, text)
