"""The values that each of the engine's settings may take, alone and together."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from loadstone.backends.choice import device_fault
from loadstone.checks import FLAG, TEXT, Rule, is_number, is_whole, number, one_of, whole
from loadstone.cluster.home.settings import ADDRESS, key_fault

_LOCATION = Rule("a path or a hub id", lambda value: isinstance(value, str | os.PathLike))
_OBJECT = Rule(
    "a mapping of names to values", lambda value: isinstance(value, Mapping) and all(map(TEXT.holds, value))
).or_none()
_WORKERS = whole(1, 256)

RULES = {
    "model": _LOCATION,
    "tokenizer": _LOCATION.or_none(),
    "revision": TEXT.or_none(),
    "download_dir": _LOCATION.or_none(),
    "hf_overrides": _OBJECT,
    "chat_template": TEXT.or_none(),
    "trust_control_tokens": FLAG,
    "reasoning_parser": TEXT,
    "enable_lora": FLAG,
    "lora_modules": Rule(
        "a mapping of names to paths or hub ids",
        lambda value: _OBJECT.holds(value) and all(name and _LOCATION.holds(path) for name, path in value.items()),
    ).or_none(),
    "max_loras": whole(1).or_none(),
    "max_lora_rank": whole(1).or_none(),
    "generation_config": one_of("auto", "vllm"),
    "override_generation_config": _OBJECT,
    "seed": whole(-(2**63), 2**64 - 1).or_none(),
    "max_logprobs": whole(-1),
    "max_model_len": Rule(
        "a whole number of at least 2, or -1 for what fits",
        lambda value: is_whole(value) and (value > 1 or value == -1),
    ).or_none(),
    "max_num_seqs": whole(1, 4096),
    "max_num_batched_tokens": whole(1, 1 << 17),
    "enable_prefix_caching": FLAG,
    "kv_cache_memory_bytes": whole(1).or_none(),
    "memory_gb": Rule("a number above 0", lambda value: is_number(value) and value > 0).or_none(),
    "threads": whole(1, 1024).or_none(),
    "dtype": one_of("auto", "half", "float16", "bfloat16", "float", "float32"),
    "quantization": TEXT.or_none(),
    "deepspeed_fp_bits": whole(1, 16).or_none(),
    "trust_remote_code": FLAG,
    "tensor_parallel_size": _WORKERS,
    "pipeline_parallel_size": _WORKERS,
    "prefill_workers": _WORKERS.or_none(),
    "decode_workers": _WORKERS.or_none(),
    "prefill_tensor_parallel_size": _WORKERS.or_none(),
    "prefill_pipeline_parallel_size": _WORKERS.or_none(),
    "decode_tensor_parallel_size": _WORKERS.or_none(),
    "decode_pipeline_parallel_size": _WORKERS.or_none(),
    "topology": Rule("a path", lambda value: _LOCATION.holds(value) and value != "").or_none(),
    "ray_address": Rule("HOST:PORT, auto or local", lambda value: TEXT.holds(value) and value.strip() != "").or_none(),
    "cluster_address": ADDRESS.or_none(),
    "min_workers": whole(0, 256).or_none(),
    "discovery_timeout": number(0).or_none(),
    "speculative_config": _OBJECT,
    "gpu_memory_utilization": number(0, 1),
    "backend": one_of("auto", "native", "torch"),
    "device": TEXT,
    "gpu_layers": whole(0).or_none(),
    "cpu_offload_gb": number(0).or_none(),
    "enforce_eager": FLAG,
    "swap_space": number(0),
    "disable_log_stats": FLAG,
    "enable_chunked_prefill": FLAG,
    "kv_cache_dtype": TEXT,
    "load_format": one_of("auto", "safetensors", "pt", "gguf"),
    "tokenizer_mode": one_of("auto", "hf"),
}


def faults_in(values: Mapping[str, Any]) -> list[str]:
    found = [rule.fault(name, values[name]) for name, rule in RULES.items()]
    found.append(None if values["cluster_key"] is None else key_fault("cluster_key", values["cluster_key"]))
    return list(filter(None, found)) or list(_clashes(values))


def _clashes(values: Mapping[str, Any]) -> Iterator[str]:
    if fault := device_fault(values["backend"], values["device"]):
        yield fault
    key, ray_address, topology = values["cluster_key"], values["ray_address"], values["topology"]
    if key and ray_address:
        yield (
            "cluster_key makes a cluster of the machines that have it, and ray_address joins one that exists. "
            "Keep one. An existing cluster's token goes in RAY_AUTH_TOKEN."
        )
    elif ray_address or not (key or topology):
        for name in ("cluster_address", "min_workers", "discovery_timeout"):
            if values[name] is not None:
                fix = "Leave it out with ray_address" if ray_address else "Give cluster_key, or leave it out"
                yield f"{name} is for machines that run loadstone worker, and none can join. {fix}."
    elif topology and values["min_workers"] is not None:
        yield "min_workers does not apply with a topology, which names the workers to wait for. Leave it out."
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        if values[name] > 1 and values[f"prefill_{name}"] and values[f"decode_{name}"]:
            yield f"{name} applies to neither side, since prefill and decode each have their own. Leave it out."
