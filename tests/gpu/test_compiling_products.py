"""The kernels of products and experts compile for real cards, to the instructions that they are written for."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.gpu.hardware import ON_GPU

KINDS = {
    "Q6_K": "bfloat16",
    "IQ4_XS": "float16",
    "IQ3_S": "bfloat16",
    "INT3_G16_BF16": "float32",
    "F8_E4M3_G128_F32": "bfloat16",
}
"""With Q4_K and floats, they take every branch of the decoder."""


@pytest.mark.skipif(ON_GPU, reason="the other tests compile them for this card")
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile(capability):
    command = [sys.executable, "-m", "tests.gpu.test_compiling_products", str(capability)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def compile_all(capability):
    import numpy as np
    import torch

    from loadstone.backends.torch.matrices import load_experts, load_matrix
    from loadstone.backends.torch.triton import experts, products
    from tests.gpu.compiling import compiling_for
    from tests.gpu.weights import Held

    place, size = torch.device("meta"), 3584

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=place)

    def tensor(encoding, order=None):
        return Held("weight", (size, size), encoding, 0, None, order)

    def multiply(encoding, dtype, tokens, *addends):
        """Gives the PTX of the kernel that reads the weights."""
        x = empty(tokens, size, dtype=dtype if dtype == torch.bfloat16 else torch.float32)
        with compiling_for(capability) as compiled:
            products.multiply(x, load_matrix([tensor(encoding)], place, dtype), *addends)
        (ptx,) = (kernel.asm["ptx"] for kernel in compiled.values() if kernel.name in ("_multiply", "_unpack"))
        return ptx

    for encoding in ("BF16", "Q4_K"):
        ptx = multiply(encoding, torch.bfloat16, 1)
        loop = re.search(r"(\$L__BB\w+):[^\n]*Loop Header.*?bra\S*\s+\1;", ptx, re.DOTALL)[0]
        assert "ld.global.v4" in loop, f"{encoding} is not read in vectors"
        assert not re.search(r"shared|bar\.|shfl", loop), f"{encoding}'s values move between threads"
    tiled = {multiply("Q4_K", torch.bfloat16, tokens) for tokens in (3, 16, 17, 64, 256)}
    tiled.add(multiply("Q4_K", torch.bfloat16, 200, empty(size), empty(200, size)))
    assert len(tiled) == 2, "another step must need no other kernel"
    for ptx in tiled:
        assert re.search(r"cp\.async\.cg.*0x10", ptx), "nothing is fetched ahead"
        assert re.search(r"mma.*f32\.bf16\.bf16", ptx), "the tensor cores are not used"
    assert "st.global.v4" in multiply("Q4_K", torch.bfloat16, 257)

    for encoding, name in KINDS.items():
        dtype = getattr(torch, name)
        assert ("mma" in multiply(encoding, dtype, 64)) == (dtype != torch.float32), "float32 alone must be exact"
        multiply(encoding, dtype, 1 if capability == 90 else 257)  # Without tensor cores, the cards' code is alike.

    reordered = tensor("INT4_G128_F16", np.arange(size, dtype=np.int32)[::-1].copy())
    with compiling_for(capability):
        for each in (reordered, tensor("BF16")):
            products.look_up(load_matrix([each], place, torch.float16), empty(3, dtype=torch.int32))
        stack = load_experts([reordered] * 3, [reordered] * 3, [tensor("BF16")] * 3, place, torch.float16)
        stack = replace(stack, rising_biases=empty(3, 2 * size), falling_biases=empty(3, size), scales=empty(6))
        for tokens in (1, 300):
            experts.mix(empty(tokens, size), empty(tokens, 6), stack, 2, True, 1, "silu")


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
