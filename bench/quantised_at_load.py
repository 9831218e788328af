"""Mean KL divergence from transformers in float32, for `--quantization` and for llama-quantize's file of that type.

Both run on our kernels, so only the rounding of the weights differs. It fails if ours is clearly the worse.
"""

import argparse
import tempfile
import time
from pathlib import Path

import llama_cpp

from bench.accuracy import loadstone_logits, mean_divergence, passages, reference_logits
from bench.converted import peer_quantise
from loadstone import LLM
from loadstone.convert import ConvertSettings, convert
from loadstone.engine.quantization import mix_asked_for
from loadstone.engine.settings import EngineSettings

TYPES = ["q8_0", "q6_k", "q5_k", "q5_1", "q5_0", "q4_k", "q4_1", "q4_0", "q3_k", "q2_k"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the hub id or folder of a float model; K types need rows of 256, 512, ...")
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--passages", type=int, default=4)
    given = parser.parse_args()

    texts = passages(given.model, given.passages)
    references, ratios = reference_logits(given.model, texts), []
    llama_cpp.llama_backend_init()
    print("| type | KL | llama-quantize's | ratio | seconds to load | llama-quantize's |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        floats = Path(folder, "floats.gguf")
        convert(ConvertSettings(EngineSettings(model=given.model), str(floats), type="F32"))
        for name in given.types:
            mix = mix_asked_for(EngineSettings(model=given.model, quantization=name))
            start = time.perf_counter()
            file = peer_quantise(floats, Path(folder, "quantised.gguf"), mix)
            middle = time.perf_counter()
            LLM(given.model, backend="native", quantization=name)
            seconds = f"{time.perf_counter() - middle:.1f} | {middle - start:.1f}"
            theirs = mean_divergence(references, loadstone_logits(file, texts))
            ours = mean_divergence(references, loadstone_logits(given.model, texts, quantization=name))
            ratios.append(ours / theirs)
            print(f"| {name} | {ours:.3g} | {theirs:.3g} | {ratios[-1]:.2f} | {seconds} |", flush=True)
    return max(ratios) > 1.02  # Equal weights differ by about 1%, as a GGUF orders some sums otherwise.


if __name__ == "__main__":
    raise SystemExit(main())
