"""Speed on a GPU, beside the card's own limits, transformers and our targets. It writes its own models."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.gpu_models import write_folder, write_quantised
from bench.limits import Limits
from bench.shapes import SHAPES
from bench.work import Costs, Prompts, Work, seconds_for
from loadstone import LLM
from loadstone.backends.choice import choose_device
from loadstone.cli.console import show_log
from loadstone.errors import LoadstoneError

MIX = "Q4_K_M"
DECODING_TARGETS, PROMPT_TARGET, STREAMS_TARGET = {"BF16": 0.7, MIX: 0.5}, 0.5, 5


@dataclass(frozen=True)
class Sizes:
    decode: Work
    prompt: Work
    streams: Work
    copied_bytes: int
    """Many times what the card's caches hold."""
    matrix_side: int


FULL = Sizes(Work(1, 32, 256), Work(1, 4096, 0), Work(64, 128, 255), 1 << 30, 8192)
TINY = Sizes(Work(1, 8, 4), Work(1, 64, 0), Work(64, 4, 3), 1 << 20, 128)


@dataclass(frozen=True)
class Bench:
    device: str
    sizes: Sizes
    vocab_size: int
    rounds: int

    def limits(self) -> tuple[str, Limits]:
        import torch

        device = choose_device("torch", self.device, "auto")
        device.enter()

        def rates(amount: int, operation: Callable[[], Any]) -> list[float]:
            def rate(times: int = 20) -> float:
                start = time.perf_counter()
                for _ in range(times):
                    result = operation()
                result.view(-1)[0].item()  # Waits for the device.
                return amount * times / (time.perf_counter() - start)

            return [rate() for _ in range(1 + self.rounds)][1:]

        source, target = torch.rand(2, self.sizes.copied_bytes // 4, device=device.place)
        side = self.sizes.matrix_side
        left, right = torch.randn(2, side, side, dtype=device.dtype, device=device.place)  # Zeros would run faster.
        copies = rates(2 * source.nbytes, lambda: target.copy_(source))
        products = rates(2 * side**3, lambda: left @ right.T)
        limits = Limits(statistics.median(copies), statistics.median(products), max(copies))
        return f"{device.name}, {device.dtype}, {device.flavour} kernels, torch {torch.__version__}", limits

    def ours(self, model: Path) -> tuple[float, float, float]:
        """Seconds for one stream's steps, for a prompt, and for many streams with their prompts."""
        show_log(dated=True)
        sizes = self.sizes
        context = 2 * sizes.prompt.prompt_length
        llm = LLM(model, backend="torch", device=self.device, speculative_config=None, max_model_len=context)
        return (
            self._median(sizes.decode, partial(seconds_for, llm)),
            self._median(sizes.prompt, partial(seconds_for, llm)),
            self._median(sizes.streams, partial(seconds_for, llm, with_prompts=True)),
        )

    def transformers(self, folder: Path) -> float:
        """Seconds for the many streams, as one batch."""
        import torch
        from transformers import AutoModelForCausalLM

        device = choose_device("torch", self.device, "auto")
        device.enter()
        net = AutoModelForCausalLM.from_pretrained(folder, dtype=device.dtype).to(device.place)
        net.generation_config.eos_token_id = None

        def seconds(prompts: Prompts, steps: int) -> float:
            start, ids = time.perf_counter(), torch.tensor(prompts, device=device.place)
            made = net.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps + 1, do_sample=False)
            assert made.cpu().shape[1] == ids.shape[1] + steps + 1
            return time.perf_counter() - start

        return self._median(self.sizes.streams, seconds)

    def _median(self, work: Work, seconds: Callable[[Prompts, int], float]) -> float:
        """After one round to warm up. Each has new prompts, so that none is found in a cache."""
        rng = np.random.default_rng(work.prompt_length)
        times = [seconds(work.prompts(rng, self.vocab_size), work.steps) for _ in range(1 + self.rounds)]
        return statistics.median(times[1:])


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, so that it has the whole card."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def rows(name: str, sizes: Sizes, costs: Costs, limits: Limits, seconds: Sequence[float], theirs: float) -> list[str]:
    def row(work: str, rate: float, share: float, target: float | None, form: str, of: str) -> str:
        verdict = "" if target is None else f"{form.format(target)}: {'met' if share >= target else 'missed'}"
        return f"| {name} | {work} | {rate:,.0f} | {form.format(share)} {of} | {verdict} |"

    decode, prompt, streams = sizes.decode, sizes.prompt, sizes.streams
    of_bandwidth = decode.steps * costs.bytes_read(decode) / limits.bytes_per_second / seconds[0]
    of_arithmetic = costs.prompt_operations(prompt) / limits.operations_per_second / seconds[1]
    tokens, target = streams.sequences * (streams.steps + 1), STREAMS_TARGET if name == "BF16" else None
    peer = f"transformers' {tokens / theirs:,.0f} in BF16"
    return [
        row("one stream", decode.steps / seconds[0], of_bandwidth, DECODING_TARGETS[name], "{:.0%}", "of bandwidth"),
        row(
            f"a prompt of {prompt.tokens_timed:,}",
            prompt.tokens_timed / seconds[1],
            of_arithmetic,
            PROMPT_TARGET,
            "{:.0%}",
            "of cuBLAS's rate",
        ),
        row(f"{streams.sequences} streams", tokens / seconds[2], theirs / seconds[2], target, "{:.1f} times", peer),
    ]


def measure(given: argparse.Namespace, folder: Path) -> None:
    shape, start = SHAPES[given.shape], time.monotonic()
    bench = Bench(given.device, TINY if given.shape == "tiny" else FULL, shape.vocab_size, given.rounds)
    device, limits = apart(bench.limits)
    print(f"{device}: {limits}", flush=True)
    floats, quantised = folder / "BF16", folder / f"{MIX}.gguf"
    costs = {floats: write_folder(floats, shape), quantised: write_quantised(quantised, shape, MIX)}
    theirs = apart(bench.transformers, floats)
    table = ["| weights | work | tokens/s | which is | target |", "|---|---|---|---|---|"]
    try:
        for model in costs:
            table += rows(model.stem, bench.sizes, costs[model], limits, apart(bench.ours, model), theirs)
    finally:
        print("", *table, f"\nThe {given.shape} shape, in {time.monotonic() - start:.0f} s.", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3, metavar="1..9")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="for the models, of 20 GB, while it runs")
    given = parser.parse_args()
    try:
        given.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            measure(given, Path(folder))
    except (LoadstoneError, OSError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
