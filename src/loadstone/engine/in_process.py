"""The whole model in this process: the memory that it needs, and its weights."""

import logging
import math
from collections.abc import Mapping

from loadstone.backends import native
from loadstone.checkpoint import printable
from loadstone.checkpoint.system_errors import reading_weights
from loadstone.cluster.lanes import Lane
from loadstone.engine.budget import plan_within, with_smaller_steps
from loadstone.engine.capacity import Needs, Plan, size
from loadstone.engine.demand import Demand
from loadstone.engine.executor import LocalExecutor, OneProcess
from loadstone.engine.inspection import Audited
from loadstone.engine.settings import EngineSettings
from loadstone.errors import CheckpointError, Problem
from loadstone.model.adapters import Changes
from loadstone.progress import Progress
from loadstone.resources import available_memory

logger = logging.getLogger(__name__)

_MORE_MEMORY = "Raise the process's limit (ulimit -v), set a small --kv-cache-memory-bytes, or use a smaller model."


def demand_of(model: Audited, settings: EngineSettings) -> Demand:
    return Demand(model.name, model.spec, model.tensors, settings, list(model.adapters.values()))


def needs_of(model: Audited, settings: EngineSettings) -> Needs:
    """In one process."""
    return demand_of(model, settings).whole()


def fitted_settings(model: Audited, settings: EngineSettings, set_aside: int = 0) -> EngineSettings:
    """Those to run with in one process, whose memory may call for smaller steps."""
    return with_smaller_steps(demand_of(model, settings), available_memory() - set_aside)


def plan_memory(model: Audited, settings: EngineSettings) -> Plan:
    return plan_within(demand_of(model, fitted_settings(model, settings)), available_memory())


class InProcess:
    def __init__(
        self,
        model: Audited,
        settings: EngineSettings,
        machine: native.Machine,
        adapters: Mapping[int, Changes],
        progress: Progress,
        set_aside: int = 0,
        draft_bytes: int = 0,
    ) -> None:
        """`draft_bytes` are all that a draft model takes. Of those, `set_aside` are promised to it but still free."""
        self.settings = settings = fitted_settings(model, settings, set_aside)
        demand = demand_of(model, settings)
        self.plan = plan = plan_within(demand, available_memory() - set_aside, draft_bytes)
        self._spec, self._limits, self._files = model.spec, demand.limits, model.files
        needs, capacity = plan.needs, plan.capacity
        pages = demand.pages(capacity)
        self._left_in_budget = plan.available - plan.most_bytes if settings.memory_gb else math.inf
        self._later_adapters: dict[int, int] = {}
        with reading_weights(model.name, _MORE_MEMORY):
            weights = native.Weights(model.tensors, machine, progress, plan.overflow)
            self._model = native.NativeModel(model.spec, weights, machine, list(pages), self._limits)
            for number, changes in adapters.items():
                self._model.add_adapter(number, changes, progress)
        executor = LocalExecutor(self._model)
        self.fleet, self.logits = OneProcess(Lane(executor, pages)), executor.logits
        logger.info(
            "Loaded %s: %s of weights, a context of %d tokens, on the CPU with %s kernels (threads: %d).",
            *(printable(model.name), size(needs.weights + (plan.overflow.weight_bytes if plan.overflow else 0))),
            *(capacity.max_model_len, machine.instruction_set, machine.threads),
        )

    def add_adapter(self, number: int, changes: Changes, name: str) -> None:
        working = native.adapter_working_bytes([changes], self._spec, self._limits)
        if (needed := native.adapter_bytes(changes) + working) > (available := available_memory()):
            cause = f"The adapter needs {size(needed)} of memory, but {size(available)} is available."
            raise CheckpointError(name, [Problem(cause, "Free some memory, or lower max_loras.")])
        if needed > (left := self._left_in_budget - sum(self._later_adapters.values())):
            cause = f"The adapter needs {size(needed)} of memory, but memory_gb leaves {size(int(left))}."
            fix = "Raise memory_gb, unload another adapter, or name this one in lora_modules, for which room is made."
            raise CheckpointError(name, [Problem(cause, fix)])
        if any(change.scales for change in changes.values()):  # DoRA's are found from the base's weights.
            self._files.require_unchanged()
        with reading_weights(name, _MORE_MEMORY):
            self._model.add_adapter(number, changes)
        self._later_adapters[number] = native.adapter_bytes(changes)

    def drop_adapter(self, number: int) -> None:
        self._model.drop_adapter(number)
        self._later_adapters.pop(number, None)
