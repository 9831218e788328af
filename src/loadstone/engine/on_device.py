"""The whole model in this process, on a torch device, but for what only the CPU has room for."""

import contextlib
import gc
import logging
import traceback
from collections.abc import Iterator, Mapping

import torch

from loadstone.backends import native
from loadstone.backends.native.experts import mixtures
from loadstone.backends.split import SplitModel
from loadstone.backends.torch import memory
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.model import TorchModel
from loadstone.backends.torch.precision import suited_to
from loadstone.backends.torch.weights import Weights
from loadstone.checkpoint import printable
from loadstone.checkpoint.messages import refusal
from loadstone.checkpoint.system_errors import reading_weights
from loadstone.engine.capacity import NoRoomError, size
from loadstone.engine.device_budget import divide, plan_of
from loadstone.engine.device_executor import DeviceExecutor
from loadstone.engine.device_refusals import device_is_short
from loadstone.engine.device_room import Room, taken
from loadstone.engine.executor import OneProcess
from loadstone.engine.in_process import demand_of
from loadstone.engine.inspection import Audited
from loadstone.engine.settings import EngineSettings
from loadstone.errors import SettingsError
from loadstone.model.adapters import Changes
from loadstone.model.step import PAGE_TOKENS
from loadstone.progress import Progress

logger = logging.getLogger(__name__)

_MORE_MEMORY = "Free some of the machine's own memory, or use a smaller model."


class OnDevice:
    def __init__(
        self,
        model: Audited,
        settings: EngineSettings,
        device: Device,
        machine: native.Machine,
        adapters: Mapping[int, Changes],
        progress: Progress,
        draft_bytes: int = 0,
    ) -> None:
        """`draft_bytes` are what a draft model has of the same device."""
        self._device = device = suited_to(model.tensors.values(), device, settings.dtype)
        gc.collect()  # An engine that was dropped may still hold the device's memory, in a cycle.
        self._room = room = Room.on(device, draft_bytes)
        self._demand, self._division = divide(demand_of(model, settings), room)
        self.settings, self._files = self._demand.settings, model.files
        self.plan, _ = plan_of(self._demand, self._division, room)  # What it refuses need not be read.
        try:
            with reading_weights(model.name, _MORE_MEMORY), _faults_explained(device):
                self._model = self._load(machine, adapters, progress)
        except (torch.OutOfMemoryError, NoRoomError) as error:
            traceback.clear_frames(error.__traceback__)  # They hold all that was loaded.
            raise (error if isinstance(error, NoRoomError) else self._ran_out()) from None
        self._files.require_unchanged()
        executor = DeviceExecutor(self._model)
        self.fleet, self.logits = OneProcess(executor.lane(self._demand.pages(self.plan.capacity))), executor.logits

    def add_adapter(self, number: int, changes: Changes, name: str) -> None:
        if any(change.scales for change in changes.values()):  # DoRA's are found from the base's weights.
            self._files.require_unchanged()
        try:
            with reading_weights(name, _MORE_MEMORY):
                self._model.add_adapter(number, changes)
        except torch.OutOfMemoryError:
            needed, free = memory.adapter_bytes(changes, self._device), self._device.free_memory()
            cause = f"The adapter needs {size(needed)} on {self._device.name}, but {size(free)} is free."
            fix = "Lower gpu_memory_utilization or max_loras, or name it in lora_modules, for which room is made."
            raise refusal(name, cause, fix) from None

    def drop_adapter(self, number: int) -> None:
        self._model.drop_adapter(number)

    def _load(
        self, machine: native.Machine, adapters: Mapping[int, Changes], progress: Progress
    ) -> TorchModel | SplitModel:
        demand, division, graphs = self._demand, self._division, not self.settings.enforce_eager
        front, back, limits = division.front, division.back, demand.limits
        on_host = mixtures(
            division.experts, native.Weights(division.expert_tensors, machine, progress), machine, limits
        )
        elsewhere = {body.router.weight: each for body, each in zip(division.experts, on_host, strict=True)}
        weights = Weights(back.spec, back.tensors, self._device, progress, elsewhere)
        self.plan, shortage = plan_of(demand, division, self._room, self._unforeseen(weights, adapters, graphs))
        pages = demand.pages(self.plan.capacity)
        rest = TorchModel(back.spec, weights, pages, limits, graphs=graphs)
        rest.warm_up()
        model: TorchModel | SplitModel = rest
        if front:
            first = native.NativeModel(front.spec, front.tensors, machine, list(pages), limits, progress)
            model = SplitModel(first, rest, (front, back))
        for number, changes in adapters.items():
            model.add_adapter(number, changes, progress)
        self._log(machine, rest.has_graphs, shortage)
        return model

    def _unforeseen(self, weights: Weights, adapters: Mapping[int, Changes], graphs: bool) -> int:
        """What is measured to be needed beside the cache, less the estimate. Only a GPU's peak can be measured."""
        if not self._device.is_gpu:
            return 0
        back, estimate = self._division.back, self._division.on_device
        free, working = memory.measured_working_bytes(back.spec, weights, self._demand.limits, graphs)
        later = sum(memory.adapter_bytes(back.adapted(changes), self._device) for changes in adapters.values())
        held = max(self._room.free - free + later, estimate.weights)  # Other programs may have let go of some.
        return held + working - estimate.weights - estimate.working

    def _ran_out(self) -> NoRoomError:
        """Either another program has taken memory since it was counted, or the estimate was too low."""
        gc.collect()
        room, needs = Room.on(self._device, self._room.draft), self._division.on_device
        short = room.budget(self.settings) - taken(needs, self.settings)
        return device_is_short(self._demand, room, self._division, short + needs.working // 2 if short >= 0 else 0)

    def _log(self, machine: native.Machine, has_graphs: bool, shortage: str | None) -> None:
        device, division, capacity = self._device, self._division, self.plan.capacity
        if shortage:
            logger.warning("%s, so the context is %d tokens.", shortage, capacity.max_model_len)
        logger.info(
            "Loaded %s: %s of weights, a context of %d tokens and a cache for %d, on %s in %s, with %s%s.",
            *(printable(self._demand.name), size(self.plan.needs.weights), capacity.max_model_len),
            *(max(capacity.max_model_len, capacity.pages * PAGE_TOKENS), device.name),
            str(device.dtype).removeprefix("torch."),
            "Triton's kernels" if device.flavour == "triton" else "plain torch",
            " and CUDA graphs" if has_graphs else "",
        )
        if division.described:
            logger.warning(
                "The CPU runs %s, which is slower: %s of weights, with %s kernels on %d threads.",
                *(division.described, size(division.on_host.weights), machine.instruction_set, machine.threads),
            )


@contextlib.contextmanager
def _faults_explained(device: Device) -> Iterator[None]:
    try:
        yield
    except torch.AcceleratorError as error:
        raise SettingsError(
            f"{device.name} failed while the model was loaded ({str(error).splitlines()[0]}). Try again with "
            "--enforce-eager, or with LOADSTONE_GPU_KERNELS=torch in the environment, or use --device cpu."
        ) from error
