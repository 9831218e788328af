"""The share of decoding time that is spent outside the native forward pass, through `LLM.generate`.

    python bench/python_share.py MODEL.gguf

Sampling counts as outside, though part of it is native, and so does the benchmark's own clock. Prompt lookup is on, as
it is by default. Its guesses make a pass longer, so see `--no-speculation` too.
"""

import argparse
import statistics
import time

from loadstone import LLM, SamplingParams
from loadstone.backends.native import _kernels

TOPICS = ("the sea", "a lost dog", "bread", "the moon", "a train", "winter", "an old clock", "bees")
SAMPLERS = {
    "greedy": {"temperature": 0},
    "temperature 0.8, top-p 0.95": {"temperature": 0.8, "top_p": 0.95},
}


def time_passes() -> list[tuple[float, float]]:
    """The list gains the end of each pass, and its seconds by the kernels' own clock, which leaves out the binding."""
    passes, run = [], _kernels.Program.run

    def timed(program, *arguments):
        result = run(program, *arguments)
        passes.append((time.perf_counter(), program.seconds))
        return result

    _kernels.Program.run = timed
    return passes


def measure(llm: LLM, passes: list, streams: int, params: SamplingParams) -> tuple[float, float]:
    """Mean seconds for a step, and those of them outside the pass, from the end of the prompts' step."""
    prompts = [f"Story {n}. Once upon a time, a child asked about {TOPICS[n % len(TOPICS)]}" for n in range(streams)]
    passes.clear()
    llm.generate(prompts, params, use_tqdm=False)
    whole, steps = time.perf_counter() - passes[0][0], len(passes) - 1
    return whole / steps, (whole - sum(seconds for _, seconds in passes[1:])) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speculation", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()

    llm = LLM(given.model, backend="native", **({} if given.speculation else {"speculative_config": None}))
    passes = time_passes()
    print("| streams | sampling | step, ms | outside the pass, ms | share |\n|---|---|---|---|---|")
    for streams in (1, 16):
        for name, settings in SAMPLERS.items():
            params = SamplingParams(max_tokens=given.tokens, ignore_eos=True, **settings)
            rounds = [measure(llm, passes, streams, params) for _ in range(given.rounds)]
            step, outside = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {streams} | {name} | {step * 1e3:.2f} | {outside * 1e3:.3f} | {outside / step:.1%} |", flush=True)


if __name__ == "__main__":
    main()
