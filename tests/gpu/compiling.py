"""Compiles the kernels that some code launches, for a GPU that need not be there. The interpreter must be off."""

import contextlib
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

SHARED_MEMORY = 99 << 10
"""What a block may have on sm_86, sm_89 and sm_120, which is the least among the cards that Triton supports."""


class _Driver:
    def __init__(self, capability):
        self._capability = capability

    def get_current_device(self):
        return self._capability  # Triton keeps its kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)


@contextlib.contextmanager
def compiling_for(capability):
    """Gives the compiled kernels by their hashes. Nothing is launched, so tensors may be on the meta device."""
    compiled, run = {}, JITFunction.run

    def only_compile(function, *arguments, grid, warmup, **options):
        assert callable(grid) or (all(grid) and max(grid[1:], default=1) < 1 << 16), f"CUDA refuses the grid {grid}"
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        assert kernel.metadata.shared <= SHARED_MEMORY, f"{kernel.name} needs {kernel.metadata.shared} shared bytes"
        compiled[kernel.hash] = kernel
        return kernel

    driver.set_active(_Driver(capability))
    with mock.patch.object(JITFunction, "run", only_compile):
        yield compiled


@contextlib.contextmanager
def kernels_needed():
    """Gives each kernel's name and what it is specialised for, as Triton would compile them. That is far quicker."""
    needed = set()
    driver.set_active(_Driver(90))
    with mock.patch.object(JITFunction, "_do_compile", lambda kernel, key, *_: needed.add((repr(kernel), key))):
        yield needed
