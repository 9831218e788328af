"""Greedy decoding of a float32 model, beside transformers and CTranslate2 on the same cores.

python -m bench.float32 google/flan-t5-base
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import ctranslate2
import torch
import transformers

from loadstone import LLM, SamplingParams
from loadstone.resources import usable_cores

PROMPT = "translate English to German: The tide rises twice a day, because the Moon pulls on the oceans."
TOKENS = 64

Generate = Callable[[int], list[int]]
"""Gives exactly so many new tokens."""


def loadstone(model: str, prompt: list[int]) -> Generate:
    llm = LLM(model, backend="native", enable_prefix_caching=False)

    def generate(count: int) -> list[int]:
        params = SamplingParams(temperature=0, max_tokens=count, min_tokens=count)
        return llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0].token_ids

    return generate


def in_transformers(model: str, prompt: list[int], has_encoder: bool) -> Generate:
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    net, ids = auto.from_pretrained(model, dtype=torch.float32), torch.tensor([prompt])

    def generate(count: int) -> list[int]:
        lengths = {"max_new_tokens": count, "min_new_tokens": count}
        with torch.inference_mode():
            return net.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)[
                0, -count:
            ].tolist()

    return generate


def in_ctranslate2(model: str, prompt: list[str], has_encoder: bool) -> Generate:
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(model).convert(folder, force=True)
        kind = ctranslate2.Translator if has_encoder else ctranslate2.Generator
        peer = kind(folder, device="cpu", compute_type="float32", intra_threads=usable_cores())
    to_ids = transformers.AutoTokenizer.from_pretrained(model).convert_tokens_to_ids

    def generate(count: int) -> list[int]:
        if has_encoder:
            lengths = {"min_decoding_length": count, "max_decoding_length": count}
            return to_ids(peer.translate_batch([prompt], beam_size=1, **lengths)[0].hypotheses[0])
        options = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
        return peer.generate_batch([prompt], **options)[0].sequences_ids[0]

    return generate


def timed(generate: Generate, count: int) -> tuple[float, list[int]]:
    time.sleep(0.5)  # Lets the previous engine's threads go to sleep.
    start = time.perf_counter()
    tokens = generate(count)
    return time.perf_counter() - start, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    torch.set_num_threads(usable_cores())
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    prompt, has_encoder = (
        tokenizer.encode(PROMPT),
        transformers.AutoConfig.from_pretrained(given.model).is_encoder_decoder,
    )
    engines = {
        "Loadstone": loadstone(given.model, prompt),
        "transformers": in_transformers(given.model, prompt, has_encoder),
        "CTranslate2": in_ctranslate2(given.model, tokenizer.convert_ids_to_tokens(prompt), has_encoder),
    }
    answers = {name: generate(TOKENS + 1) for name, generate in engines.items()}
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(given.rounds):
        for name, generate in engines.items():
            (first, _), (whole, tokens) = timed(generate, 1), timed(generate, TOKENS + 1)
            rates[name].append((len(tokens) - 1) / (whole - first))
    ours = statistics.median(rates["Loadstone"])
    print("| engine | tokens/s | Loadstone's ratio | transformers' tokens |\n|---|---|---|---|")
    for name, each in rates.items():
        rate, same = statistics.median(each), answers[name] == answers["transformers"]
        print(f"| {name} | {rate:.1f} | {ours / rate:.2f} | {'yes' if same else 'no'} |")


if __name__ == "__main__":
    main()
