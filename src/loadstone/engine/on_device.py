"""The whole model in this process, on a torch device, but for what only the CPU has room for."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from loadstone.backends import native
from loadstone.backends.native.experts import mixtures
from loadstone.backends.split import SplitModel
from loadstone.backends.torch import memory
from loadstone.backends.torch.device import Device, is_out_of_memory
from loadstone.backends.torch.flavour import first_line
from loadstone.backends.torch.model import TorchModel
from loadstone.backends.torch.precision import suited_to
from loadstone.backends.torch.weights import Weights
from loadstone.checkpoint import printable
from loadstone.checkpoint.messages import refusal
from loadstone.checkpoint.system_errors import reading_weights
from loadstone.engine.capacity import Plan, size, wanted_context
from loadstone.engine.demand import Demand
from loadstone.engine.device_budget import divide, plan_of
from loadstone.engine.device_executor import DeviceExecutor
from loadstone.engine.device_room import Room
from loadstone.engine.dividing import Division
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
_SHARE_AFTER_RUNNING_OUT = 1 / 16


class _Underestimated(Exception):
    pass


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
        if settings.threads and device.place.type == "cpu":
            torch.set_num_threads(settings.threads)
        self._files, self._asked, margin = model.files, demand_of(model, settings), 0
        while True:  # Each try leaves more to the CPU, or less to the cache, until one fits or is refused.
            self._room = Room.on(device, draft_bytes, margin)
            self._demand, self._division = divide(self._asked, self._room)
            self.settings = self._demand.settings
            self.plan, _ = plan_of(self._demand, self._division, self._room)  # What it refuses need not be read.
            try:
                with reading_weights(model.name, _MORE_MEMORY), _faults_explained(device):
                    self._model, executor = self._load(machine, adapters, progress)
                break
            except _Underestimated:
                margin = self._room.margin
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                margin += max(margin, int(self._room.total * _SHARE_AFTER_RUNNING_OUT))
            logger.warning("%s had too little memory. Trying again, with %s more set aside.", device.name, size(margin))
        self.fleet, self.logits = OneProcess(executor.lane(self._demand.pages(self.plan.capacity))), executor.logits

    def add_adapter(self, number: int, changes: Changes, name: str) -> None:
        if any(change.scales for change in changes.values()):  # DoRA's are found from the base's weights.
            self._files.require_unchanged()
        try:
            with reading_weights(name, _MORE_MEMORY):
                return self._model.add_adapter(number, changes)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Only here, as that error holds what was loaded of the adapter.
        needed, free = memory.adapter_bytes(changes, self._device), self._device.free_memory()
        cause = f"The adapter needs {size(needed)} on {self._device.name}, but {size(free)} is free."
        fix = "Lower gpu_memory_utilization or max_loras, or name it in lora_modules, for which room is made."
        raise refusal(name, cause, fix)

    def drop_adapter(self, number: int) -> None:
        self._model.drop_adapter(number)

    def _load(
        self, machine: native.Machine, adapters: Mapping[int, Changes], progress: Progress
    ) -> tuple[TorchModel | SplitModel, DeviceExecutor]:
        demand, division, graphs = self._demand, self._division, not self.settings.enforce_eager
        front, back, limits = division.front, division.back, demand.limits
        on_host = mixtures(
            division.experts, native.Weights(division.expert_tensors, machine, progress), machine, limits
        )
        elsewhere = {body.router.weight: each for body, each in zip(division.experts, on_host, strict=True)}
        weights = Weights(back.spec, back.tensors, self._device, progress, elsewhere)
        measured = self._measured(weights, adapters, graphs)
        self.plan, shortage = plan_of(demand, measured, self._room)
        pages = demand.pages(self.plan.capacity)
        rest = TorchModel(back.spec, weights, pages, limits, graphs=graphs)
        rest.warm_up()
        model: TorchModel | SplitModel = rest
        if front:
            first = native.NativeModel(front.spec, front.tensors, machine, list(pages), limits, progress)
            model = SplitModel(first, rest, (front, back))
        for number, changes in adapters.items():
            model.add_adapter(number, changes, progress)
        executor = DeviceExecutor(model)
        executor.warm_up(demand.spec.vocab_size)
        self._log(rest.has_graphs, shortage)
        return model, executor

    def _measured(self, weights: Weights, adapters: Mapping[int, Changes], graphs: bool) -> Division:
        """With a GPU's peak in place of the estimate."""
        division, room, limits = self._division, self._room, self._demand.limits
        if not self._device.is_gpu:
            return division
        back, estimate, context = division.back, division.on_device, wanted_context(division.on_device, self.settings)
        free, working = memory.measured_working_bytes(back.spec, weights, limits, graphs, context=context)
        later = sum(memory.adapter_bytes(back.adapted(changes), self._device) for changes in adapters.values())
        working += max(0, room.free - free + later - estimate.weights)  # Libraries and kernels have taken some too.
        excess = working - estimate.working
        if excess <= 0 and room.margin:
            return division
        measured = replace(division, on_device=replace(estimate, working=working))
        if excess > 0 and not room.holds(measured, self.settings):
            self._room = replace(room, margin=room.margin + excess)
            demand, other = divide(self._asked, self._room)
            if (demand.limits, other.described) != (limits, division.described):
                raise _Underestimated
        return measured

    def _log(self, has_graphs: bool, shortage: str | None) -> None:
        capacity = self.plan.capacity
        logger.info(
            "Loaded %s: %s of weights, a context of %d tokens and a cache for %d, on %s%s.",
            *(printable(self._demand.name), size(self.plan.needs.weights), capacity.max_model_len),
            *(max(capacity.max_model_len, capacity.pages * PAGE_TOKENS), self._device.described),
            " and CUDA graphs" if has_graphs else "",
        )
        _warn(self._division, self.plan, shortage)


def foresee(demand: Demand, device: Device, draft_bytes: int = 0) -> tuple[Device, Division, Plan]:
    """What loading would come to, by the estimate. It logs what runs where."""
    room = Room.on(suited_to(demand.tensors.values(), device, demand.settings.dtype), draft_bytes)
    demand, division = divide(demand, room)
    plan, shortage = plan_of(demand, division, room)
    logger.info("The model runs on %s.", room.device.described)
    _warn(division, plan, shortage)
    return room.device, division, plan


def _warn(division: Division, plan: Plan, shortage: str | None) -> None:
    if division.described:
        logger.warning(
            "The CPU runs %s, which is slower: %s of weights.", division.described, size(division.on_host.weights)
        )
    if shortage:
        logger.warning("%s, so the context is %d tokens.", shortage, plan.capacity.max_model_len)


@contextlib.contextmanager
def _faults_explained(device: Device) -> Iterator[None]:
    try:
        yield
    except torch.AcceleratorError as error:
        if is_out_of_memory(error):
            raise
        raise SettingsError(
            f"{device.name} failed while the model was loaded ({first_line(error)}). Try again with "
            "--enforce-eager, or with LOADSTONE_GPU_KERNELS=torch in the environment, or use --device cpu."
        ) from error
