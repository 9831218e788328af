"""A layer in a 7B model's shape on the meta device, which has shapes but no values, and so refuses to be waited for.

As a program, it prints the kernels that Triton would have to compile for requests, after the rehearsal.
"""

import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from loadstone.backends.torch import rehearsal
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.model import TorchModel
from loadstone.backends.torch.weights import Weights
from loadstone.checkpoint import Tensor, open_checkpoint
from loadstone.checkpoint.encodings import BLOCKS
from loadstone.checkpoint.views import computed
from loadstone.families import describe
from loadstone.model.stage import as_stage
from loadstone.model.step import Piece, Step, StepLimits, pages_for

LIMITS = StepLimits(4096, 256)
SIZES = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "moe_intermediate_size": 768,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
}
OWN_SIZES = {
    "qwen3_5_moe_text": {
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "shared_expert_intermediate_size": 512,
    },
    "gemma4_text": {
        "head_dim": 256,
        "global_head_dim": 512,
        "per_layer_config": None,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
    },
    "gpt_oss": {"head_dim": 64, "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 32},
}


@dataclass(frozen=True)
class _Header(Tensor):
    number: int
    """Or those of one shape would count as tied."""

    def stored_rows(self, start, stop):
        raise AssertionError("the meta device reads nothing")


def rehearsed(folder, encoding, dtype, flavour):
    """`folder` has a model of few layers."""
    family = json.loads(Path(folder, "config.json").read_text())["model_type"]
    checkpoint = open_checkpoint(folder, overrides=SIZES | OWN_SIZES.get(family, {}))
    stage, block = as_stage(describe(checkpoint).spec), BLOCKS[encoding]

    def tensor(number, shape):
        if len(shape) == 1:
            return computed(str(number), shape, lambda: np.ones(shape, np.float32))
        return _Header(str(number), shape, encoding, math.prod(shape) // block.values * block.nbytes, number)

    tensors = {weight: tensor(number, weight.shape) for number, weight in enumerate(stage.weights)}
    weights = Weights(stage, tensors, Device(torch.device("meta"), dtype, flavour))
    model = TorchModel(stage, weights, rehearsal.ScratchPages(stage, weights.device.place).counts, LIMITS)
    for step in rehearsal.of_every_kind(stage, LIMITS):
        model.run(step)
    return model


def random_steps(count, rng, groups=1):
    """Up to three chunks of prompts, and some sequences that decode, at any positions."""
    for _ in range(count):
        lengths = [int(2 ** rng.uniform(0, 10)) for _ in range(rng.integers(4))]
        lengths += [1] * (int(2 ** rng.uniform(0, 7.9)) - bool(lengths))
        starts = (int(2 ** rng.uniform(0, 14)) - 1 for _ in lengths)
        spans = zip(lengths, starts, strict=True)
        yield Step(tuple(Piece((0,) * n, at, ((0,) * pages_for(at + n),) * groups, 1) for n, at in spans))


def compiled_late(folder, encoding, dtype):
    from tests.gpu.compiling import kernels_needed

    with kernels_needed() as needed:
        model = rehearsed(folder, encoding, getattr(torch, dtype), "triton")
        before = set(needed)
        for step in random_steps(50, np.random.default_rng(0), len(model._stage.cache_groups)):
            model.run(step)
    assert before, "no kernel was launched"
    return [name for name, _ in needed - before]


if __name__ == "__main__":
    for case in sys.argv[1:]:
        for name in compiled_late(*case.rsplit(":", 2)):
            print(case, name)
