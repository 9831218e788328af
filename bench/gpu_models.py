"""Writes a shape with random weights, as fast as the disk takes them and with nothing but Loadstone's own writers."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench.shapes import CONTEXT, END, EPSILON, HEAD_SIZE, Shape, vocabulary
from bench.work import Costs
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.encodings import BLOCKS
from loadstone.checkpoint.extents import stored_size
from loadstone.checkpoint.quantising.encode import encode
from loadstone.checkpoint.quantising.mixes import Proportions, mixed_encodings
from loadstone.convert.conversion import DEFAULT_SHARD_BYTES
from loadstone.convert.gguf_file import gguf_header, write_gguf
from loadstone.convert.shards import write_shards
from loadstone.convert.stream import CHUNK_VALUES, Plan, Planned
from loadstone.progress import no_progress

THETA = 1e6
NORMAL_TOKEN, CONTROL_TOKEN = 1, 3
FOLDER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_rng = np.random.default_rng(0)


@cache
def _blocks(encoding: str, deviation: float) -> NDArray[np.uint8]:
    values = deviation * _rng.standard_normal((2 * CHUNK_VALUES // 256, 256), np.float32)
    return encode(values, encoding).reshape(-1, BLOCKS[encoding].nbytes)


@dataclass(frozen=True)
class RandomTensor(Tensor):
    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """A run of blocks from a random place among those that were encoded once."""
        blocks = _blocks(self.encoding, self.shape[-1] ** -0.5 if self.rows > 1 else 1)
        count = (stop - start) * self.row_bytes // blocks.shape[1]
        first = _rng.integers(len(blocks) - count)
        return blocks[first : first + count].reshape(stop - start, -1)


def write_folder(folder: Path, shape: Shape) -> Costs:
    """In bfloat16, as transformers loads it."""
    config = {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "dtype": "bfloat16",
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.width // HEAD_SIZE,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": EPSILON,
        "rope_theta": THETA,
        "eos_token_id": shape.vocab_size - 1,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    _tokenizer(shape.vocab_size).save(str(folder / "tokenizer.json"))
    tensors = _tensors(shape, dict.fromkeys(shape.tensors(), "BF16"))
    planned = [Planned(replace(each, name=_folder_name(name)), each.encoding) for name, each in tensors.items()]
    plan = Plan(planned, 0, lambda path, stream: write_shards(path, planned, DEFAULT_SHARD_BYTES, stream))
    plan.carry_out(folder, 1, no_progress)
    return Costs.of_tensors(tensors)


def write_quantised(path: Path, shape: Shape, mix: str) -> Costs:
    tokens, merges = vocabulary(shape.vocab_size)
    metadata = {
        "general.architecture": "qwen2",
        "qwen2.context_length": CONTEXT,
        "qwen2.embedding_length": shape.width,
        "qwen2.feed_forward_length": shape.inner,
        "qwen2.block_count": shape.layers,
        "qwen2.attention.head_count": shape.width // HEAD_SIZE,
        "qwen2.attention.head_count_kv": shape.kv_heads,
        "qwen2.attention.layer_norm_rms_epsilon": EPSILON,
        "qwen2.rope.freq_base": THETA,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [CONTROL_TOKEN if token == END else NORMAL_TOKEN for token in tokens],
        "tokenizer.ggml.merges": list(map(" ".join, merges)),
        "tokenizer.ggml.eos_token_id": shape.vocab_size - 1,
    }
    tensors = _tensors(shape, mixed_encodings(mix, shape.tensors(), Proportions.of_gguf(metadata)))
    planned = [Planned(tensor, tensor.encoding) for tensor in tensors.values()]
    Plan(planned, 0, partial(write_gguf, gguf_header(metadata, planned), planned)).carry_out(path, 1, no_progress)
    return Costs.of_tensors(tensors)


def _tensors(shape: Shape, encodings: Mapping[str, str]) -> dict[str, Tensor]:
    return {
        name: RandomTensor(name, size, encodings[name], stored_size(name, size, encodings[name]))
        for name, size in shape.tensors().items()
    }


def _folder_name(gguf_name: str) -> str:
    layer, role, kind = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(\w+)", gguf_name).groups()
    return (f"model.layers.{layer}." if layer else "") + f"{FOLDER_NAMES[role]}.{kind}"


def _tokenizer(size: int) -> Tokenizer:
    tokens, merges = vocabulary(size)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer
