"""A tokenizer as GGUF's metadata."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from loadstone.checkpoint.messages import listing, printable
from loadstone.convert.gguf_splitting import Json, no_form, splitting_keys
from loadstone.convert.original import Original
from loadstone.convert.probes import text_that_differs, warn_of_spaces
from loadstone.text.faults import reported_as
from loadstone.text.from_gguf import gguf_vocabulary
from loadstone.text.piece_file import Kind
from loadstone.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_PHI3 = re.compile("(phi)-?(3)", re.IGNORECASE)
_PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")


def tokenizer_metadata(original: Original, architecture: str, model_name: str) -> Json:
    """New keys are read back, and must tokenise as the original does."""
    vocabulary, rows, end_ids = original.vocabulary, original.spec.vocab_size, original.end_ids
    if original.text_source.layout == "gguf":
        metadata = _padded(original.text_source.settings, rows)
        _add_ends(metadata, end_ids - vocabulary.end_ids, rows)
        return metadata | _templates(original.templates)
    tokens, kinds = _tokens(vocabulary, rows)
    keys = splitting_keys(vocabulary, original.text_source, architecture, tokens, kinds)
    keys |= {"tokens": tokens, "token_type": list(map(int, kinds))}
    keys = _roles(vocabulary, rows, end_ids) | keys
    metadata = {"general.name": _name(vocabulary, model_name)}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}

    with reported_as(lambda error: no_form(printable(error).removesuffix("."))):
        written = gguf_vocabulary(metadata)
    _add_ends(metadata, end_ids - written.end_ids, rows)
    if text := text_that_differs(vocabulary, written):
        raise no_form(f'the text "{printable(text)}" would get other tokens')
    warn_of_spaces(vocabulary, written)
    return metadata | _templates(original.templates)


def _templates(templates: Mapping[str, str]) -> Json:
    named = {f"tokenizer.chat_template.{name}": text for name, text in templates.items() if name != "default"}
    listed = {"tokenizer.chat_templates": [name for name in templates if name != "default"]} if named else {}
    return ({"tokenizer.chat_template": templates["default"]} if "default" in templates else {}) | named | listed


def _padded(metadata: Mapping[str, Any], rows: int) -> Json:
    """A GGUF's own keys, with the one token for each row that llama.cpp needs."""
    kept = {key: value for key, value in metadata.items() if key.startswith("tokenizer.ggml.") or key == "general.name"}
    count = len(kept["tokenizer.ggml.tokens"])
    kept.setdefault("tokenizer.ggml.token_type", [Kind.NORMAL.value] * count)
    padding: Json = {"tokens": [f"[PAD{i}]" for i in range(count, rows)]}
    padding |= {"token_type": [Kind.UNUSED.value] * (rows - count), "scores": [0.0] * (rows - count)}
    for name, extra in padding.items():
        if isinstance(kept.get(key := f"tokenizer.ggml.{name}"), list):
            kept[key] = (kept[key] + extra)[:rows]
    return kept


def _tokens(vocabulary: Vocabulary, rows: int) -> tuple[list[str], list[Kind]]:
    """llama.cpp needs exactly one token for each row."""
    if beyond := [token for i in range(rows, vocabulary.size) if (token := vocabulary.token_of(i))]:
        logger.warning("The model has no embedding for these tokens, so they are left out: %s.", listing(beyond, 3))
    tokens, kinds = [], []
    for token_id in range(rows):
        token = vocabulary.token_of(token_id)
        tokens.append(token or f"[PAD{token_id}]")
        added = Kind.CONTROL if vocabulary.is_special(token_id) else Kind.USER_DEFINED
        kinds.append(Kind.UNUSED if not token else added if token_id in vocabulary.added else Kind.NORMAL)
    return tokens, kinds


def _roles(vocabulary: Vocabulary, rows: int, end_ids: Collection[int]) -> Json:
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    ids = {role: vocabulary.named_id(name) for role, name in names.items()}
    for role, automatic in (("bos", vocabulary.leading_ids), ("eos", vocabulary.trailing_ids)):
        if len(automatic) > 1 or (automatic and ids[role] not in (None, automatic[0])):
            raise no_form(f"it adds tokens other than its {role}_token to every text")
        ids[role] = automatic[0] if automatic else ids[role]
    if ids["eos"] is None:  # llama.cpp would otherwise end answers at an ordinary token.
        ids["eos"] = min(end_ids, default=None)
    keys: Json = {f"{role}_token_id": i for role, i in ids.items() if i is not None and 0 <= i < rows}
    return keys | {"add_bos_token": bool(vocabulary.leading_ids), "add_eos_token": bool(vocabulary.trailing_ids)}


def _add_ends(metadata: Json, unknown_ends: Collection[int], rows: int) -> None:
    """Those of generation_config.json that a reader would not know by their text."""
    ends = sorted(end for end in unknown_ends if 0 <= end < rows)
    free = [key for role in ("eot", "eom") if (key := f"tokenizer.ggml.{role}_token_id") not in metadata]
    metadata |= zip(free, ends, strict=False)
    if lost := ends[len(free) :]:
        logger.warning("GGUF has no room for the end tokens %s, so answers will not stop at them.", lost)


def _name(vocabulary: Vocabulary, model_name: str) -> str:
    """Readers let control tokens swallow the spaces after them if, and only if, the name says Phi-3."""
    swallows = any(token.rstrip for token in vocabulary.added.values())
    if swallows and all(vocabulary.encoder.token_to_id(token) is not None for token in _PHI3_TOKENS):
        return model_name if _PHI3.search(model_name) else f"{model_name} (Phi-3)"
    return _PHI3.sub(r"\1 \2", model_name)
