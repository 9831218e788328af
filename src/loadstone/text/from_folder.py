"""Reads the tokenizer in a Hugging Face folder, as transformers does."""

import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import tokenizers
from tokenizers import AddedToken

from loadstone.checkpoint import Checkpoint, read_json, read_text
from loadstone.text.bpe import bpe_model
from loadstone.text.faults import TokenizerFault
from loadstone.text.hf_classes import DEFAULT_TOKENS, Json, as_built_by, class_of
from loadstone.text.spelling import SPACE_MARK, byte_level_bytes, sentencepiece_bytes
from loadstone.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_OTHER_SOURCES = ("tokenizer.model", "spiece.model", "vocab.json", "tekken.json")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def folder_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    description = _description(checkpoint)
    config = _optional_json(checkpoint, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config = {**config, **_optional_json(checkpoint, "special_tokens_map.json")}
    _check_switches(config)
    class_name = class_of(description, config, checkpoint.settings)
    description = as_built_by(class_name, description, config)
    config = {**DEFAULT_TOKENS.get(class_name, {}), **config}

    spelling, strips_first_space = _decoding(description.get("decoder"))
    leading_ids, trailing_ids = _automatic_ids(description.get("post_processor"))
    if config.get("add_bos_token") and not leading_ids:
        logger.warning("add_bos_token is ignored, as in transformers, because tokenizer.json adds no such token.")
    encoder = _encoder(description)
    named = _named_tokens(config)
    _add_tokens(encoder, description, config, named)
    added = encoder.get_added_tokens_decoder()

    pieces = description["model"]["vocab"]
    if not isinstance(pieces, dict):
        pieces = {piece: token_id for token_id, (piece, _score) in enumerate(pieces)}
    size = max([*pieces.values(), *added]) + 1
    if not all(type(token_id) is int and 0 <= token_id < size for token_id in leading_ids + trailing_ids):
        raise TokenizerFault("The post_processor in tokenizer.json adds an id that is not in the vocabulary.")
    eos_id = encoder.token_to_id(named["eos_token"].content) if "eos_token" in named else None
    return Vocabulary(
        encoder=encoder,
        added=added,
        spelling=spelling,
        strips_first_space=strips_first_space,
        size=size,
        longest_token=max(map(len, [*pieces, *(token.content for token in added.values())])),
        leading_ids=leading_ids,
        trailing_ids=trailing_ids,
        named_tokens={name: token.content for name, token in named.items()},
        end_ids=frozenset(() if eos_id is None else (eos_id,)),
    )


def folder_templates(checkpoint: Checkpoint) -> dict[str, Any]:
    files = {path.stem: path for path in checkpoint.path.glob("additional_chat_templates/[!.]*.jinja")}
    if (default := checkpoint.path / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: read_text(path, checkpoint.name) for name, path in files.items()}
    stored = _optional_json(checkpoint, "tokenizer_config.json").get("chat_template")
    stored = stored or _optional_json(checkpoint, "chat_template.json").get("chat_template")
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return stored if isinstance(stored, dict) else {"default": stored}


def _optional_json(checkpoint: Checkpoint, name: str) -> Json:
    path = checkpoint.path / name
    return read_json(path, checkpoint.name) if path.exists() else {}


def _check_switches(config: Json) -> None:
    for name in ("add_prefix_space", "legacy"):
        if not isinstance(value := config.get(name), bool | None):
            raise TokenizerFault(f"{name} in tokenizer_config.json must be true or false, but is {value!r:.60}.")
    if config.get("split_special_tokens"):
        raise TokenizerFault("tokenizer_config.json sets split_special_tokens, which is not supported.")


def _description(checkpoint: Checkpoint) -> Json:
    path = checkpoint.path / "tokenizer.json"
    if not path.exists():
        others = [name for name in _OTHER_SOURCES if (checkpoint.path / name).exists()]
        if not others:
            raise TokenizerFault("There is no tokenizer.json.")
        raise TokenizerFault(
            f"There is no tokenizer.json, and {others[0]} alone is not supported. "
            "transformers writes one with AutoTokenizer.from_pretrained(model).save_pretrained(folder)."
        )
    description: Json = read_json(path, checkpoint.name)
    if not isinstance(description.get("model"), dict) or not description["model"].get("vocab"):
        raise TokenizerFault("tokenizer.json holds no vocabulary.")
    return description


def _encoder(description: Json) -> tokenizers.Tokenizer:
    """Without the file's padding, truncation and dropout, which are for training."""
    model = description["model"]
    steps = {step: description.get(step) for step in ("normalizer", "pre_tokenizer")}
    if "merges" not in model:
        return tokenizers.Tokenizer.from_str(json.dumps(steps | {"model": model}))
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise TokenizerFault("tokenizer.json marks the parts of words with a prefix or suffix, which is not supported.")
    if len(set(model["vocab"].values())) < len(model["vocab"]):
        raise TokenizerFault("tokenizer.json gives one id to several tokens.")
    options = {key: model[key] for key in ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges") if model.get(key)}
    encoder = tokenizers.Tokenizer.from_str(json.dumps(steps | {"model": {"type": "BPE", "vocab": {}, "merges": []}}))
    encoder.model = bpe_model(model["vocab"], model["merges"], **options)
    return encoder


def _steps(step: Json | None, key: str) -> Iterator[Json]:
    if step is not None and step["type"] == "Sequence":
        for inner in step[key]:
            yield from _steps(inner, key)
    elif step is not None:
        yield step


def _decoding(decoder: Json | None) -> tuple[Callable[[str, bool], bytes], bool]:
    """The vocabulary's spelling, and whether decoding strips a first space."""
    steps = [step for step in _steps(decoder, "decoders") if step["type"] not in ("ByteFallback", "Fuse")]
    match steps:
        case [{"type": "ByteLevel"}]:
            return byte_level_bytes, False
        case [{"type": "Metaspace", "replacement": mark} as step] if mark == SPACE_MARK:
            return sentencepiece_bytes, step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        case [{"type": "Replace", "pattern": {"String": mark}, "content": " "}, *rest] if mark == SPACE_MARK:
            if rest in ([], [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]):
                return sentencepiece_bytes, bool(rest)
    kinds = ", ".join(step["type"] for step in steps) or "none"
    raise TokenizerFault(f"The decoder in tokenizer.json ({kinds}) is neither byte-level nor SentencePiece's.")


def _automatic_ids(post_processor: Json | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that go before and after every text."""
    before: list[int] = []
    after: list[int] = []
    for step in _steps(post_processor, "processors"):
        if step["type"] == "TemplateProcessing":
            side = before
            for piece in step["single"]:
                if "Sequence" in piece:
                    side = after
                else:
                    side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
        elif step["type"] != "ByteLevel":
            raise TokenizerFault(f"The post_processor in tokenizer.json ({step['type']}) is not supported.")
    return tuple(before), tuple(after)


def _token(stored: str | Json, **overrides: bool) -> AddedToken:
    fields: Json = {"content": stored} if isinstance(stored, str) else stored
    return AddedToken(fields["content"], **{flag: fields[flag] for flag in _TOKEN_FLAGS if flag in fields} | overrides)


def _named_tokens(config: Json) -> dict[str, AddedToken]:
    extra = config.get("extra_special_tokens")
    return {
        name: _token(stored, special=True)
        for name, stored in {**config, **(extra if isinstance(extra, dict) else {})}.items()
        if name.endswith("_token") and stored and isinstance(stored, str | dict)
    }


def _add_tokens(encoder: tokenizers.Tokenizer, description: Json, config: Json, named: dict[str, AddedToken]) -> None:
    numbered = [(stored["id"], _token(stored)) for stored in description.get("added_tokens") or []]
    numbered += [(int(key), _token(stored)) for key, stored in (config.get("added_tokens_decoder") or {}).items()]
    tokens = {token.content: token for _, token in sorted(numbered, key=lambda entry: entry[0])}
    for token in named.values():
        tokens.setdefault(token.content, token).special = True
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    for token in [_token(stored, special=True) for stored in listed] if isinstance(listed, list) else []:
        tokens.setdefault(token.content, token)
    encoder.add_tokens(list(tokens.values()))

    for token_id, token in numbered:
        if (given := encoder.token_to_id(token.content)) != token_id and token.content:
            raise TokenizerFault(
                f"The added token {token.content!r:.60} is listed with id {token_id}, but would get id {given}: "
                "tokenizer.json and tokenizer_config.json disagree, or their ids have a gap."
            )
