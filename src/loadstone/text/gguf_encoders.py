"""For each kind of tokenizer in a GGUF, the steps from text to ids."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tokenizers
from tokenizers import models, normalizers

from loadstone.text.bpe import Merges, bpe_model
from loadstone.text.faults import TokenizerFault
from loadstone.text.gguf_keys import optional, required
from loadstone.text.piece_file import PieceRules
from loadstone.text.pieces import PieceSplitter
from loadstone.text.spelling import SPACE_MARK
from loadstone.text.word_splits import WORD_SPLITS, WordSplit

# These families have one split each, and many of their files are older than the key that names it.
_SPLIT_OF_FAMILY = {"gptneox": "olmo", "starcoder2": "starcoder"}
# Their publishers bring text to NFC first. Other vocabularies with the same split do not.
_COMPOSING = (("qwen35", "qwen35"), ("qwen35moe", "qwen35"), ("gptneox", "olmo"))


def word_split(settings: Mapping[str, Any]) -> WordSplit:
    family = str(settings.get("general.architecture"))
    name = (
        optional(settings, "pre", _SPLIT_OF_FAMILY[family])
        if family in _SPLIT_OF_FAMILY
        else required(settings, "pre", str)
    )
    if name not in WORD_SPLITS:
        raise TokenizerFault(f"The pre-tokenizer {name!r:.60} (tokenizer.ggml.pre) is not supported.")
    return replace(WORD_SPLITS[name], composes=True) if (family, name) in _COMPOSING else WORD_SPLITS[name]


def byte_level_encoder(settings: Mapping[str, Any], ids: dict[str, int], split: WordSplit) -> tokenizers.Tokenizer:
    merges: Merges = required(settings, "merges", list)
    encoder = tokenizers.Tokenizer(bpe_model(ids, merges, ignore_merges=split.ignore_merges))
    encoder.pre_tokenizer = split.pre_tokenizer()
    if optional(settings, "normalizer.nfc", split.composes):
        encoder.normalizer = normalizers.NFC()
    return encoder


def sentencepiece_encoder(
    settings: Mapping[str, Any], ids: dict[str, int], scores: Mapping[str, float], unknown_id: int, adds_space: bool
) -> tokenizers.Tokenizer:
    encoder = tokenizers.Tokenizer(models.BPE())
    if len(set(scores.values())) > 1 and required(settings, "model", str) != "gemma4":
        PieceSplitter(ids, scores, PieceRules(byte_fallback=True), unknown_id).attach_to(encoder)
    else:  # A file made from tokenizer.json has one score for all pieces, so only its merges give their order.
        unknown = required(settings, "tokens", list)[unknown_id]
        encoder.model = bpe_model(ids, required(settings, "merges", list), byte_fallback=True, unk_token=unknown)
    prefix = [normalizers.Prepend(SPACE_MARK)] if adds_space else []
    encoder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)])
    return encoder


def unigram_encoder(
    settings: Mapping[str, Any], ids: dict[str, int], scores: Mapping[str, float], unknown_id: int, adds_space: bool
) -> tokenizers.Tokenizer:
    required(settings, "scores", list)
    # The bytes may be stored as signed ones.
    charsmap = bytes(byte & 0xFF for byte in optional(settings, "precompiled_charsmap", list[int]()))
    squeezes = optional(settings, "remove_extra_whitespaces", False)
    rules = PieceRules(
        unigram=True, charsmap=charsmap, adds_space=adds_space or squeezes, squeezes_spaces=squeezes, marks_spaces=True
    )
    encoder = tokenizers.Tokenizer(models.BPE())
    PieceSplitter(ids, scores, rules, unknown_id).attach_to(encoder)
    return encoder
