"""Which of a machine's GPUs workers can use. They are opened only in a process that ends straight afterwards."""

import contextlib
import logging
import logging.handlers
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from loadstone.backends.cards import UnusableError, find_cards
from loadstone.backends.choice import choose_device, usable_gpus
from loadstone.cluster.hosts import Chip, Node
from loadstone.cluster.placing.speeds import Speeds
from loadstone.cluster.settings import DeviceSettings
from loadstone.errors import SettingsError


@dataclass(frozen=True)
class Gpu:
    chip: Chip
    free: int
    speeds: Speeds


@dataclass(frozen=True)
class Found:
    gpus: tuple[Gpu, ...] = ()
    remarks: tuple[str, ...] = ()
    """Why any other is not used, for the server's log."""


def device_sought(node: Node, settings: DeviceSettings) -> str:
    """A machine's owner has the last word, unless the server wants no GPU. The server's numbers are for its own."""
    if settings.device == "cpu" or node.free_gpus == 0:
        return "cpu"
    if node.device != "auto":
        return node.device
    if node.is_local:
        return settings.device if settings.device != "auto" or has_cards() else "cpu"
    return "mps" if settings.device == "mps" else "auto"


def has_cards() -> bool:
    try:
        return bool(find_cards())
    except UnusableError:
        return True


def find_gpus(device: str, settings: DeviceSettings) -> Found:
    dtype = settings.dtype
    with _log_kept() as records:
        try:
            opened = usable_gpus(dtype) if device in ("auto", "cuda") else [choose_device("auto", device, dtype)]
        except SettingsError as error:
            return Found(remarks=(str(error),))
    remarks = tuple(record.getMessage() for record in records)
    if not (devices := list(filter(None, opened))):
        return Found(remarks=remarks)
    from loadstone.cluster.devices.rating import rated_gpus

    return Found(tuple(rated_gpus(devices, settings.prefers_float16)), remarks)


def cpu_chip(dtype: str) -> Chip:
    return Chip("cpu", "torch on the CPU", "float32" if dtype == "auto" else dtype, "Gloo")


@contextlib.contextmanager
def _log_kept() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("loadstone"), logging.handlers.BufferingHandler(sys.maxsize)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
