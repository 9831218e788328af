"""`loadstone bench` against llama-server and against `loadstone serve` on one GGUF, and the same work through `LLM`."""

import argparse
import json
import statistics
import subprocess
import sys
import time

from bench.servers import loadstone_server, server
from loadstone import LLM, SamplingParams
from loadstone.load.settings import LoadSettings
from loadstone.load.workload import WARM_UP, jobs
from loadstone.resources import usable_cores

CLIENTS, CONTEXT = 16, 512
TIMES = [(name, which) for name in ("ttft_ms", "tpot_ms", "gap_ms") for which in ("median", "p99")]


def through(url: str, requests: int) -> list[float]:
    command = [sys.executable, "-m", "loadstone", "bench", url, "--clients", str(CLIENTS), "--requests", str(requests)]
    figures = json.loads(subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True).stdout)
    return [figures["output_tokens_per_second"], *(figures[name][which] for name, which in TIMES)]


def offline(model: str, requests: int) -> list[float]:
    llm = LLM(model, backend="native", max_model_len=CONTEXT, max_num_seqs=CLIENTS)
    work = list(jobs(LoadSettings(url="", requests=requests)))
    params = [SamplingParams(temperature=0, max_tokens=job.max_tokens, ignore_eos=True) for job in work]
    llm.generate(WARM_UP.prompt, use_tqdm=False)
    began = time.perf_counter()
    results = llm.generate([job.prompt for job in work], params, use_tqdm=False)
    return [sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - began)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-server", help="that program, built for this processor")
    parser.add_argument("--requests", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    rows: dict[str, list[list[float]]] = {}
    for _ in range(args.rounds):
        if args.llama_server:
            flags = ["-m", args.model, "-np", CLIENTS, "-c", CLIENTS * CONTEXT, "-t", usable_cores()]
            with server(args.llama_server, *map(str, flags)) as url:
                rows.setdefault("llama-server", []).append(through(url, args.requests))
        with loadstone_server(args.model, "--max-model-len", str(CONTEXT)) as url:
            rows.setdefault("`loadstone serve`", []).append(through(url, args.requests))
        rows.setdefault("`LLM.generate`", []).append(offline(args.model, args.requests))
    print("| | tokens/s |", " | ".join(map(" ".join, TIMES)), "|")
    for name, rounds in rows.items():
        print(f"| {name} |", " | ".join(f"{statistics.median(each):.1f}" for each in zip(*rounds, strict=True)), "|")


if __name__ == "__main__":
    main()
