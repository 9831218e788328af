"""Gives what `loadstone convert` writes to llama.cpp, and compares its answers and its own quantisation with ours."""

import argparse
import ctypes
import logging
import tempfile
from pathlib import Path

import gguf
import llama_cpp as c
import numpy as np
import torch
import transformers

from bench.accuracy import mean_divergence, passages
from loadstone import LLM
from loadstone.checkpoint.quantising.mixes import MIXES
from loadstone.convert.probes import mixed_texts
from tests import tiny
from tests.convert import cases

LENGTH = 70


def peer_logprobs(model: c.llama_model_p, prompt: list[int], answer: list[int]) -> np.ndarray:
    """Row i is the distribution of the answer's token i."""
    options = c.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 256, 1, 1
    options.flash_attn_type = c.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context, rows = c.llama_init_from_model(model, options), []

    def run(function: object, tokens: list[int]) -> None:
        array = (c.llama_token * len(tokens))(*tokens)
        if status := function(context, c.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama.cpp returned {status}")

    if c.llama_model_has_encoder(model):
        run(c.llama_encode, prompt)
        prompt = [c.llama_model_decoder_start_token(model)]
    for tokens in [prompt, *([token] for token in answer[:-1])]:
        run(c.llama_decode, tokens)
        size = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))
        rows.append(np.ctypeslib.as_array(c.llama_get_logits_ith(context, -1), (size,)).copy())
    c.llama_free(context)
    return torch.tensor(np.array(rows)).log_softmax(-1).numpy()


def peer_tokens(model: c.llama_model_p, text: str) -> list[int]:
    data = text.encode()
    tokens = (c.llama_token * (4 * len(data) + 8))()
    return tokens[: c.llama_tokenize(c.llama_model_get_vocab(model), data, len(data), tokens, len(tokens), True, True)]


def compare_answers(name: str, source: str | Path, net: torch.nn.Module, folder: Path) -> None:
    path = cases.converted(source, folder / "model.gguf", "F32", overwrite=True)
    if not (model := c.llama_model_load_from_file(bytes(path), c.llama_model_default_params())):
        raise SystemExit(f"llama.cpp cannot load {name}")
    prompt, answer = (tiny.prompt(length, seed=1)["prompt_token_ids"] for length in (LENGTH, 30))
    theirs = np.abs(peer_logprobs(model, prompt, answer) - tiny.answer_logprobs(net, prompt, answer)).max()
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(source), mixed_texts()
    alike = sum(peer_tokens(model, text) == tokenizer.encode(text) for text in texts)
    c.llama_model_free(model)
    ours = tiny.worst_error(LLM(path, backend="native", max_model_len=256, threads=1), net, LENGTH)
    print(f"| {name} | {ours:.2g} | {theirs:.2g} | {alike} of {len(texts)} |", flush=True)


def reference(source: str | Path) -> torch.nn.Module:
    seq2seq = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return auto.from_pretrained(source, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)


def answers(models: list[str], folder: Path) -> None:
    print("Largest difference in log-probability from transformers, on an F32 GGUF.\n")
    print("| model | Loadstone | llama.cpp | texts that llama.cpp tokenises alike |\n|---|---|---|---|")
    for source in models:
        compare_answers(source, source, reference(source), folder)
    for name in [] if models else cases.WITH_GGUF_FORM:
        net = cases.network(name)
        compare_answers(name, tiny.save_folder(net, folder / name), net, folder)


def peer_quantise(source: Path, target: Path, mix: str) -> Path:
    options = c.llama_model_quantize_default_params()
    options.ftype = MIXES[mix].file_type
    if c.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp cannot quantise to {mix}")
    return target


def mixes(source: str, count: int, folder: Path) -> None:
    exact, texts, net = (
        cases.converted(source, folder / "exact.gguf", "F32"),
        passages(source, count),
        reference(source),
    )
    references = [net(torch.tensor([text])).logits[0] for text in texts]
    values = {tensor.name: tensor.data for tensor in gguf.GGUFReader(exact).tensors}

    def measured(path: Path) -> tuple[dict[str, int], float, float]:
        tensors = gguf.GGUFReader(path).tensors
        misses = (gguf.quants.dequantize(each.data, each.tensor_type) - values[each.name] for each in tensors)
        error = sum(np.square(miss).sum(dtype=np.float64) for miss in misses) ** 0.5
        # Decoded and run in float32, so that no rounding of activations hides that of the weights.
        decoded = reference(cases.converted(path, folder / "decoded", overwrite=True, tokenizer=source))
        divergence = mean_divergence(references, (decoded(torch.tensor([text])).logits[0].numpy() for text in texts))
        return {each.name: each.tensor_type for each in tensors}, error, divergence

    print("| mix | same types | weights' error, ours over theirs | KL, ours | KL, theirs |\n|---|---|---|---|---|")
    for mix in (name for name in MIXES if name.startswith("Q")):
        types, error, divergence = measured(cases.converted(source, folder / "ours.gguf", mix, overwrite=True))
        peer_types, peer_error, peer_divergence = measured(peer_quantise(exact, folder / "theirs.gguf", mix))
        row = f"| {mix} | {types == peer_types} | {error / peer_error:.3f} | {divergence:.3g} | {peer_divergence:.3g} |"
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="hub ids or folders (default: a tiny model of each kind)")
    parser.add_argument("--mixes", metavar="MODEL", help="compare each quantised mix of it with llama.cpp's")
    parser.add_argument("--passages", type=int, default=4)
    arguments = parser.parse_args()
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    c.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.mixes:
            mixes(arguments.mixes, arguments.passages, Path(folder))
        else:
            answers(arguments.models, Path(folder))


if __name__ == "__main__":
    main()
