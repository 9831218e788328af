"""Writes a Q4_K_M GGUF in Qwen2.5-1.5B's shape. Its weights are random, so it is good for timing only."""

import argparse
import ctypes
import itertools
import string
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, INNER, LAYERS, HEADS, KV_HEADS, VOCAB_SIZE = 1536, 8960, 28, 12, 2, 151936
KV_WIDTH = WIDTH // HEADS * KV_HEADS
LAYER_TENSORS = {
    "attn_norm.weight": (WIDTH,),
    "attn_q.weight": (WIDTH, WIDTH),
    "attn_q.bias": (WIDTH,),
    "attn_k.weight": (KV_WIDTH, WIDTH),
    "attn_k.bias": (KV_WIDTH,),
    "attn_v.weight": (KV_WIDTH, WIDTH),
    "attn_v.bias": (KV_WIDTH,),
    "attn_output.weight": (WIDTH, WIDTH),
    "ffn_norm.weight": (WIDTH,),
    "ffn_gate.weight": (INNER, WIDTH),
    "ffn_up.weight": (INNER, WIDTH),
    "ffn_down.weight": (WIDTH, INNER),
}


def add_vocabulary(writer: gguf.GGUFWriter) -> None:
    """As many tokens and merges as Qwen has, since reading them is part of starting up."""
    singles = sorted(ByteLevel.alphabet())
    words = ("".join(word) for size in (2, 3, 4) for word in itertools.product(string.ascii_letters, repeat=size))
    merged = list(itertools.islice(words, VOCAB_SIZE - len(singles) - 1))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*singles, *merged, "<|im_end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL.value] * (VOCAB_SIZE - 1) + [gguf.TokenType.CONTROL.value])
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in merged])
    writer.add_eos_token_id(VOCAB_SIZE - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template("{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant:")


def write_unquantised(path: Path) -> None:
    writer, rng = gguf.GGUFWriter(path, "qwen2"), np.random.default_rng(0)
    writer.add_context_length(32768)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    add_vocabulary(writer)

    def random(shape: tuple[int, ...]) -> np.ndarray:
        values = rng.standard_normal(shape, np.float32)
        return values if len(shape) == 1 else (values / shape[1] ** 0.5).astype(np.float16)

    writer.add_tensor("token_embd.weight", random((VOCAB_SIZE, WIDTH)))
    writer.add_tensor("output_norm.weight", random((WIDTH,)))
    layer = {name: random(shape) for name, shape in LAYER_TENSORS.items()}
    for index, (name, values) in itertools.product(range(LAYERS), layer.items()):
        writer.add_tensor(f"blk.{index}.{name}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:
        wide, narrow = Path(folder, "f16.gguf"), Path(folder, "q4_k_m.gguf")
        write_unquantised(wide)
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(narrow), ctypes.byref(options)):
            raise SystemExit("llama.cpp could not quantise the model")
        narrow.replace(out)


if __name__ == "__main__":
    main()
