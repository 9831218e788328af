"""Speed beside llama.cpp, and memory, for GGUF files of any family. Linux only."""

import argparse
import multiprocessing
import re
from pathlib import Path

import numpy as np

from bench.contenders import OURS, PEER, LlamaCpp, Ours, race
from bench.speed import print_row
from bench.work import WORKS, Work, seconds_for
from loadstone import LLM
from loadstone.resources import usable_cores

TIMED = ("prefill", "decode", "streams16")
PROMPTS, ANSWER = (512, 4096), 16


def peak(model: Path, length: int) -> int:
    """The largest resident size of a process that answers one prompt."""
    seconds_for(LLM(model, backend="native"), Work(1, length, ANSWER).prompts(np.random.default_rng(0), 30000), ANSWER)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def print_speeds(models: list[Path], rounds: int) -> None:
    print_row(["file", *(f"{work}: {PEER}, {OURS}, ratio" for work in TIMED)], is_header=True)
    for model in models:
        contenders = [LlamaCpp(model, usable_cores()), Ours(model, usable_cores())]
        rates = (race(contenders, WORKS[work], rounds).rates for work in TIMED)
        print_row([model.stem, *(f"{it[PEER]:.1f}, {it[OURS]:.1f}, {it[OURS] / it[PEER]:.2f}" for it in rates)])
        del contenders  # Or two models are in memory at once.


def print_memory(models: list[Path]) -> None:
    print_row(["file", "its size, MB", *(f"peak after {length:,} tokens" for length in PROMPTS)], is_header=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for model in models:
            sizes = model.stat().st_size, *(pool.apply(peak, [model, length]) for length in PROMPTS)
            print_row([model.stem, *(f"{each / 1e6:,.0f}" for each in sizes)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if given.only != "memory":
        print_speeds(given.models, given.rounds)
    if given.only != "speed":
        print_memory(given.models)


if __name__ == "__main__":
    main()
