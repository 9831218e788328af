"""Tokens per second of Loadstone and llama.cpp on one GGUF file, on the same cores, taking turns."""

import argparse
import statistics
import time
from dataclasses import dataclass

import numpy as np

from bench.llama_cpp_peer import Peer
from loadstone import LLM, SamplingParams
from loadstone.resources import usable_cores

Prompts = list[list[int]]


@dataclass(frozen=True)
class Workload:
    sequences: int
    prompt_length: int
    steps: int
    """Decoding steps to time. With none, the prompt is timed."""

    @property
    def tokens_timed(self) -> int:
        return self.sequences * (self.steps or self.prompt_length)


WORKLOADS = {
    "prefill": Workload(1, 512, 0),
    "decode": Workload(1, 8, 64),
    "streams16": Workload(16, 8, 24),
    "decode_at_4k": Workload(1, 4096, 48),
}


def loadstone_seconds(llm: LLM, prompts: Prompts, steps: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=steps + 1, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    start = min(result.metrics.first_token_time if steps else result.metrics.arrival_time for result in results)
    return max(result.metrics.finished_time for result in results) - start


def peer_seconds(peer: Peer, prompts: Prompts, steps: int, flash_attention: bool) -> float:
    with peer.context(len(prompts), len(prompts[0]) + steps, flash_attention) as context:
        start = time.perf_counter()
        context.feed(prompts)
        if steps:
            start = time.perf_counter()
        for step in range(steps):
            context.feed([[prompt[step % len(prompt)]] for prompt in prompts])
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    threads, rng = usable_cores(), np.random.default_rng(0)
    peer = Peer(arguments.model, threads)
    llm = LLM(arguments.model, threads=threads, enable_prefix_caching=False, speculative_config=None)
    peer_seconds(peer, [[1, 2]], 1, True)
    loadstone_seconds(llm, [[1, 2]], 1)

    print("| work | llama.cpp | Loadstone | ratio |\n|---|---|---|---|")
    for name in arguments.only:
        work, flash, plain, ours = WORKLOADS[name], [], [], []
        for _ in range(arguments.rounds):
            prompts = rng.integers(peer.vocab_size, size=(work.sequences, work.prompt_length)).tolist()
            flash.append(peer_seconds(peer, prompts, work.steps, True))
            ours.append(loadstone_seconds(llm, prompts, work.steps))
            plain.append(peer_seconds(peer, prompts, work.steps, False))
        their_rate = work.tokens_timed / min(statistics.median(flash), statistics.median(plain))
        our_rate = work.tokens_timed / statistics.median(ours)
        print(f"| {name} | {their_rate:.1f} | {our_rate:.1f} | {our_rate / their_rate:.2f} |", flush=True)


if __name__ == "__main__":
    main()
