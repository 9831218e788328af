"""Sums and gathers across tensor-parallel ranks, and tensors from one process to another."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions

from loadstone.backends.native.collectives import RankLost
from loadstone.backends.torch.device import Device, is_out_of_memory
from loadstone.backends.torch.meeting import Line, Meeting
from loadstone.backends.torch.transports import Gloo, Nccl, Operation, Transport, transport_name
from loadstone.errors import SettingsError


class Group:
    """One member's end. All members do the same things in the same order, each from one thread at a time.

    Once it is aborted, or has raised RankLost, it is of no more use, but another can be formed beside it.
    """

    def __init__(self, device: Device, address: str, rank: int, lines: Mapping[int, Line]) -> None:
        """`address` is the only one at which it listens. `lines` lead to each other member."""
        self.rank, self._size, self._device = rank, len(lines) + 1, device
        self._name, self._meeting = transport_name(device), Meeting(list(lines.values()))
        self.can_be_captured = self._name != "Gloo"
        self._transport: Transport = Nccl(address) if self.can_be_captured else Gloo(address)
        self._place = device.place if self.can_be_captured else torch.device("cpu")
        self._forming, self._is_aborted = threading.Lock(), False

    def form(self, as_pair: bool = False) -> None:
        """For sums and gathers, or `as_pair` for sending. NCCL connects at the first use, so one is made here."""
        with self._forming, self._explaining_failure():
            self._require_unaborted()
            self._device.enter()
            self._transport.open(self._meeting, self.rank, self._size)
            probe = torch.ones((1, 1), device=self._device.place)
            if not as_pair:
                self.sum(probe)
            elif self.rank:
                self.receive(probe.shape, probe.dtype)
            else:
                self.send(probe)
            probe.item()  # Waits for the device.
            self._meeting.adjourn()

    def sum(self, x: Tensor) -> Tensor:
        """All members get the same bits."""
        total = x.to(self._place, memory_format=torch.contiguous_format, copy=True)
        if total.numel():
            self._run(lambda group: group.allreduce([total], _in_stream(AllreduceOptions)))
        return total.to(x.device)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """The members' columns, side by side."""
        return torch.cat(self._parts(x, widths), dim=1).to(x.device)

    def gather_on_first(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        parts = self._parts(x, widths)  # All get them in the time that the first needs to take them in.
        return None if self.rank else torch.cat(parts, dim=1).to(x.device)

    def send(self, x: Tensor) -> None:
        """To the second of a pair."""
        self._run(lambda group: group.send([x.to(self._place).contiguous()], 1, 0))

    def receive(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device=self._place)
        self._run(lambda group: group.recv([x], 0, 0))
        return x.to(self._device.place)

    def abort(self) -> None:
        """Any one thread may call this. It may wait: for graphs that hold a sum to be freed, or for `form` to fail."""
        was_aborted, self._is_aborted = self._is_aborted, True
        if not was_aborted:
            self._device.enter()
            self._transport.abort()
        with self._forming:
            pass

    def _parts(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """Each sends as many columns as the widest has."""
        own = torch.zeros((len(x), max(widths)), dtype=x.dtype, device=self._place)
        own[:, : x.shape[1]] = x
        parts = list(own.new_empty((self._size, *own.shape)))
        if own.numel():
            self._run(lambda group: group.allgather([parts], [own], _in_stream(AllgatherOptions)))
        return [part[:, :width] for part, width in zip(parts, widths, strict=True)]

    def _run(self, operation: Operation) -> None:
        self._require_unaborted()
        try:
            self._transport.run(operation)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise RankLost(str(error)) from None

    def _require_unaborted(self) -> None:
        if self._is_aborted:
            raise RankLost("the group was aborted")

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ConnectionError, RankLost) as error:
            if self._is_aborted or self._meeting.was_cut_short:
                raise RankLost(str(error)) from None
            fix = "The nodes must reach each other on any port."
            if self.can_be_captured:
                fix += " In Docker, pass --ipc=host. NCCL_DEBUG=INFO and NCCL_DEBUG_FILE=/tmp/nccl.%p.log tell more."
            cause = " ".join(str(error).split())[:600].rstrip(".")
            raise SettingsError(f"{self._name} could not join it to the other workers: {cause}. {fix}") from None


def _in_stream(kind: Callable[[], AllreduceOptions | AllgatherOptions]) -> AllreduceOptions | AllgatherOptions:
    """NCCL then runs on the current stream, and not on one of its own with an event at each end."""
    options = kind()
    options.asyncOp = False
    return options
