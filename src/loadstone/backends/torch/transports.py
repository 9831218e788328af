"""NCCL between GPUs, and Gloo between all other devices, each on one address and with a way to give up."""

import ipaddress
import os
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any, Protocol

import psutil
import torch
from torch import distributed
from torch.cuda import nccl

from loadstone.backends.torch.device import Device
from loadstone.backends.torch.meeting import Meeting

Operation = Callable[[Any], Any]
"""Takes one of torch's process groups, and gives its Work or None."""

# A lost member is found by heartbeats. One that is only slow, as when it compiles, must not count.
_PATIENCE = timedelta(days=1)
_NCCL_ENVIRONMENT = {
    # Or torch's own threads end the process, weights and all, when another member dies.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # Or they go on asking the store.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    # Or at a broken connection they sleep for a minute, and hold up the step and the next group.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    # A graph cannot be captured round a wait.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # NCCL's service for diagnosis would listen at port 28028.
    "NCCL_RAS_ENABLE": "0",
    # All buffers are then made when the group forms, before the cache takes what memory is left.
    "NCCL_RUNTIME_CONNECT": "0",
}


class Transport(Protocol):
    def open(self, meeting: Meeting, rank: int, size: int) -> None: ...

    def run(self, operation: Operation) -> None:
        """Whatever is done with its tensors afterwards sees its result. Raises RuntimeError if it fails."""

    def abort(self) -> None:
        """Ends an operation that is under way. Any thread may call this."""


def transport_name(device: Device) -> str:
    """Devices can be in one group only if this is the same for all."""
    if not (device.is_gpu and distributed.is_nccl_available()):
        return "Gloo"
    return f"{'RCCL' if torch.version.hip else 'NCCL'} {'.'.join(map(str, nccl.version()[:2]))}"


def nccl_environment(address: str) -> dict[str, str]:
    """Across machines, an interface that the user has named stands, since it may be a faster one."""
    own = ipaddress.ip_address(address)
    interfaces = psutil.net_if_addrs().items()
    named = [name for name, each in interfaces if any(_is_address(it.address, own) for it in each)]
    if "NCCL_SOCKET_IFNAME" in os.environ and not own.is_loopback:
        return _NCCL_ENVIRONMENT
    if not named:
        raise RuntimeError(f"no interface has the address {address}, so NCCL_SOCKET_IFNAME must name one")
    family = "AF_INET" if own.version == 4 else "AF_INET6"
    return _NCCL_ENVIRONMENT | {"NCCL_SOCKET_IFNAME": f"={named[0]}", "NCCL_SOCKET_FAMILY": family}


def _is_address(text: str, own: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    return text == str(own) or (own.is_loopback and own.version == 4 and text == "127.0.0.1")


class Nccl:
    """Operations are only enqueued on the current stream, so a graph can capture them."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._group: Any = None

    def open(self, meeting: Meeting, rank: int, size: int) -> None:
        os.environ.update(nccl_environment(self._address))
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = _PATIENCE
        self._group = distributed.ProcessGroupNCCL(meeting, rank, size, options)

    def run(self, operation: Operation) -> None:
        _finish(operation(self._group))

    def abort(self) -> None:
        """Kernels stop at once, but this returns only when every graph that holds one has been freed."""
        if self._group is not None:
            self._group.abort()


class Gloo:
    """It cannot be told to give up, so a thread that can be left behind does all the waiting."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._group: Any = None
        self._jobs: queue.SimpleQueue[tuple[Operation, futures.Future[None]] | None] = queue.SimpleQueue()
        self._aborted: futures.Future[None] = futures.Future()
        threading.Thread(target=self._work, name="loadstone-gloo", daemon=True).start()

    def open(self, meeting: Meeting, rank: int, size: int) -> None:
        def make(_: None) -> None:
            gloo = distributed.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=self._address, lazy_init=False)]
            options._timeout, options._threads = _PATIENCE, 1
            self._group = gloo(meeting, rank, size, options)

        self.run(make)

    def run(self, operation: Operation) -> None:
        done: futures.Future[None] = futures.Future()
        self._jobs.put((operation, done))
        futures.wait([done, self._aborted], return_when=futures.FIRST_COMPLETED)
        if not done.done():
            raise RuntimeError("the group was aborted")
        done.result()

    def abort(self) -> None:
        self._aborted.set_result(None)
        self._jobs.put(None)

    def _work(self) -> None:
        for operation, done in iter(self._jobs.get, None):
            try:
                _finish(operation(self._group))
            except Exception as error:
                done.set_exception(RuntimeError(str(error)))  # Its own traceback would keep the sockets open.
            else:
                done.set_result(None)
        self._group = None


def _finish(work: Any) -> None:
    if work is not None:
        work.wait()
