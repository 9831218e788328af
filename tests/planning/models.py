"""Models that are only a config.json, and machines that are only described."""

import json

from loadstone.engine.settings import EngineSettings
from loadstone.planning.description import read_machines
from loadstone.planning.subject import open_subject

WIDTH, INNER, LAYERS, HEADS, KV_HEADS, VOCAB = 1024, 4096, 4, 8, 2, 256
LLAMA = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCAB,
    "max_position_embeddings": 2048,
    "torch_dtype": "bfloat16",
}
T5 = {
    "model_type": "t5",
    "d_model": 512,
    "d_ff": 1024,
    "d_kv": 64,
    "num_heads": 8,
    "num_layers": 2,
    "vocab_size": VOCAB,
}
T5 |= {"decoder_start_token_id": 0, "dtype": "float32"}
EXPERTS = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
WINDOWED = LLAMA | {"model_type": "mistral", "sliding_window": 16}
RECURRENT = LLAMA | {"model_type": "qwen3_5_text", "linear_num_key_heads": 4, "linear_num_value_heads": 8}
SHARING = LLAMA | {"model_type": "gemma4_text", "num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCAB}
SHARING |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
SINKS = EXPERTS | {"model_type": "gpt_oss"}

MACHINE = {"name": "box", "cores": 1, "memory_gb": 8, "memory_gb_per_second": 1, "gflops": 20}
FAST = {"network_gbit_per_second": 100, "network_latency_ms": 0.001}
SLOW = {"network_gbit_per_second": 0.0001, "network_latency_ms": 500}


def write_config(folder, config=LLAMA):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def subject(folder, config=LLAMA, encoding=None, **settings):
    return open_subject(EngineSettings(model=write_config(folder, config), **settings), encoding)


def write_machines(folder, *machines):
    path = folder / "machines.yml"
    path.write_text(json.dumps({"version": 1, "machines": [MACHINE | FAST | each for each in machines]}))
    return path


def described(folder, *machines):
    return read_machines(write_machines(folder, *machines))
