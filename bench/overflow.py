"""Decodes with a model that is 1.5 times its memory budget, and measures how fast the disk could feed it at best."""

import argparse
import ctypes
import mmap
import os
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import psutil

from loadstone import LLM, SamplingParams
from loadstone.checkpoint import StoredTensor
from loadstone.engine.in_process import fitted_settings, needs_of, plan_memory
from loadstone.engine.inspection import open_and_audit
from loadstone.engine.settings import EngineSettings
from loadstone.progress import no_progress

PROMPT = range(100, 164)
BLOCK = 4096


def forget(files: set[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(files: set[Path]) -> int:
    """Of the files, in the page cache."""
    total = 0
    for path in files:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapping:
            present = (ctypes.c_ubyte * -(-len(mapping) // mmap.PAGESIZE))()
            start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
            ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(len(mapping)), present)
            total += bytes(present).count(1) * mmap.PAGESIZE
    return total


def reading_speed(tensors: list[StoredTensor], direct: bool, threads: int, piece: int) -> float:
    """Bytes a second, for reading these and doing nothing with them."""
    files = {tensor.path for tensor in tensors}
    forget(files)
    descriptors = {path: os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0)) for path in files}
    reads = iter(
        [
            (descriptors[tensor.path], at, min(piece, -(-(tensor.offset + tensor.nbytes - at) // BLOCK) * BLOCK))
            for tensor in tensors
            for at in range(tensor.offset // BLOCK * BLOCK, tensor.offset + tensor.nbytes, piece)
        ]
    )

    def read(_: int) -> int:
        room = memoryview(mmap.mmap(-1, piece, mmap.MAP_PRIVATE))
        room.obj.madvise(mmap.MADV_HUGEPAGE)
        return sum(os.preadv(descriptor, [room[:count]], at) for descriptor, at, count in reads)

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        total, seconds = sum(pool.map(read, range(threads))), time.perf_counter() - start
    for descriptor in descriptors.values():
        os.close(descriptor)
    return total / seconds


def peak_memory() -> int:
    """Of this process, loading included."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def decode(settings: dict, tokens: int, turns: int, disk: Callable[[], float], files: set[Path]) -> dict:
    """In a process of its own, so that its memory can be told. The disk drifts, so it is timed around each turn."""
    process, llm = psutil.Process(), LLM(**settings, backend="native", speculative_config=None)

    def answer(prompt: range, count: int) -> list[int]:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        return llm.generate({"prompt_token_ids": list(prompt)}, params, use_tqdm=False)[0].outputs[0].token_ids

    found = {"ids": answer(PROMPT, tokens), "peak": peak_memory(), "cached": cached_bytes(files)}
    seconds, speeds = [], [disk()]
    for turn in range(turns):
        start, read = time.perf_counter(), process.io_counters().read_bytes
        found["ids"] += answer(PROMPT[turn : turn + 1], tokens)  # A prompt of one token is a step like the others.
        seconds.append((time.perf_counter() - start) / tokens)
        found["read"] = (process.io_counters().read_bytes - read) / tokens
        speeds.append(disk())
    around = [statistics.mean(pair) for pair in pairwise(speeds)]
    return found | {"seconds": seconds, "speeds": around}


def apart(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def bare_process(model: str) -> int:
    """The memory of Python, the libraries and the tokenizer, which the budget leaves out."""
    audited = open_and_audit(EngineSettings(model=model), no_progress)
    audited.tokenizer.encode("a")
    return psutil.Process().memory_info().rss


def spread(values: list[float], scale: float) -> str:
    return f"{statistics.median(values) * scale:.3g} ({min(values) * scale:.3g} to {max(values) * scale:.3g})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a dense model, on Linux; its file is dropped from the page cache")
    parser.add_argument("--ratio", type=float, default=1.5, help="the weights over the budget")
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--max-model-len", type=int, default=512)
    given = parser.parse_args()

    common = {"model": given.model, "max_model_len": given.max_model_len}
    model = open_and_audit(EngineSettings(**common), no_progress)
    weights = needs_of(model, EngineSettings(**common)).weights
    budget = weights / given.ratio
    short = common | {"memory_gb": budget / 1e9}
    overflow = plan_memory(model, fitted_settings(model, EngineSettings(**short, speculative_config=None))).overflow
    tensors = [matrix.in_file() for matrix in overflow.layers]
    files = {tensor.path for tensor in tensors}

    whole = apart(decode, common, given.tokens, given.turns, float, files)
    ways = [(True, threads, piece << 20) for threads, piece in ((2, 8), (4, 2), (4, 8), (8, 2))] + [(False, 2, 2 << 20)]
    best = max(ways, key=lambda way: max(reading_speed(tensors, *way) for _ in range(2)))
    forget(files)
    part = apart(decode, short, given.tokens, given.turns, partial(reading_speed, tensors, *best), files)
    own = part["peak"] - apart(bare_process, given.model)

    print(f"weights {weights / 1e6:.0f} MB, budget {budget / 1e6:.0f} MB")
    print(f"same tokens: {whole['ids'] == part['ids']}")
    print(f"peak memory beside Python and the tokenizer: {own / 1e6:.0f} MB, page cache {part['cached'] / 1e6:.0f} MB")
    print(f"read for each token: {part['read'] / 1e6:.0f} MB, planned {overflow.bytes_per_token / 1e6:.0f}")
    print(f"disk, GB/s: {spread(part['speeds'], 1e-9)} (direct: {best[0]}, {best[1]} threads, {best[2] >> 20} MB each)")
    print(f"a token, ms: {spread(part['seconds'], 1e3)}, and {spread(whole['seconds'], 1e3)} with all in memory")
    could_read = [seconds * speed for seconds, speed in zip(part["seconds"], part["speeds"], strict=True)]
    for name, count in (("what is read", overflow.bytes_per_token), ("the weights less the budget", weights - budget)):
        print(f"over the disk's time for {name}: {spread(could_read, 1 / count)}")
    return whole["ids"] != part["ids"]


if __name__ == "__main__":
    raise SystemExit(main())
