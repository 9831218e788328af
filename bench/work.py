"""What is timed, and the least that it costs with a model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.limits import Limits
from loadstone import LLM, SamplingParams
from loadstone.checkpoint import Tensor, open_checkpoint

Prompts = list[list[int]]
CACHE_VALUE_BYTES = 2


@dataclass(frozen=True)
class Work:
    sequences: int
    prompt_length: int
    steps: int
    """Decoding steps to time. With none, the prompt is timed."""

    @property
    def tokens_timed(self) -> int:
        return self.sequences * (self.steps or self.prompt_length)

    def prompts(self, rng: np.random.Generator, vocab_size: int) -> Prompts:
        return rng.integers(vocab_size, size=(self.sequences, self.prompt_length)).tolist()


def seconds_for(llm: LLM, prompts: Prompts, steps: int, with_prompts: bool = False) -> float:
    """Of the decoding steps. With none, of the prompts."""
    params = SamplingParams(temperature=0, max_tokens=steps + 1, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    times = [result.metrics for result in results]
    start = min(each.arrival_time if with_prompts or not steps else each.first_token_time for each in times)
    return max(each.finished_time for each in times) - start


WORKS = {
    "prefill": Work(1, 512, 0),
    "decode": Work(1, 8, 64),
    "streams16": Work(16, 8, 24),
    "decode_at_4k": Work(1, 4096, 48),
}


@dataclass(frozen=True)
class Costs:
    """Of a dense model."""

    weight_bytes: int
    """Read in each step."""
    weights: int
    """Multiplied by each token whose logits are wanted."""
    prompt_weights: int
    """Multiplied by every other token, which needs no more of the last layer than its keys and values."""
    cache_bytes: int
    """For each token of context."""

    @classmethod
    def of(cls, path: Path) -> "Costs":
        return cls.of_tensors(open_checkpoint(path).tensors)

    @classmethod
    def of_tensors(cls, by_gguf_name: Mapping[str, Tensor]) -> "Costs":
        tensors = {name.removesuffix(".weight"): tensor for name, tensor in by_gguf_name.items()}
        head = tensors.get("output", tensors["token_embd"])
        matrices = {name: each for name, each in tensors.items() if name.startswith("blk.") and len(each.shape) == 2}
        cached = {name: each for name, each in matrices.items() if name.endswith(("attn_k", "attn_v"))}
        last = f"blk.{len(cached) // 2 - 1}."
        for_prompts = cached | {name: each for name, each in matrices.items() if not name.startswith(last)}
        return cls(
            weight_bytes=sum(each.nbytes for each in (head, *matrices.values())),
            weights=sum(math.prod(each.shape) for each in (head, *matrices.values())),
            prompt_weights=sum(math.prod(each.shape) for each in for_prompts.values()),
            cache_bytes=CACHE_VALUE_BYTES * sum(each.rows for each in cached.values()),
        )

    def prompt_operations(self, work: Work) -> int:
        return 2 * self.prompt_weights * work.tokens_timed

    def bytes_read(self, work: Work) -> float:
        """In an average step of decoding."""
        return self.weight_bytes + self.cache_bytes * work.sequences * (work.prompt_length + work.steps / 2)

    def least_seconds(self, work: Work, limits: Limits) -> float:
        """Attention's arithmetic is left out, so this flatters no engine."""
        if not work.steps:
            return limits.seconds(self.weight_bytes, self.prompt_operations(work))
        return work.steps * limits.seconds(self.bytes_read(work), 2 * self.weights * work.sequences)
