"""What a GPU adds to the CPU, made of torch's own hooks: graphs, and memory that is counted and runs out."""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from loadstone.backends.torch.device import Device
from loadstone.backends.torch.graphs import Camera

aten = torch.ops.aten
_NOT_IN_A_GRAPH = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount, aten.equal}
_FROM_THE_HOST = aten.lift_fresh


class _Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats the same kernels on the same memory, and none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket not in _NOT_IN_A_GRAPH, f"{operation} waits for the device"
        result = operation(*args, **kwargs or {})
        assert operation.overloadpacket is not _FROM_THE_HOST or result.ndim == 0, "a graph copies from the host"
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def launch(self, run):
        def recorded(*args, **kwargs):
            self.calls.append((run, args, kwargs, None))
            with _disable_current_modes():
                run(*args, **kwargs)

        return recorded

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def graphs(real=False):
    """Gives the list of replays, to which each adds itself."""
    replays, capture_really = [], Camera.capture

    def tape(camera, work):
        from triton.runtime.interpreter import InterpretedFunction

        with _Tape() as taped, mock.patch.object(InterpretedFunction, "run", taped.launch(InterpretedFunction.run)):
            work()
        return taped.replay

    def capture(camera, work):
        replay = (capture_really if real else tape)(camera, work)
        return lambda: replays.append(replay) or replay()

    pretended = {} if real else {"__init__": lambda *_: None, "works_on": staticmethod(lambda device: True)}
    with mock.patch.multiple(Camera, capture=capture, **pretended):
        yield replays


class Memory(TorchDispatchMode):
    """Counts the tensors that are made within it, for as long as they live."""

    def __init__(self, total=1 << 60):
        super().__init__()
        self.total, self.held, self.peak, self.others = total, 0, 0, 0
        self._known = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = {id(each.untyped_storage()) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if id(storage) not in given and storage not in self._known:
                if self.held + self.others + storage.nbytes() > self.total:
                    raise torch.OutOfMemoryError("CUDA out of memory.")
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def reset_peak(self, place=None):
        self.peak = self.held

    def _add(self, count):
        self.held += count
        self.peak = max(self.peak, self.held)


@contextlib.contextmanager
def gpu_with(total):
    """While models are loaded, the CPU passes for a GPU with this much memory, of which the driver needs none."""
    memory = Memory(total)
    cuda = {
        **dict.fromkeys(("set_device", "empty_cache", "synchronize"), lambda *_: None),
        "mem_get_info": lambda _: (total - memory.held - memory.others, total),
        "memory_reserved": lambda _: memory.held,
        "max_memory_reserved": lambda _: memory.peak,
        "reset_peak_memory_stats": memory.reset_peak,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(Device, "is_gpu", True),
        mock.patch.object(Camera, "works_on", staticmethod(lambda device: False)),
        mock.patch("loadstone.engine.allowance._LEFT_TO_THE_DRIVER", 0),
        mock.patch.multiple(
            "loadstone.backends.torch.memory", _FOR_KERNELS=6_000_000, _FOR_LIBRARIES=0, _FOR_OTHER_GRAPHS=0
        ),
        memory,
    ):
        yield memory
