"""One flag for each field of EngineSettings, in vLLM's spelling."""

from collections.abc import Mapping
from typing import Any

from loadstone.backends.choice import DEVICES
from loadstone.cli.cluster_flags import CLUSTER_FLAGS
from loadstone.cli.command import Flag, Operand, flags_in, given_among
from loadstone.cli.speculation_flags import SPECULATION_FLAGS, gather_speculation
from loadstone.cli.values import (
    adapters,
    by_name,
    byte_count,
    chat_template,
    context_length,
    json_object,
    number,
    token_count,
    whole_number,
)
from loadstone.engine.settings import STEPS_ON_A_GPU, EngineSettings

MODEL = Operand("model", "a folder, a GGUF file or a hub id")

_NO_EFFECT = "has no effect, and says so"


def _step_size(name: str) -> str:
    return f"default: {getattr(EngineSettings, name)}, or {STEPS_ON_A_GPU[name]} on a GPU"


MODEL_SECTIONS = {
    "model": [
        Flag("--tokenizer", "MODEL", "take the tokenizer and chat template from here"),
        Flag("--revision", "NAME", "the branch, tag or commit on the hub"),
        Flag("--download-dir", "FOLDER", "where downloads are kept (default: the Hugging Face cache)"),
        Flag("--hf-overrides", "JSON", "replace entries of the model's config", json_object),
        Flag("--chat-template", "TEMPLATE", "a Jinja template: a file, or its text", chat_template),
        Flag("--trust-control-tokens", None, "let control tokens in user and tool messages act as such (default: no)"),
        Flag("--generation-config", "auto|vllm", "sampling defaults: the model's (auto, the default) or neutral ones"),
        Flag("--override-generation-config", "JSON", "replace some of those defaults", json_object),
        Flag("--seed", "N", "make sampling repeatable", whole_number),
        Flag(
            "--max-logprobs",
            "N",
            f"most log-probabilities per token (default: {EngineSettings.max_logprobs})",
            whole_number,
        ),
    ],
    "memory and speed": [
        Flag(
            "--max-model-len",
            "N",
            "the context in tokens: 1k is 1000, 1K is 1024, auto or -1 is what fits (default: the model's)",
            context_length,
        ),
        Flag("--max-num-seqs", "N", f"most answers at once ({_step_size('max_num_seqs')})", whole_number),
        Flag(
            "--max-num-batched-tokens",
            "N",
            f"most tokens in one step ({_step_size('max_num_batched_tokens')})",
            token_count,
        ),
        Flag("--enable-prefix-caching", None, "reuse the work on prompts that start alike (default: yes)"),
        Flag("--kv-cache-memory-bytes", "SIZE", "most memory for the cache, such as 500M or 2G", byte_count),
        Flag("--kv-cache-dtype", "TYPE", "the cache's type: auto is float16, and q8_0 or fp8 is 8 bits"),
        Flag(
            "--memory-gb",
            "X",
            "most memory to use; weights beyond it are read as needed (default: what is free)",
            number,
        ),
        Flag("--quantization", "TYPE", "quantise float weights as they load, such as q8_0, q6_k or q4_k", short="-q"),
        Flag("--deepspeed-fp-bits", "N", "the width for --quantization deepspeedfp", whole_number),
        Flag("--threads", "N", "CPU threads, of each worker if there are any (default: all cores)", whole_number),
    ],
    "the GPU": [
        Flag("--device", "NAME", f"{DEVICES} (default: auto, the first GPU that works, else the CPU)"),
        Flag("--backend", "auto|native|torch", "what computes (default: torch on a GPU, native kernels on the CPU)"),
        Flag("--dtype", "TYPE", "float16, bfloat16 or float32 (default: auto, by the card and the checkpoint)"),
        Flag(
            "--gpu-memory-utilization",
            "X",
            f"the share of the GPU's memory to use (default: {EngineSettings.gpu_memory_utilization})",
            number,
            aliases=["--device-memory-utilization"],
        ),
        Flag("--gpu-layers", "N", "most layers on the GPU; 0 is the CPU (default: all that fit)", whole_number),
        Flag(
            "--cpu-offload-gb", "X", "most GiB of weights to run on the CPU if they do not fit (default: any)", number
        ),
        Flag("--enforce-eager", None, "capture no CUDA graphs"),
    ],
    "speculation": SPECULATION_FLAGS,
    "several processes and machines": CLUSTER_FLAGS,
}
VLLM_FLAGS = [
    Flag("--trust-remote-code", None, _NO_EFFECT),
    Flag("--swap-space", "X", _NO_EFFECT, number),
    Flag("--disable-log-stats", None, "no statistics are logged"),
    Flag("--enable-chunked-prefill", None, "long prompts are always read in chunks"),
    Flag("--load-format", "auto", "the format is known from the files"),
    Flag("--tokenizer-mode", "auto", "the tokenizer is known from the files"),
]
ENGINE_SECTIONS = {**MODEL_SECTIONS, "accepted for vLLM's command lines": VLLM_FLAGS}

# Only a server's requests can choose an adapter, or get reasoning apart.
ADAPTER_FLAGS = [
    Flag(
        "--lora-modules",
        "NAME=PATH",
        "LoRA adapters; a request gives NAME as its model",
        adapters,
        many=True,
        join=by_name,
    ),
    Flag("--enable-lora", None, "as in vLLM; --lora-modules does not need it"),
    Flag("--max-loras", "N", "how many adapters that were loaded on first use are kept", whole_number),
    Flag("--max-lora-rank", "N", "the highest rank that an adapter may have", whole_number),
]
REASONING_FLAG = Flag("--reasoning-parser", "NAME", "how the model marks reasoning (default: auto, from the template)")


def engine_settings(given: Mapping[str, Any]) -> EngineSettings:
    chosen = given_among([*flags_in(ENGINE_SECTIONS), *ADAPTER_FLAGS], given)
    gather_speculation(chosen)
    return EngineSettings(model=given[MODEL.key], **chosen)
