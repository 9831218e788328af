"""The shapes of Qwen2.5's models, and a made-up vocabulary of their size."""

import itertools
import string
from dataclasses import dataclass

from tokenizers.pre_tokenizers import ByteLevel

HEAD_SIZE, CONTEXT, EPSILON = 128, 32768, 1e-6
END = "<|im_end|>"


@dataclass(frozen=True)
class Shape:
    width: int
    inner: int
    layers: int
    kv_heads: int
    vocab_size: int
    tied: bool
    architecture = "qwen2"

    def settings(self) -> dict[str, float]:
        sizes = {"embedding_length": self.width, "feed_forward_length": self.inner, "block_count": self.layers}
        heads = {"attention.head_count": self.width // HEAD_SIZE, "attention.head_count_kv": self.kv_heads}
        return {"context_length": CONTEXT, **sizes, **heads, "attention.layer_norm_rms_epsilon": EPSILON}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        width, inner, kv_width = self.width, self.inner, self.kv_heads * HEAD_SIZE
        layer = {"attn_norm.weight": (width,), "ffn_norm.weight": (width,), "attn_output.weight": (width, width)}
        for name, rows in (("attn_q", width), ("attn_k", kv_width), ("attn_v", kv_width)):
            layer |= {f"{name}.weight": (rows, width), f"{name}.bias": (rows,)}
        layer |= {"ffn_gate.weight": (inner, width), "ffn_up.weight": (inner, width), "ffn_down.weight": (width, inner)}
        tables = ("token_embd",) if self.tied else ("token_embd", "output")
        ends = {f"{name}.weight": (self.vocab_size, width) for name in tables} | {"output_norm.weight": (width,)}
        return ends | {f"blk.{index}.{name}": size for index in range(self.layers) for name, size in layer.items()}


SHAPES = {
    "1.5b": Shape(1536, 8960, 28, 2, 151936, tied=True),
    "7b": Shape(3584, 18944, 28, 4, 152064, tied=False),
    "seventh": Shape(1536, 8960, 28 // 7, 2, 151936 // 7, tied=True),  # Long contexts take a seventh of the time.
    "tiny": Shape(256, 512, 2, 1, 512, tied=False),
}


def vocabulary(size: int) -> tuple[list[str], list[tuple[str, str]]]:
    """As many tokens and merges as Qwen has, since reading them is part of starting up. The last token is END."""
    singles = sorted(ByteLevel.alphabet())
    words = ("".join(word) for length in (2, 3, 4) for word in itertools.product(string.ascii_letters, repeat=length))
    merged = list(itertools.islice(words, size - len(singles) - 1))
    return [*singles, *merged, END], [(word[:-1], word[-1]) for word in merged]
