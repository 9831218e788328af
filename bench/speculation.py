"""Decoding with speculation and without. It fails unless both give the same tokens.

    python -m bench.speculation --only edit noise --settings '{"quantization": "q8_0"}'

A machine's speed drifts by more than speculation may cost, and so does a model's with its place in memory and its
threads' cores. So two engines share one copy of the weights and one thread, and the one that is behind takes the next
step. Each round starts knowing nothing of the machine or the text. The row `control` has speculation on neither side.
Each step ends before the next begins, so for a pipeline only the rows of one stream mean anything.
"""

import argparse
import json
import statistics
import threading
import time
from dataclasses import dataclass, replace
from typing import Any, Literal

from bench.speculation_texts import EDIT, EXPLANATION, STORY
from loadstone import LLM, SamplingParams
from loadstone.engine.engine import Engine
from loadstone.engine.speculation.drafting import Drafting
from loadstone.engine.speculation.speculator import Speculator

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
Method = Literal["lookup", "draft", None]


@dataclass(frozen=True)
class Workload:
    prompt: str
    params: SamplingParams
    method: Method = "lookup"


GREEDY = SamplingParams(temperature=0, max_tokens=128)
SAMPLED = SamplingParams(temperature=0.8, top_p=0.95, seed=1, max_tokens=128, ignore_eos=True)
# Random draws from a few tokens match earlier text all the time, and what follows is still anybody's guess.
NOISE = SamplingParams(temperature=50, allowed_token_ids=list(range(1000, 1012)), seed=1, max_tokens=128)
# With the same random numbers a draft would guess those. Among all tokens, small differences in the odds part the two.
WILD = replace(NOISE, temperature=5, allowed_token_ids=None, ignore_eos=True)
WORKLOADS = {
    "control": Workload(STORY, SAMPLED, None),
    "edit": Workload(EDIT, replace(GREEDY, max_tokens=700)),
    "edit_8_streams": Workload(EDIT, replace(GREEDY, temperature=0.2, seed=1, n=8)),
    "story": Workload(STORY, SAMPLED),
    "story_16_streams": Workload(STORY, replace(SAMPLED, n=16, max_tokens=64)),
    "noise": Workload(STORY, NOISE),
    "noise_4_streams": Workload(STORY, replace(NOISE, n=4)),
    "noise_16_streams": Workload(STORY, replace(NOISE, n=16, max_tokens=64)),
    "draft_explanation": Workload(EXPLANATION, GREEDY, "draft"),
    "draft_story": Workload(STORY, SAMPLED, "draft"),
    "draft_noise": Workload(STORY, WILD, "draft"),
    "draft_noise_long_prompt": Workload(EDIT, WILD, "draft"),
    "draft_noise_8_streams": Workload(STORY, replace(WILD, n=8, max_tokens=64), "draft"),
}


def new_speculator(loaded: Speculator, method: Method) -> Speculator | None:
    drafting = loaded._drafting if method == "draft" else None
    return method and Speculator(loaded.settings, drafting and Drafting(drafting._model, drafting._relative_size))


class Side:
    """An engine on the weights of `llm`, with one half of its cache."""

    def __init__(self, llm: LLM, work: Workload, method: Method, half: int) -> None:
        def new_scheduler(lane: Any) -> Any:
            scheduler = llm._engine._new_scheduler(lane)
            for pool in scheduler.cache.pools:
                for _ in range(half * pool.capacity // 2):
                    pool.take()
            return scheduler

        names = "settings", "fleet", "tokenizer", "requests", "sampling_defaults", "max_model_len"
        shared = {name: getattr(llm._engine, name) for name in names}
        speculator = new_speculator(llm._engine.speculator, method)
        self._engine = Engine(new_scheduler=new_scheduler, speculator=speculator, **shared)
        self._engine.observer = self._observe
        self.tokens = self.guessed = self.kept = 0
        self.seconds = self.prompt_seconds = 0.0
        self.results: list[Any] = []
        prompt = shared["requests"].chat_prompt([{"role": "user", "content": work.prompt}])
        self._engine._thread = threading.current_thread()  # So it starts none of its own.
        self._engine.submit([shared["requests"].request(prompt, work.params)], self.results.append, stream=False)

    def step(self) -> None:
        began = time.perf_counter()
        self._engine._take_requests()
        self._engine._work()
        while self._engine.dispatcher.open_jobs:
            self._engine._hear(self._engine._news.get())
        self.seconds += time.perf_counter() - began
        if not self.tokens:
            self.prompt_seconds = self.seconds
        if self.results:
            self._engine._thread = None

    @property
    def rate(self) -> float:
        return self.tokens / (self.seconds - self.prompt_seconds)

    @property
    def answers(self) -> list[list[int]]:
        return [each.token_ids for each in self.results[0].outputs]

    def _observe(self, batch: Any, grown: Any) -> None:
        self.guessed, self.kept = self.guessed + batch.guessed, self.kept + batch.kept
        reads = any(piece.start < it.prompt_length for it, piece in zip(batch.sequences, batch.pieces, strict=True))
        self.tokens = 0 if reads else self.tokens + len(grown)


def compare(llm: LLM, work: Workload) -> tuple[float, str]:
    """The ratio, and the row's cells."""
    off, on = Side(llm, work, None, half=1), Side(llm, work, work.method, half=0)
    while unfinished := [side for side in (off, on) if not side.results]:
        min(unfinished, key=lambda side: side.tokens).step()
    if on.answers != off.answers:
        raise SystemExit("Speculation changed the tokens.")
    ratios = f"{on.rate / off.rate:.3f} | {off.seconds / on.seconds:.3f}"
    cells = f"{sum(map(len, on.answers))} | {off.rate:.0f} | {on.rate:.0f} | {ratios} | {on.kept} of {on.guessed}"
    return on.rate / off.rate, cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--settings", type=json.loads, default={}, help="keywords for LLM, as JSON")
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--draft-quantization")
    parser.add_argument("--rounds", type=int, default=3, help="each row is the round with the median ratio")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    given = parser.parse_args()

    has_draft = any(WORKLOADS[name].method == "draft" for name in given.only)
    config = {"model": given.draft, "quantization": given.draft_quantization} if has_draft else {}
    llm = LLM(given.model, backend="native", speculative_config=config, **given.settings)

    print("| work | tokens | off, tokens/s | on, tokens/s | ratio | with the prompt | guesses kept |")
    print("|---|---|---|---|---|---|---|")
    for name in given.only:
        _, cells = statistics.median_low(compare(llm, WORKLOADS[name]) for _ in range(given.rounds))
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
