"""Reads the tokenizer in a GGUF file's metadata, as llama.cpp does."""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken

from loadstone.text.faults import TokenizerFault
from loadstone.text.gguf_encoders import byte_level_encoder, sentencepiece_encoder, unigram_encoder, word_split
from loadstone.text.gguf_keys import optional, per_token, required
from loadstone.text.harmony.channels import MARKERS as HARMONY_MARKERS
from loadstone.text.piece_file import Kind
from loadstone.text.spelling import byte_level_bytes, sentencepiece_bytes
from loadstone.text.vocabulary import Vocabulary

_PADDING = re.compile(r"\[PAD\d+\]")
_MARKER = re.compile(r"<.+>|\[.+\]")
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_DEFAULT_ROLE_IDS: dict[str, dict[str, int]] = {
    "gpt2": {},
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "gemma4": {"padding": 0, "eos": 1, "bos": 2, "unknown": 3},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}
_END_TEXTS = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "</s>"),
    *("<｜end▁of▁sentence｜>", "<|return|>", "<|call|>"),
)
_GEMMA4_MARKERS = (
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
)


def gguf_vocabulary(settings: Mapping[str, Any]) -> Vocabulary:
    model = required(settings, "model", str)
    if model not in _DEFAULT_ROLE_IDS:
        raise TokenizerFault(
            f"The tokenizer is of kind {model!r:.60} (tokenizer.ggml.model). "
            "Only 'gpt2' (byte-level BPE), 'llama' and 'gemma4' (SentencePiece) and 't5' (Unigram) are supported."
        )
    split = word_split(settings) if model == "gpt2" else None
    tokens: list[str] = required(settings, "tokens", list)
    kinds = _unusual_kinds(settings, tokens)
    ids = _ids_of(tokens, kinds)

    roles = _role_ids(settings, tokens, _DEFAULT_ROLE_IDS[model])
    named_end_ids = {roles[role] for role in ("eos", "eot", "eom") if role in roles}
    end_ids = named_end_ids | _ids_of_end_texts(ids, kinds)
    # Converters often leave these marked as ordinary text. They also copy ids from config.json, where a default such
    # as 1 can name a quotation mark, which must stay text.
    for token_id in (*end_ids, roles.get("bos")):
        if token_id is not None and _MARKER.search(tokens[token_id]):
            kinds[token_id], ids[tokens[token_id]] = Kind.CONTROL, token_id

    # Some are marked as text so that llama.cpp's parsers can see them. Their publishers have them as control tokens.
    for markers in (HARMONY_MARKERS, _GEMMA4_MARKERS):
        if all(marker in ids for marker in markers):
            kinds |= dict.fromkeys((ids[marker] for marker in markers), Kind.CONTROL)

    adds_space = not split and optional(settings, "add_space_prefix", model == "llama")
    if split:
        encoder = byte_level_encoder(settings, ids, split)
    else:
        scores = dict(zip(tokens, per_token(settings, "scores", len(tokens), 0.0), strict=True))
        for token_id in kinds:
            if ids.get(tokens[token_id], token_id) == token_id:
                scores.pop(tokens[token_id], None)
        build = unigram_encoder if model == "t5" else sentencepiece_encoder
        encoder = build(settings, ids, scores, roles["unknown"], adds_space)
    encoder.add_tokens(_added_tokens(settings, tokens, kinds))

    adds_bos = split.adds_bos if split else model == "llama"
    return Vocabulary(
        encoder=encoder,
        added=encoder.get_added_tokens_decoder(),
        spelling=byte_level_bytes if split else sentencepiece_bytes,
        strips_first_space=adds_space,
        size=max(ids.values()) + 1,
        longest_token=max(map(len, tokens)),
        # Gemma 4's first files say that it needs no start token, but it does.
        leading_ids=(roles["bos"],) if model == "gemma4" else _automatic(settings, roles, "bos", adds_bos),
        trailing_ids=_automatic(settings, roles, "eos", model == "t5"),
        named_tokens={name: tokens[roles[role]] for name, role in _ROLES.items() if role in roles},
        end_ids=frozenset(end_ids),
        doubtful_end_ids=frozenset(
            token_id for token_id in end_ids - named_end_ids if tokens[token_id] == "<|im_end|>"
        ),
    )


def gguf_templates(settings: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.chat_template."
    named = {key.removeprefix(prefix): text for key, text in settings.items() if key.startswith(prefix)}
    return {"default": settings.get("tokenizer.chat_template")} | named


def _unusual_kinds(settings: Mapping[str, Any], tokens: list[str]) -> dict[int, Kind]:
    """The kind of each token that is not NORMAL. Older converters gave padding rows other kinds than UNUSED."""
    normal = Kind.NORMAL.value
    return {
        token_id: Kind.UNUSED if _PADDING.fullmatch(tokens[token_id]) else Kind(kind)
        for token_id, kind in enumerate(per_token(settings, "token_type", len(tokens), normal))
        if kind != normal
    }


def _ids_of(tokens: list[str], kinds: Mapping[int, Kind]) -> dict[str, int]:
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        for token_id, token in enumerate(tokens):
            if token and ids[token] != token_id and kinds.get(token_id) != Kind.UNUSED:
                raise TokenizerFault(f"The token {token!r:.60} has two ids, {token_id} and {ids[token]}.")
    for token_id, kind in kinds.items():
        if kind == Kind.UNUSED and ids[tokens[token_id]] == token_id:
            del ids[tokens[token_id]]
    if not ids:
        raise TokenizerFault("The tokenizer has no tokens.")
    return ids


def _role_ids(settings: Mapping[str, Any], tokens: list[str], defaults: Mapping[str, int]) -> dict[str, int]:
    roles = dict(defaults)
    for role in ("bos", "eos", "eot", "eom", "unknown", "padding"):
        if f"tokenizer.ggml.{role}_token_id" in settings:
            roles[role] = required(settings, f"{role}_token_id", int)
    for role in ("bos", "eos"):
        if not 0 <= roles.get(role, 0) < len(tokens):
            raise TokenizerFault(f"tokenizer.ggml.{role}_token_id is {roles[role]}, past the {len(tokens)} tokens.")
    # Converters write -1, sometimes unsigned, for a role that no token has.
    return dict(defaults) | {role: token_id for role, token_id in roles.items() if 0 <= token_id < len(tokens)}


def _ids_of_end_texts(ids: Mapping[str, int], kinds: Mapping[int, Kind]) -> set[int]:
    # In Qwen and Gemma "</s>" is the HTML tag, which must not end an answer.
    texts = {text for text in _END_TEXTS if text in ids and (text != "</s>" or kinds.get(ids[text]) == Kind.CONTROL)}
    if {"<|return|>", "<|call|>"} <= texts:  # In OpenAI's harmony format, <|end|> only parts reasoning from the answer.
        texts.discard("<|end|>")
    return {ids[text] for text in texts}


def _added_tokens(settings: Mapping[str, Any], tokens: list[str], kinds: Mapping[int, Kind]) -> list[AddedToken]:
    # GGUF cannot say that Phi-3's markers swallow the spaces after them, so llama.cpp goes by the model's name.
    is_phi3 = re.search("phi-?3", str(settings.get("general.name")), re.IGNORECASE) is not None
    return [
        AddedToken(
            tokens[token_id],
            special=kind != Kind.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and tokens[token_id] not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token_id, kind in kinds.items()
        if kind not in (Kind.UNUSED, Kind.BYTE)
    ]


def _automatic(settings: Mapping[str, Any], roles: Mapping[str, int], role: str, default: bool) -> tuple[int, ...]:
    if not optional(settings, f"add_{role}_token", default):
        return ()
    if role not in roles:
        raise TokenizerFault(f"Every text needs the {role} token, but the file has no tokenizer.ggml.{role}_token_id.")
    return (roles[role],)
