"""Loads a model into this process: onto the device that was chosen, or else for the native back end."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loadstone.backends import native
from loadstone.backends.choice import choose_device
from loadstone.engine.capacity import NoRoomError
from loadstone.engine.in_process import InProcess
from loadstone.engine.inspection import Audited
from loadstone.engine.settings import EngineSettings
from loadstone.model.adapters import Changes
from loadstone.progress import Progress

if TYPE_CHECKING:
    from loadstone.backends.torch.device import Device
    from loadstone.engine.on_device import OnDevice

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Beside:
    """The bytes that a draft model takes."""

    on_host: int = 0
    still_free: int = 0
    """Of those: the system counts them only once they are used."""
    on_device: int = 0


def device_for(settings: EngineSettings) -> "Device | None":
    return choose_device(settings.backend, settings.device, settings.dtype, settings.gpu_layers)


def hold(
    model: Audited,
    settings: EngineSettings,
    device: "Device | None",
    machine: native.Machine,
    adapters: Mapping[int, Changes],
    progress: Progress,
    beside: Beside,
) -> "InProcess | OnDevice":
    if device:
        from loadstone.engine.on_device import OnDevice

        with unless_the_cpu_may_serve(settings):
            return OnDevice(model, settings, device, machine, adapters, progress, beside.on_device)
    return InProcess(model, settings, machine, adapters, progress, beside.still_free, beside.on_host)


@contextlib.contextmanager
def unless_the_cpu_may_serve(settings: EngineSettings) -> Iterator[None]:
    """A GPU that nobody asked for must not keep a model from running."""
    try:
        yield
    except NoRoomError as error:
        if any(map(settings.is_given, ("backend", "device", "gpu_layers", "cpu_offload_gb", "gpu_memory_utilization"))):
            raise
        logger.warning("The model runs on the CPU alone. %s", error.problems[0].cause)
