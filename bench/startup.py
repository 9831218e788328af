"""Seconds from process start to the first token, and peak resident memory, with the page cache warm."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from loadstone.resources import usable_cores

QUESTION = "Why is the sky blue?"
PEER_PROGRAM = """
import sys, llama_cpp
path, question, threads = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
chat = [{"role": "user", "content": question}]
for chunk in model.create_chat_completion(chat, temperature=0, max_tokens=16, stream=True):
    print(chunk["choices"][0]["delta"].get("content") or "", end="", flush=True)
"""


def measure(command: list[str], bytecode: str) -> tuple[float, int]:
    """A command's first run leaves its modules compiled in the folder `bytecode`, as an installation would."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    start, nothing = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=nothing, stdout=subprocess.PIPE, stderr=nothing, env=environment)
    first = process.stdout.read(1)
    seconds = time.perf_counter() - start
    process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status or not first:
        raise SystemExit(f"{command[:4]} failed or printed nothing")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file with a chat template")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    ours = ["-m", "loadstone", "run", arguments.model, QUESTION, "--temperature", "0", "--max-tokens", "16"]
    ours.append("--backend=native")
    commands = {"llama.cpp": ["-c", PEER_PROGRAM, arguments.model, QUESTION, str(usable_cores())], "Loadstone": ours}
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as bytecode:
        for _ in range(1 + arguments.rounds):
            for name, command in commands.items():
                runs[name].append(measure([sys.executable, *command], bytecode))

    print(f"The file has {Path(arguments.model).stat().st_size / 1e6:.0f} MB.\n")
    print("| engine | first token, s | range, s | peak memory, MB |\n|---|---|---|---|")
    for name, (_warming, *timed) in runs.items():
        seconds, peaks = zip(*timed, strict=True)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"| {name} | {statistics.median(seconds):.2f} | {spread} | {max(peaks) / 1e6:.0f} |")


if __name__ == "__main__":
    main()
