"""A worker's model on its device, in one formation.

Steps and moves of pages take turns, and each leaves the device idle. NCCL's kernels wait for their peers, so two
groups at work on one GPU could wait for each other for ever.
"""

import contextlib
import gc
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from loadstone.backends.native.collectives import RankLost
from loadstone.backends.states import LOGITS
from loadstone.backends.torch import memory
from loadstone.backends.torch.cache import page_bytes
from loadstone.backends.torch.collectives import Group
from loadstone.backends.torch.device import Device, is_out_of_memory
from loadstone.backends.torch.flavour import first_line
from loadstone.backends.torch.model import TorchModel
from loadstone.backends.torch.sampling import DeviceSampler
from loadstone.backends.torch.weights import Weights
from loadstone.cluster.devices.courier import PairCourier
from loadstone.cluster.devices.shortage import room_for
from loadstone.cluster.placement import Usage
from loadstone.cluster.threads import start_thread
from loadstone.cluster.wire.messages import Load
from loadstone.cluster.wire.wiring import Wiring
from loadstone.cluster.worker.peers import Halted, Peers
from loadstone.cluster.worker.running import OutOfRoom, States
from loadstone.errors import SettingsError
from loadstone.model.adapters import Changes
from loadstone.model.regions import Region
from loadstone.model.stage import StageSpec
from loadstone.model.step import Step
from loadstone.sampling.draw import Answer, Ask

logger = logging.getLogger(__name__)

_SECONDS_TO_LET_GO = 60
_WAYS_ROUND = "--enforce-eager, or LOADSTONE_GPU_KERNELS=torch on that node"
_DEVICE_FAILED = f"%s has failed (%s), so the worker ends. If this comes again, see nvidia-smi, or try {_WAYS_ROUND}."


@dataclass(frozen=True)
class Held:
    stage: StageSpec
    weights: Weights
    graphs: bool


class TorchRunner:
    lost_rank = None

    def __init__(
        self,
        device: Device,
        address: str,
        wiring: Wiring,
        peers: Peers,
        held: Callable[[], Held],
        earlier: threading.Event | None,
        leave: Callable[[], None],
    ) -> None:
        """`earlier` is the `gone` of the runner before. `leave` ends the process."""
        self.gone = threading.Event()
        """Set once it has been halted, and holds nothing on the device."""
        self.couriers: dict[int, PairCourier] = {}
        self._device, self._address, self._wiring, self._peers = device, address, wiring, peers
        self._held, self._earlier, self._leave = held, earlier, leave
        self._turn, self._halting, self._is_halted = threading.Lock(), threading.Lock(), False
        self._groups: list[Group] = []
        self._ranks: Group | None = None
        self._model: TorchModel | None = None

    def connect(self) -> None:
        """Stages first, and then pairs by their numbers: one order for all workers, so none waits in a circle."""
        if self._earlier:
            self._earlier.wait()
        ranks, own, links = self._wiring.ranks, self._wiring.number, self._peers.links
        if len(ranks) > 1:
            lines = {rank: links[peer] for rank, peer in enumerate(ranks) if peer != own}
            self._ranks = stage = self._enrolled(Group(self._device, self._address, ranks.index(own), lines))
            stage.form()
        for peer in sorted(self._wiring.paired):
            sends = peer in self._wiring.customers
            pair = self._enrolled(Group(self._device, self._address, int(not sends), {int(sends): links[peer]}))
            pair.form(as_pair=True)
            self.couriers[peer] = PairCourier(pair, self._in_turn, lambda: self._opened.pages)

    def rehearse(self, order: Load) -> Usage | None:
        self._limits, held = order.limits, self._held()
        with self._in_turn():
            if self._ranks:  # A new rank checks its kernels with sums, in which those that have done so must join.
                vote = torch.tensor([[float(not held.weights.are_kernels_checked)]], device=self._device.place)
                held.weights.are_kernels_checked = not self._ranks.sum(vote).item()
        if not self._device.is_gpu:
            return None
        estimate = memory.working_bytes(held.stage, order.limits, self._device)
        with self._setting_up(), room_for("the model", estimate, self._device, is_exact=False):
            free, working = memory.measured_working_bytes(
                held.stage, held.weights, order.limits, held.graphs, self._ranks
            )
        return Usage(free, working)

    def open(self, pages: Sequence[int]) -> None:
        held, device = self._held(), self._device
        cache = sum(count * page_bytes(group) for count, group in zip(pages, held.stage.cache_groups, strict=True))
        with self._setting_up(), room_for("the cache", cache, device):
            self._model = TorchModel(
                held.stage, held.weights, pages, self._limits, graphs=held.graphs, collectives=self._ranks
            )
            self._model.warm_up()
            self._sampler = DeviceSampler(device)
            if self._wiring.samples:
                self._sampler.warm_up(held.stage.vocab_size)

    def states(self, step: Step, taken: States) -> States:
        with self._in_turn():
            given = self._run(step, taken)
            return {name: x.contiguous().cpu().numpy() for name, x in given.items()} if self._wiring.downstream else {}

    def answers(self, step: Step, taken: States, asks: Sequence[Ask]) -> list[Answer]:
        with self._in_turn():
            return self._sampler.answers(self._run(step, taken)[LOGITS], asks)

    def export_pages(self, region: Region, pages: Sequence[int]) -> NDArray[np.uint8]:
        with self._in_turn():
            return self._opened.export_pages(region, pages)

    def import_pages(self, region: Region, pages: Sequence[int], values: NDArray[np.uint8]) -> None:
        with self._in_turn():
            self._opened.import_pages(region, pages, values)

    def add_adapter(self, number: int, changes: Changes) -> None:
        with self._in_turn(), room_for("the adapter", memory.adapter_bytes(changes, self._device), self._device):
            self._opened.add_adapter(number, changes)

    def drop_adapter(self, number: int) -> None:
        self._opened.drop_adapter(number)

    def halt(self) -> None:
        with self._halting:
            was_halted, self._is_halted = self._is_halted, True
        if not was_halted:
            start_thread("let-go", self._let_go)

    @property
    def _opened(self) -> TorchModel:
        if (model := self._model) is None:
            raise Halted
        return model

    def _enrolled(self, group: Group) -> Group:
        with self._halting:
            if not self._is_halted:
                self._groups.append(group)
                return group
        group.abort()
        raise Halted

    def _run(self, step: Step, taken: States) -> dict[str, torch.Tensor]:
        if (given := self._opened.run_stage(step, taken)) is None:
            raise Halted
        return given

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        with self._turn:
            if self._is_halted:
                raise Halted
            try:
                self._device.enter()
                yield
                if self._device.is_gpu:
                    torch.cuda.current_stream(self._device.place).synchronize()
            except (RuntimeError, RankLost) as error:
                if is_out_of_memory(error):
                    raise OutOfRoom from None
                if fault := _lasting_fault(self._device):
                    logger.error(_DEVICE_FAILED, self._device.name, fault)
                    self._leave()
                if fault or self._is_halted:  # As when a sum is aborted while a graph is captured.
                    raise Halted from None
                raise

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        """A rank cannot go on without a graph that the others have."""
        try:
            with self._in_turn():
                yield
        except torch.AcceleratorError as error:
            raise SettingsError(f"{self._device.name} reports: {first_line(error)}. Try {_WAYS_ROUND}.") from None

    def _let_go(self) -> None:
        """An abort frees the step that waits, which frees the model's graphs, for which the abort in turn waits."""
        self._device.enter()
        if model := self._model:
            model.set_interrupted(True)
        del model
        aborts = [start_thread("abort", group.abort) for group in self._groups]
        last_resort = threading.Timer(_SECONDS_TO_LET_GO, self._give_up)
        last_resort.daemon = True
        if aborts:
            last_resort.start()
        with self._turn:
            self._model = None
        if self._device.is_gpu:
            gc.collect()
        for abort in aborts:
            abort.join(1)
            while abort.is_alive():
                gc.collect()  # An error's traceback may have held the model until now.
                abort.join(1)
        self._groups, self._ranks, self.couriers = [], None, {}  # Freeing them takes a while, so it is done here.
        last_resort.cancel()
        if self._earlier:
            self._earlier.wait()
        self.gone.set()

    def _give_up(self) -> None:
        logger.error("The device is still held by workers that have parted, so this one ends, to be started anew.")
        self._leave()


def _lasting_fault(device: Device) -> str | None:
    """After some errors CUDA fails every call of the process. This does not wait, since a sum may be stuck."""
    try:
        if device.is_gpu:
            torch.cuda.current_stream(device.place).query()
    except RuntimeError as error:
        return first_line(error)
    return None
