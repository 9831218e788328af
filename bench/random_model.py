"""Writes a GGUF in the shape of a published model. Its weights are random, so it is good for timing only."""

import argparse
import ctypes
import math
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from bench.recent_shapes import RECENT_SHAPES, Published
from bench.shapes import SHAPES, Shape, vocabulary

SAMPLE_ROWS = 32
MIXES = ("Q4_K_M", "Q2_K", "Q8_0", "Q4_0", "Q3_K_M", "Q5_K_M", "Q6_K", "MXFP4_MOE")
ALL_SHAPES: dict[str, Shape | Published] = {**SHAPES, **RECENT_SHAPES}


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    tokens, merges = vocabulary(size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL.value] * (size - 1) + [gguf.TokenType.CONTROL.value])
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template("{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant:")


def described(path: Path, shape: Shape | Published) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, shape.architecture)
    for key, value in shape.settings().items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind)
    return writer


def sample(name: str, size: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float32]:
    """A vector, or a few rows of a matrix. Values that are far from a real model's would send all tokens one way."""
    if name == "rope_freqs.weight":
        return np.where(np.arange(size[0]) < size[0] // 4, 1, 1e30).astype(np.float32)
    values = rng.standard_normal((*(2, SAMPLE_ROWS)[3 - len(size) :], size[-1]), np.float32)
    if name.endswith(".ssm_a"):
        return -np.exp(values - 2)
    if len(size) > 1 or name.endswith((".bias", "_shexp.weight")):
        return values * np.float32(size[-1] ** -0.5)
    return (1 + values / 10) * np.float32(size[0] ** -0.5 if name.endswith("attn_k_norm.weight") else 1)


def quantised_samples(
    shape: Shape | Published, mix: str, folder: Path, rng: np.random.Generator
) -> list[gguf.ReaderTensor]:
    """In the types that llama-quantize chooses for them."""
    wide, narrow = folder / "wide.gguf", folder / "narrow.gguf"
    writer = described(wide, shape)
    for name, size in shape.tensors().items():
        writer.add_tensor(name, sample(name, size, rng))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if llama_cpp.llama_model_quantize(bytes(wide), bytes(narrow), ctypes.byref(options)):
        raise SystemExit("llama.cpp could not quantise the model")
    return gguf.GGUFReader(narrow).tensors


def write(out: Path, shape: Shape | Published, mix: str) -> None:
    rng, sizes = np.random.default_rng(0), shape.tensors()
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:
        whole = Path(folder, "whole.gguf")
        writer, samples = described(whole, shape), quantised_samples(shape, mix, Path(folder), rng)
        add_vocabulary(writer, shape.vocab_size)
        for each in samples:
            size = gguf.quant_shape_to_byte_shape(sizes[each.name], each.tensor_type)
            writer.add_tensor_info(each.name, size, np.dtype(np.uint8), math.prod(size), each.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for each in samples:
            size, (block_values, block_bytes) = sizes[each.name], gguf.GGML_QUANT_SIZES[each.tensor_type]
            blocks = each.data.view(np.uint8).reshape(-1, block_bytes)
            writer.write_tensor_data(rng.choice(blocks, math.prod(size) // block_values) if len(size) > 1 else blocks)
        writer.close()
        whole.replace(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shape", choices=ALL_SHAPES, default="1.5b")
    parser.add_argument("--mix", choices=MIXES, default="Q4_K_M")
    given = parser.parse_args()
    write(given.out, ALL_SHAPES[given.shape], given.mix)


if __name__ == "__main__":
    main()
