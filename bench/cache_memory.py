"""How much a process's resident memory grows for one long prompt, with each type of cache and with windows. Linux only.

The model has the cache of Gemma 3 1B. Its other sizes are tiny, so that little else is counted.
"""

import argparse
import mmap
import multiprocessing
import tempfile
from pathlib import Path

from loadstone import LLM, SamplingParams

LAYERS, WINDOW, FULL_EVERY = 26, 512, 6
HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 256}


def save_model(folder: Path, tokens: int, window: int) -> Path:
    from tests import tiny  # It imports torch, which the measured processes do without.

    kinds = ["sliding_attention" if (index + 1) % FULL_EVERY else "full_attention" for index in range(LAYERS)]
    settings = {"num_hidden_layers": LAYERS, "layer_types": kinds, "sliding_window": window, **HEADS}
    tiny.save_folder(tiny.network("gemma3_text", max_position_embeddings=tokens, **settings), folder)
    return folder


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def growth(folder: Path, tokens: int, dtype: str) -> int:
    llm = LLM(folder, backend="native", kv_cache_dtype=dtype)
    before = resident_bytes()
    prompt = [index % 251 for index in range(tokens - 1)]
    llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1), use_tqdm=False)
    return resident_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    tokens = parser.parse_args().tokens
    print("| window | float16, MB | int8, MB |\n|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as root,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        for name, window in [("none", tokens), (str(WINDOW), WINDOW)]:
            folder = save_model(Path(root, name), tokens, window)
            wide, narrow = (pool.apply(growth, (folder, tokens, dtype)) / 1e6 for dtype in ("float16", "int8"))
            print(f"| {name} | {wide:.0f} | {narrow:.0f} |", flush=True)


if __name__ == "__main__":
    main()
