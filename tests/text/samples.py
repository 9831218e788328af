"""Texts, templates and small tokenizers that the text tests share."""

import json
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from loadstone.checkpoint import Checkpoint
from loadstone.text import tokenizer_of

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BYTE_TOKENS = [*CONTROL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "he", "12", "Ġthe"]
BYTE_MERGES = ["h e", "1 2"]

quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)


def texts_of(*fragments: str) -> st.SearchStrategy[str]:
    common = ["the", " the", "he", "Hello", " ", "  ", "\n", "\r\n", "\t", "12", "3", "'s", ".", "é", "e\u0301", "語🦙"]
    return st.lists(st.sampled_from([*common, *fragments]), max_size=10).map("".join)


def gguf_settings(**changes) -> dict:
    """A byte-level tokenizer's metadata. A change to None removes the key."""
    kinds = [3] * len(CONTROL) + [1] * (len(BYTE_TOKENS) - len(CONTROL))
    values = {"model": "gpt2", "pre": "qwen2", "tokens": BYTE_TOKENS, "token_type": kinds, "merges": BYTE_MERGES}
    values |= {"bos_token_id": 1, "eos_token_id": 0, **changes}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def from_gguf(metadata: dict, **options):
    checkpoint = Checkpoint(
        name="tiny.gguf", layout="gguf", path=Path("tiny.gguf"), settings=metadata, generation={}, tensors={}
    )
    return tokenizer_of(checkpoint, **options)


def byte_level_description() -> dict:
    merges = [tuple(merge.split()) for merge in BYTE_MERGES]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(BYTE_TOKENS)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    return json.loads(tokenizer.to_str())


def write_folder(folder: Path, description: dict | None = None, **other_files: dict) -> Path:
    for name, content in {"tokenizer": description or byte_level_description(), **other_files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")
    return folder
