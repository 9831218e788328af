"""What transformers' tokenizer classes put in place of the steps that a tokenizer's files describe."""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers

from loadstone.text.faults import TokenizerFault
from loadstone.text.spelling import SPACE_MARK
from loadstone.text.word_splits import WORD_SPLITS

Json = Mapping[str, Any]

GPT2, QWEN2, QWEN35 = BYTE_LEVEL = ("GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer")
LLAMA, GEMMA, T5 = "LlamaTokenizer", "GemmaTokenizer", "T5Tokenizer"
AS_DESCRIBED = ""
"""transformers' plain class, and ours for any class that we do not know."""
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}

_END_OF_TEXT = "<|endoftext|>"
_DEFAULT_TOKENS = {
    GPT2: dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END_OF_TEXT),
    **dict.fromkeys((QWEN2, QWEN35), dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END_OF_TEXT)),
    LLAMA: {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    GEMMA: {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
    T5: {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"},
}
_CLASS_OF_FAMILY = {
    **dict.fromkeys(("gpt2", "opt", "starcoder2"), GPT2),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), QWEN2),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), QWEN35),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), GEMMA),
    "t5": T5,
}
# These families' checkpoints name the wrong class so often that transformers does not ask them.
_NOT_ASKED = (
    *("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"),
    *("mistral", "mixtral", "phi3", "granite", "granitemoe", "olmo2", "glm", "glm4"),
)
_MOST_SENTINELS = 100_000
_WORDS_OF_ALL_KINDS = "It's THEY'LL camelCase (x).\n\n1234567, ½ 語 é\n\n  end"


def declared_class(config: Json, model_settings: Json) -> str:
    return str(config.get("tokenizer_class") or model_settings.get("tokenizer_class") or "").removesuffix("Fast")


def class_of(config: Json, model_settings: Json) -> str:
    family, declared = model_settings.get("model_type", ""), declared_class(config, model_settings)
    name = declared if declared and family not in _NOT_ASKED else _CLASS_OF_FAMILY.get(family, AS_DESCRIBED)
    return name if name in _DEFAULT_TOKENS else AS_DESCRIBED


def fits(name: str, description: Json) -> bool:
    """A class that is meant for another kind of vocabulary would make nonsense of this one."""
    if name == T5:
        return isinstance(description["model"]["vocab"], list)
    byte_level = '"ByteLevel"' in json.dumps([description.get("pre_tokenizer"), description.get("decoder")])
    return "merges" in description["model"] and byte_level == (name in BYTE_LEVEL)


def default_config(name: str, config: Json) -> Json:
    listed = {"additional_special_tokens": sentinels(config)} if name == T5 else {}
    return {**_DEFAULT_TOKENS.get(name, {}), **listed}


def sentinels(config: Json) -> list[str]:
    """The tokens that stand for the gaps in a text that T5 is to fill."""
    if (count := config.get("extra_ids", 100)) not in range(_MOST_SENTINELS + 1):
        raise TokenizerFault(f"extra_ids must be a whole number up to {_MOST_SENTINELS:,}, but is {count!r:.60}.")
    return [f"<extra_id_{number}>" for number in range(count)]


def as_built_by(name: str, description: Json, config: Json) -> Json:
    if name == AS_DESCRIBED:
        return description
    vocab = description["model"]["vocab"]
    if name == T5:
        model = {"type": "Unigram", "vocab": vocab, "unk_id": 2}
        return {**description, **_t5_steps(description.get("normalizer") or {}), "model": model}
    model = {"vocab": vocab, "merges": description["model"]["merges"]}
    if name == LLAMA:
        return {**description, **_llama_steps(config), "model": model | {"byte_fallback": True}}
    if name == GEMMA:
        steps = {"normalizer": MARK_SPACES, "pre_tokenizer": None, "decoder": spaces_step("never")}
        return {
            **description,
            **steps,
            "model": model | {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True},
        }
    return {**description, **_byte_level_steps(name, config), "model": model}


def splits_alike(one: Json, other: Json) -> bool:
    """Whether two descriptions cut a text into the same words."""

    def words(description: Json) -> list[str]:
        steps = {"pre_tokenizer": description.get("pre_tokenizer"), "model": {"type": "BPE", "vocab": {}, "merges": []}}
        splitter = tokenizers.Tokenizer.from_str(json.dumps(steps)).pre_tokenizer
        return [word for word, _ in splitter.pre_tokenize_str(_WORDS_OF_ALL_KINDS)] if splitter else []

    return words(one) == words(other)


def spaces_step(prepend_scheme: str, *, split: bool = False) -> Json:
    return {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": prepend_scheme, "split": split}


def _byte_level_steps(name: str, config: Json) -> Json:
    prefix = bool(config.get("add_prefix_space"))
    to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True}
    if name == GPT2:
        return {"normalizer": None, "pre_tokenizer": to_bytes, "decoder": to_bytes}
    (pattern,) = WORD_SPLITS["qwen2" if name == QWEN2 else "qwen35"].patterns
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    words = {"type": "Sequence", "pretokenizers": [split, to_bytes | {"use_regex": False}]}
    return {"normalizer": {"type": "NFC"}, "pre_tokenizer": words, "decoder": to_bytes}


def _llama_steps(config: Json) -> Json:
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    return {"normalizer": None, "pre_tokenizer": spaces_step(scheme), "decoder": spaces_step(scheme)}


def _t5_steps(normalizer: Json) -> Json:
    charsmaps = (step for step in normalizer.get("normalizers", [normalizer]) if step.get("type") == "Precompiled")
    spaces = spaces_step("always", split=True)
    words = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}
    return {"normalizer": next(charsmaps, None), "pre_tokenizer": words, "decoder": spaces}
