"""Writes a GGUF in the shape of a Qwen2.5 model. Its weights are random, so it is good for timing only."""

import argparse
import ctypes
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from bench.shapes import CONTEXT, EPSILON, HEAD_SIZE, SHAPES, Shape, vocabulary

SAMPLE_ROWS = 32
MIXES = ("Q4_K_M", "Q2_K", "Q8_0", "Q4_0", "Q3_K_M", "Q5_K_M", "Q6_K")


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


def described(path: Path, shape: Shape) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.width // HEAD_SIZE)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(EPSILON)
    return writer


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantised_samples(shape: Shape, mix: str, folder: Path, rng: np.random.Generator) -> list[gguf.ReaderTensor]:
    """A few rows of each matrix, in the types that llama-quantize chooses for them."""
    wide, narrow = folder / "wide.gguf", folder / "narrow.gguf"
    writer = described(wide, shape)
    for name, (*rows, columns) in shape.tensors().items():
        values = rng.standard_normal((SAMPLE_ROWS, columns) if rows else columns, np.float32)
        writer.add_tensor(name, values / columns**0.5 if rows else values)
    finish(writer)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if llama_cpp.llama_model_quantize(bytes(wide), bytes(narrow), ctypes.byref(options)):
        raise SystemExit("llama.cpp could not quantise the model")
    return gguf.GGUFReader(narrow).tensors


def write(out: Path, shape: Shape, mix: str) -> None:
    rng, sizes = np.random.default_rng(0), shape.tensors()
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:
        whole = Path(folder, "whole.gguf")
        writer = described(whole, shape)
        add_vocabulary(writer, shape.vocab_size)
        for sample in quantised_samples(shape, mix, Path(folder), rng):
            *rows, columns = sizes[sample.name]
            stored = sample.data
            if rows:
                block_columns, block_bytes = gguf.GGML_QUANT_SIZES[sample.tensor_type]
                blocks = stored.view(np.uint8).reshape(-1, block_bytes)
                stored = rng.choice(blocks, rows[0] * columns // block_columns).reshape(rows[0], -1)
            writer.add_tensor(sample.name, stored, raw_dtype=sample.tensor_type)
        finish(writer)
        whole.replace(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="1.5b")
    parser.add_argument("--mix", choices=MIXES, default="Q4_K_M")
    given = parser.parse_args()
    write(given.out, SHAPES[given.shape], given.mix)


if __name__ == "__main__":
    main()
