"""Models of real sizes without their weights, and nodes that do not exist."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from loadstone.checkpoint import Checkpoint
from loadstone.cluster.placing.placer import Offer
from loadstone.cluster.placing.probe import Blank, blank
from loadstone.cluster.placing.speeds import rated
from loadstone.engine.arranging import Arranger
from loadstone.engine.demand import Demand
from loadstone.engine.settings import EngineSettings
from loadstone.families import describe
from tests.cluster.harness import node

GB = 10**9
QWEN_1_5B = {
    "model_type": "qwen2",
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}
QWEN_3_5 = {"model_type": "qwen3_5_text", "vocab_size": 1024, "max_position_embeddings": 262144}


@dataclass(frozen=True)
class Distinct(Blank):
    number: int


@cache
def model(layers, is_recurrent=False):
    config = (QWEN_3_5 if is_recurrent else QWEN_1_5B) | {"num_hidden_layers": layers}
    spec = describe(Checkpoint("qwen", "hf", Path(), config, {}, {})).spec
    return spec, {weight: Distinct(**vars(blank(weight, "Q4_K")), number=n) for n, weight in enumerate(spec.weights)}


@cache
def demand(layers, **given):
    return Demand("qwen", *model(layers), EngineSettings(model="qwen", **given))


def arranger(layers=28, **given):
    sizes = {name: given[name] for name in ("max_model_len", "kv_cache_memory_bytes") if name in given}
    return Arranger(demand(layers, **sizes), cluster(**given))


def cluster(**given):
    return EngineSettings(model="qwen", ray_address="somewhere", **given).cluster


def offer(name, memory=16, speed=1, cores=4, **settings):
    return Offer(node(name, cores, **settings), int(memory * GB), rated(cores, speed * 30e9, speed * 120e9))


def sketch(placement):
    """For each lane, each stage's nodes and number of layers."""
    return [
        [("+".join(post.node.name for post in stage), len(stage[0].share.layers)) for stage in lane.stages]
        for lane in placement
    ]
