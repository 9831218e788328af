"""How a tokenizer cuts text into its tokens, in GGUF's three ways: byte-level BPE, SentencePiece and Unigram."""

import base64
import json
import re
from pathlib import Path
from typing import Any

from tokenizers import models

from loadstone.checkpoint import Checkpoint
from loadstone.convert.errors import Unconvertible, unconvertible
from loadstone.convert.probes import mixed_texts
from loadstone.text.piece_file import Kind, parsed
from loadstone.text.spelling import SPACE_MARK, byte_level_bytes
from loadstone.text.vocabulary import Vocabulary
from loadstone.text.word_splits import WORD_SPLITS

Json = dict[str, Any]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_PIECE_FILES = ("tokenizer.model", "spiece.model")


def splitting_keys(
    vocabulary: Vocabulary, source: Checkpoint, architecture: str, tokens: list[str], kinds: list[Kind]
) -> Json:
    """The keys, without "tokenizer.ggml.". `tokens` and `kinds` are corrected in place."""
    if not (source.path / "tokenizer.json").exists() and isinstance(vocabulary.encoder.model, models.WordLevel):
        return _from_piece_file(vocabulary, source.path, tokens, kinds)
    model = json.loads(vocabulary.encoder.model.__getstate__())
    if model["type"] == "Unigram":
        keys = _unigram(vocabulary, [score for _, score in model["vocab"]], len(kinds))
        return keys | _marked_spaces(vocabulary, model["unk_id"], kinds)
    if model["type"] != "BPE":
        raise no_form(f"it is of the kind {model['type']}")
    if vocabulary.spelling is byte_level_bytes:
        return _byte_level(vocabulary, model, architecture)
    keys = _sentencepiece(vocabulary, model, tokens, kinds)
    # This kind goes by the merges themselves, and never adds a space.
    is_gemma4s = architecture == "gemma4" and not keys["add_space_prefix"]
    return keys | ({"model": "gemma4", "merges": _merges(model)} if is_gemma4s else {})


def no_form(why: str) -> Unconvertible:
    return unconvertible(
        f"GGUF cannot describe this tokenizer: {why}.",
        "Convert the model to safetensors instead, or give its original tokenizer with --tokenizer.",
    )


def _merges(model: Json) -> list[str]:
    return [" ".join(pair) for pair in model["merges"]]


def _byte_level(vocabulary: Vocabulary, model: Json, architecture: str) -> Json:
    texts, encoder = mixed_texts(), vocabulary.encoder
    words = [_words(encoder.pre_tokenizer, text) for text in texts] if encoder.pre_tokenizer else []

    def splits_alike(name: str) -> bool:
        splitter = WORD_SPLITS[name].pre_tokenizer()
        return bool(words) and all(_words(splitter, text) == own for text, own in zip(texts, words, strict=True))

    names = sorted(
        WORD_SPLITS, key=lambda it: (WORD_SPLITS[it].ignore_merges != model["ignore_merges"], it != architecture)
    )
    if (name := next(filter(splits_alike, names), None)) is None:
        raise no_form("it splits text into words in a way for which llama.cpp has no name (tokenizer.ggml.pre)")
    keys: Json = {"model": "gpt2", "pre": name, "merges": _merges(model)}
    composes = encoder.normalizer is not None and encoder.normalizer.normalize_str("e\u0301") == "\u00e9"
    return keys | ({"normalizer.nfc": composes} if composes or WORD_SPLITS[name].composes else {})


def _words(splitter: Any, text: str) -> list[str]:
    return [word for word, _ in splitter.pre_tokenize_str(text)]


def _sentencepiece(vocabulary: Vocabulary, model: Json, tokens: list[str], kinds: list[Kind]) -> Json:
    """llama.cpp joins the neighbours that make the best-scored piece, so the order of the merges becomes scores."""
    made = dict.fromkeys("".join(pair) for pair in model["merges"])
    ranks = {piece: rank for rank, piece in enumerate(made)}
    for token_id, token in enumerate(tokens):
        if model["byte_fallback"] and _BYTE_TOKEN.fullmatch(token):
            kinds[token_id] = Kind.BYTE
        elif kinds[token_id] == Kind.USER_DEFINED and SPACE_MARK in token:
            # Added tokens are matched before spaces become marks.
            if token in ranks:
                kinds[token_id] = Kind.NORMAL
            elif vocabulary.added[token_id].normalized:
                tokens[token_id] = token.replace(SPACE_MARK, " ")
    scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
    unknown = model["vocab"].get(model["unk_token"], vocabulary.named_id("unk_token"))
    return {"model": "llama", "scores": scores} | _marked_spaces(vocabulary, unknown, kinds)


def _unigram(vocabulary: Vocabulary, scores: list[float], count: int) -> Json:
    encoder = vocabulary.encoder
    spaced, plain = (encoder.encode(text, add_special_tokens=False).ids for text in ("a   a", "a a"))
    keys = {"model": "t5", "scores": _fitted(scores, count), "remove_extra_whitespaces": spaced == plain}
    normalizer = json.loads(encoder.normalizer.__getstate__()) if encoder.normalizer else {}
    for step in normalizer.get("normalizers", [normalizer]):
        if table := step.get("precompiled_charsmap"):
            keys["precompiled_charsmap"] = list(base64.b64decode(table))
    return keys


def _from_piece_file(vocabulary: Vocabulary, folder: Path, tokens: list[str], kinds: list[Kind]) -> Json:
    file = parsed(next(path for name in _PIECE_FILES if (path := folder / name).exists()).read_bytes())
    for token_id, kind in file.unusual_kinds.items():
        if token_id < len(kinds) and kinds[token_id] == Kind.NORMAL and kind in (Kind.BYTE, Kind.UNUSED):
            kinds[token_id] = kind
        elif token_id < len(kinds) and kind == Kind.USER_DEFINED and SPACE_MARK in tokens[token_id]:
            kinds[token_id] = Kind.NORMAL
    if file.rules.unigram:
        keys = _unigram(vocabulary, file.scores, len(kinds))
    else:  # Pieces are numbered in the order in which they join, and transformers goes by that alone.
        keys = {"model": "llama", "scores": [-float(token_id) for token_id in range(len(kinds))]}
    return keys | _marked_spaces(vocabulary, file.role_ids.get("unk_token"), kinds)


def _fitted(scores: list[float], count: int) -> list[float]:
    return [*map(float, scores[:count]), *[0.0] * (count - len(scores))]


def _marked_spaces(vocabulary: Vocabulary, unknown: int | None, kinds: list[Kind]) -> Json:
    keys = {"pre": "default", "add_space_prefix": bool(vocabulary.strips_first_space)}
    if unknown is None or unknown >= len(kinds):
        return keys
    kinds[unknown] = Kind.UNKNOWN
    return keys | {"unknown_token_id": unknown}
