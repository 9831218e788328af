"""A GPU's memory, and a moment of measuring its speed. Only the proportions between GPUs matter."""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from loadstone.backends.torch.device import Device, is_out_of_memory
from loadstone.backends.torch.transports import transport_name
from loadstone.cluster.devices.finding import Gpu
from loadstone.cluster.hosts import Chip
from loadstone.cluster.placing.speeds import Speeds, rated, typical

_COPIED_BYTES, _SIDE = 256 << 20, 4096
_TRIALS, _REPEATS = 3, 4
_BYTES_PER_GREEDY_LOGIT, _BYTES_PER_SAMPLED_LOGIT = 4, 40


def rated_gpus(devices: Sequence[Device], prefers_float16: bool) -> Iterator[Gpu]:
    """Cards of one name get one speed, or chance would share out their layers."""
    frees = [device.free_memory() for device in devices]
    roomiest = {device.name: device for _, device in sorted(zip(frees, devices, strict=True), key=lambda it: it[0])}
    speeds = {name: _speeds(device) for name, device in roomiest.items()}
    for device, free in zip(devices, frees, strict=True):
        yield Gpu(_chip_of(device, prefers_float16), free, speeds[device.name])


def _chip_of(device: Device, prefers_float16: bool) -> Chip:
    identity = socket.gethostname()
    if device.is_gpu:  # Some of AMD's cards have no UUID of their own.
        card = torch.cuda.get_device_properties(device.place)
        identity += f" {card.uuid} {getattr(card, 'pci_bus_id', '')}"
    dtype = "float16" if prefers_float16 else str(device.dtype).removeprefix("torch.")
    return Chip(str(device.place), device.name, dtype, transport_name(device), identity, device.total_memory())


def _speeds(device: Device) -> Speeds:
    device.enter()
    try:
        halves = torch.zeros((2, _COPIED_BYTES), dtype=torch.uint8, device=device.place)
        square = torch.zeros((_SIDE, _SIDE), dtype=device.dtype, device=device.place)
        bandwidth = 2 * _COPIED_BYTES / _seconds(lambda: halves[0].copy_(halves[1]))
        speeds = rated(1, bandwidth, _SIDE**3 / _seconds(lambda: square @ square))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return typical(1)  # It has no room for a worker either.
    return replace(speeds, greedy=bandwidth / _BYTES_PER_GREEDY_LOGIT, sampled=bandwidth / _BYTES_PER_SAMPLED_LOGIT)


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    def trial() -> float:
        began = time.perf_counter()
        for _ in range(_REPEATS):
            result = work()
        result.view(-1)[0].item()
        return (time.perf_counter() - began) / _REPEATS

    return min(trial() for _ in range(_TRIALS))
