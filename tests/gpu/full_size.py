"""A layer in a 7B model's shape on the meta device, which has shapes but no values, and so refuses to be waited for.

As a program, it compiles that layer's kernels for a card, and prints how many there are before and after some steps.
"""

import math
import sys

import numpy as np
import torch

from loadstone.backends.torch.device import Device
from loadstone.backends.torch.model import TorchModel
from loadstone.backends.torch.weights import Weights
from loadstone.checkpoint import Tensor, open_checkpoint
from loadstone.checkpoint.encodings import BLOCKS
from loadstone.checkpoint.views import computed
from loadstone.families import describe
from loadstone.model.step import Piece, Step, StepLimits, pages_for

LIMITS = StepLimits(4096, 256)
SIZES = {
    **{"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4},
    **{"head_dim": 128, "vocab_size": 152064, "max_position_embeddings": 32768},
}


class _Header(Tensor):
    def stored_rows(self, start, stop):
        raise AssertionError("the meta device reads nothing")


def layer_of(folder, encoding):
    """`folder` has a model of one layer."""
    spec = describe(open_checkpoint(folder, overrides=SIZES)).spec

    def tensor(name, shape):
        if len(shape) == 1:
            return computed(name, shape, lambda: np.ones(shape, np.float32))
        block = BLOCKS[encoding]
        return type(name, (_Header,), {})(name, shape, encoding, math.prod(shape) // block.values * block.nbytes)

    return spec, {weight: tensor(weight.hf.name, weight.shape) for weight in spec.weights}


def loaded(spec, tensors, dtype, flavour):
    weights = Weights(spec, tensors, Device(torch.device("meta"), dtype, flavour))
    weights.are_kernels_checked = True
    return TorchModel(spec, weights, [1], LIMITS)


def random_steps(count, rng):
    for _ in range(count):
        lengths = [int(2 ** rng.uniform(0, 10)) for _ in range(rng.integers(4))] + [1] * int(2 ** rng.uniform(0, 7.9))
        starts = (int(2 ** rng.uniform(0, 14)) - 1 for _ in lengths)
        pieces = (Piece((0,) * n, at, ((0,) * pages_for(at + n),), 1) for n, at in zip(lengths, starts, strict=True))
        yield Step(tuple(pieces))


if __name__ == "__main__":
    from loadstone.backends.torch import rehearsal
    from loadstone.model.stage import as_stage
    from tests.gpu.compiling import compiling_for

    spec, tensors = layer_of(*sys.argv[1:3])
    model = loaded(spec, tensors, getattr(torch, sys.argv[3]), "triton")
    with compiling_for(int(sys.argv[4])) as compiled:
        model.pages = rehearsal.ScratchPages(as_stage(spec), model.device.place)
        model._bounds = model._bounds_with(model.pages.counts)
        for step in rehearsal.of_every_kind(as_stage(spec), LIMITS):
            model.run(step)
        model.rehearse_largest_step(32768)
        before = set(compiled)
        for step in random_steps(150, np.random.default_rng(0)):
            model.run(step)
        print(len(before), *sorted(kernel.name for key, kernel in compiled.items() if key not in before))
