"""The attention, recurrence and row kernels compile for real cards, to the instructions they are written for."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile(capability):
    command = [sys.executable, "-m", "tests.gpu.test_compiling_attention", str(capability)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def compile_all(capability):
    import torch

    from loadstone.backends.torch.recurrent import Rule
    from loadstone.backends.torch.triton import attention, recurrence, rows, trial
    from loadstone.model.spec import CacheGroup, CacheSlot, Recurrence
    from tests.gpu.attending import poisoned_pages, reach_of
    from tests.gpu.compiling import compiling_for

    def empty(*shape):
        return torch.empty(shape, device="meta")

    def step(group, dtype, pieces=(40, 1), window=None, soft_cap=None, biases=None, shift=0, sinks=None):
        cache = poisoned_pages([group], 4, "meta").layer(CacheSlot(0, 0))
        reach = reach_of([(0, count, [0, 1], None) for count in pieces], "meta")
        reach = replace(reach, pages=reach.pages[shift:])
        tokens, size = sum(pieces), group.head_size
        keys, queries = empty(tokens, 2 * size), empty(tokens, 14 * size)
        attention.remember(keys, keys, cache, reach)
        attention.attend(queries, cache, reach, 0.1, window, soft_cap, biases, dtype, sinks)
        return queries

    def layer(pieces, **more):
        x = step(CacheGroup(1, 2, 128), torch.bfloat16, pieces, **more)
        rows.normalise(x, empty(x.shape[1]), None, 1e-6, False, torch.bfloat16)
        rows.rotate(x, empty(len(x), 2, 64), 128, False)
        rows.activate(x, x, "silu", torch.bfloat16)

    with compiling_for(capability) as compiled:
        layer((40, 1))
        code = {kernel.name: kernel.asm["ptx"] for kernel in compiled.values()}
        for pieces in [(1,), (16,), (9, 9, 8, 6), (1,) * 256]:
            layer(pieces, window=4096, shift=1)
        assert len(compiled) == len(code) == 7, "another step must need no other kernel"
        for name, ptx in code.items():
            assert re.search(r"ld\.global\.v4", ptx), f"{name} loads no vectors"
        for name in ("attend_runs", "attend_splits"):
            assert re.search(r"cp\.async\.cg.*0x10", code[name]), f"{name} does not fetch keys ahead"
            assert re.search(r"mma.*f32\.f16\.f16", code[name]), f"{name} does not use the tensor cores"

    with compiling_for(capability) as compiled:
        step(CacheGroup(1, 2, 24, dtype="int8"), torch.float16, soft_cap=30.0, biases=empty(14, 257), sinks=empty(14))
        trial._count[(1,)](empty(32).int(), 32)
        x = empty(3, 48)
        rows.normalise(x, empty(24), empty(24), 1e-6, True, torch.float32)
        rows.rotate(x, empty(3, 2, 3), 24, True)
        for activation in ("relu", "gelu", "gelu_tanh"):
            rows.activate(None, x, activation, torch.float32)
        rows.activate(x, x, "clamped_swiglu", torch.float32)
        rows.activate(x[:, :1], x, "sigmoid", torch.float32)

    with compiling_for(capability) as compiled:
        states = poisoned_pages([CacheGroup(1, 16, 128, 2, recurrence=Recurrence(3, 128, 4))], 3, "meta")
        for pieces in [(40, 1), (1,), (16,) * 16]:
            given = empty(sum(pieces), 10336).split([2048, 2048, 6144, 48, 48], 1)
            reach = reach_of([(0, count, [0, 1], None) for count in pieces], "meta")
            recurrence.recur(
                *given, Rule(empty(4, 16, 640), empty(48), empty(48)), states.states(CacheSlot(0, 0)), reach
            )
        assert len(compiled) == 2, "another step must need no other kernel"

    with compiling_for(capability) as compiled:
        step(CacheGroup(1, 2, 16), torch.float32)
        assert not any("mma." in kernel.asm["ptx"] for kernel in compiled.values()), "float32 must be exact"


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
