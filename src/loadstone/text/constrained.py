"""What a grammar must know of a tokenizer."""

from collections.abc import Sequence

from loadstone.text.tokenizer import Tokenizer


def control_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """The tokens that an answer's text leaves out, and how each is written."""
    return {token_id: token.content for token_id, token in tokenizer._vocabulary.added.items() if token.special}


def starts_with_spare_space(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> bool:
    """Whether what follows these ids is a new text, of a tokenizer that puts a space before each."""
    vocabulary = tokenizer._vocabulary
    return vocabulary.strips_first_space and not any(vocabulary.bytes_of(each, True) for each in prompt_ids)


def control_tokens_in(tokenizer: Tokenizer, markers: str) -> dict[str, int]:
    """Those that are part of this fixed text, with their ids."""
    control = control_tokens(tokenizer).items() if markers else ()
    return {text: token_id for token_id, text in control if text.strip() and text in markers}
