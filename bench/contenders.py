"""The engines that are timed. Each offers a trial of some work for every way in which it can be set up."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from bench import limits
from bench.llama_cpp_peer import Context, Peer
from bench.work import Costs, Work, seconds_for
from loadstone import LLM

OURS, PEER, LIMIT = "Loadstone", "llama.cpp", "limit"
Rates = dict[str, float]
"""Tokens per second, by contender. One that cannot do the work is absent."""
_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Trial:
    seconds: Callable[[], float]
    prompt_seconds: float | None = None
    """Of the one reading of a prompt that every round of decoding starts from."""


class Contender(Protocol):
    name: str

    def trials(self, work: Work, held: ExitStack) -> list[Trial]: ...


class Ours:
    name = OURS

    def __init__(self, model: Path, threads: int) -> None:
        self._llm = LLM(model, backend="native", threads=threads, speculative_config=None)
        self._vocab_size = len(self._llm.get_tokenizer())

    def trials(self, work: Work, _: ExitStack) -> list[Trial]:
        prompts = partial(work.prompts, _rng, self._vocab_size)
        if not work.steps:
            return [Trial(lambda: seconds_for(self._llm, prompts(), 0))]
        cached = prompts()
        return [Trial(partial(seconds_for, self._llm, cached, work.steps), seconds_for(self._llm, cached, 0))]


class LlamaCpp:
    """With flash attention and without."""

    name = PEER

    def __init__(self, model: Path, threads: int) -> None:
        self._peer = Peer(str(model), threads)

    def trials(self, work: Work, held: ExitStack) -> list[Trial]:
        contexts = (self._peer.context(work.sequences, work.prompt_length + work.steps, on) for on in (True, False))
        return [self._trial(work, held.enter_context(context)) for context in contexts]

    def _trial(self, work: Work, context: Context) -> Trial:
        def seconds(start: int, each: Work, feeds: int) -> float:
            context.rewind(start)
            batches = [each.prompts(_rng, self._peer.vocab_size) for _ in range(feeds)]
            began = time.perf_counter()
            for batch in batches:
                context.feed(batch)
            return time.perf_counter() - began

        reading = partial(seconds, 0, work, 1)
        decoding = partial(seconds, work.prompt_length, Work(work.sequences, 1, 0), work.steps)
        return Trial(decoding, reading()) if work.steps else Trial(reading)


class LlamaBench:
    """Another build's `llama-bench`, which runs one sequence only. ik_llama.cpp's runs with repacking and without."""

    def __init__(self, program: Path, model: Path, threads: int) -> None:
        self._usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
        self._command = [str(program), "-m", str(model), "-t", str(threads), "-r", "1", "-o", "json"]
        is_fork = "--run-time-repack" in self._usage
        self.name, self._switch = ("ik_llama.cpp", "-rtr") if is_fork else ("llama-bench", "-fa")

    def trials(self, work: Work, _: ExitStack) -> list[Trial]:
        return [Trial(partial(self._seconds, work, value)) for value in "01" if work.sequences == 1]

    def _seconds(self, work: Work, switch: str) -> float:
        if not work.steps:
            test = f"-p {work.prompt_length} -n 0"
        elif "--n-depth" in self._usage:
            test = f"-p 0 -n {work.steps} -d {work.prompt_length}"
        else:
            test = f"-p 0 -n 0 -gp {work.prompt_length},{work.steps}"
        command = [*self._command, self._switch, switch, *test.split()]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{run.stderr[-2000:]}")
        return work.tokens_timed / json.loads(run.stdout[run.stdout.index("[\n") :])[0]["avg_ts"]


class Ideal:
    """An engine that wastes nothing. The limits are measured in every round, since a shared machine's drift."""

    name = LIMIT

    def __init__(self, costs: Costs, threads: int) -> None:
        self._costs, self._threads = costs, threads
        self.seen: list[limits.Limits] = []

    def trials(self, work: Work, _: ExitStack) -> list[Trial]:
        def seconds(timed: Work) -> float:
            self.seen.append(limits.measure(self._threads))
            return self._costs.least_seconds(timed, self.seen[-1])

        return [Trial(partial(seconds, work), seconds(Work(work.sequences, work.prompt_length, 0)))]


@dataclass(frozen=True)
class Result:
    rates: Rates
    prompt_rates: Rates


def race(contenders: Sequence[Contender], work: Work, rounds: int) -> Result:
    """They take turns, after a turn that warms them up. Each is credited with the median of its best set-up."""
    with ExitStack() as held:
        for contender in contenders:
            for trial in contender.trials(Work(1, 8, 2), held):
                trial.seconds()
        trials = [(contender.name, trial) for contender in contenders for trial in contender.trials(work, held)]
        turns = [[trial.seconds() for _, trial in trials] for _ in range(rounds)]
    result = Result({}, {})
    for (name, trial), seconds in zip(trials, zip(*turns, strict=True), strict=True):
        result.rates[name] = max(result.rates.get(name, 0), work.tokens_timed / statistics.median(seconds))
        if trial.prompt_seconds:
            rate = work.sequences * work.prompt_length / trial.prompt_seconds
            result.prompt_rates[name] = max(result.prompt_rates.get(name, 0), rate)
    return result
