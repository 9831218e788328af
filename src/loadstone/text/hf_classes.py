"""What transformers' tokenizer classes put in place of the steps that tokenizer.json describes."""

import json
from collections.abc import Mapping
from typing import Any

from loadstone.text.spelling import SPACE_MARK
from loadstone.text.word_splits import WORD_SPLITS

Json = Mapping[str, Any]

_END_OF_TEXT = "<|endoftext|>"
DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END_OF_TEXT),
    "Qwen2Tokenizer": dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END_OF_TEXT),
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
}
_CLASS_OF_FAMILY = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}


def class_of(description: Json, config: Json, model_settings: Json) -> str:
    """One of DEFAULT_TOKENS' classes, or "" where tokenizer.json stands as it is."""
    family = model_settings.get("model_type", "")
    declared = config.get("tokenizer_class") or model_settings.get("tokenizer_class")
    # Qwen2 checkpoints name the wrong class so often that transformers does not ask them.
    name = declared.removesuffix("Fast") if declared and family != "qwen2" else _CLASS_OF_FAMILY.get(family, "")
    byte_level = '"ByteLevel"' in json.dumps([description.get("pre_tokenizer"), description.get("decoder")])
    fits = "merges" in description["model"] and byte_level != (name == "LlamaTokenizer")
    return name if fits and name in DEFAULT_TOKENS else ""


def as_built_by(name: str, description: Json, config: Json) -> Json:
    if not name:
        return description
    steps = _llama_steps(config) if name == "LlamaTokenizer" else _byte_level_steps(name, config)
    model = {"type": "BPE", "vocab": description["model"]["vocab"], "merges": description["model"]["merges"]}
    return {**description, **steps, "model": model | {"byte_fallback": name == "LlamaTokenizer"}}


def _byte_level_steps(name: str, config: Json) -> Json:
    prefix = bool(config.get("add_prefix_space"))
    to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True}
    if name == "GPT2Tokenizer":
        return {"normalizer": None, "pre_tokenizer": to_bytes, "decoder": to_bytes}
    (pattern,) = WORD_SPLITS["qwen2"].patterns
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    words = {"type": "Sequence", "pretokenizers": [split, to_bytes | {"use_regex": False}]}
    return {"normalizer": {"type": "NFC"}, "pre_tokenizer": words, "decoder": to_bytes}


def _llama_steps(config: Json) -> Json:
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    spaces = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": spaces, "decoder": spaces}
