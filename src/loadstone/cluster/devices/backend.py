"""A worker's device, and its weights there."""

from collections.abc import Callable

import torch

from loadstone.backends.choice import choose_device
from loadstone.backends.torch import memory
from loadstone.backends.torch.kernels import kernels_of
from loadstone.backends.torch.weights import Weights
from loadstone.cluster.devices.runner import Held, TorchRunner
from loadstone.cluster.devices.shortage import room_for
from loadstone.cluster.hosts import Chip, Node
from loadstone.cluster.settings import DeviceSettings
from loadstone.cluster.wire.wiring import Wiring
from loadstone.cluster.worker.peers import Peers
from loadstone.errors import SettingsError
from loadstone.model.cutting import Part
from loadstone.progress import Progress


class TorchBackend:
    def __init__(self, node: Node, chip: Chip, settings: DeviceSettings, leave: Callable[[], None]) -> None:
        """Libraries load here, before heartbeats begin, since no other thread runs meanwhile."""
        is_lent_by_ray = chip.is_gpu and node.free_gpus is not None  # Then it is the only one in sight.
        device = choose_device("torch", "cuda:0" if is_lent_by_ray else chip.place, chip.dtype)
        assert device
        if is_lent_by_ray and device.name != chip.name:
            raise SettingsError(
                f"Ray gave it the GPU {device.name}, where {chip.name} was planned for. Start Ray on that node with "
                "GPUs of one kind in CUDA_VISIBLE_DEVICES."
            )
        kernels_of(device.flavour)
        self._device, self._address, self._settings, self._leave = device, node.address, settings, leave
        self._latest: TorchRunner | None = None

    def load(self, part: Part, threads: int, progress: Progress) -> int:
        torch.set_num_threads(threads)
        (device := self._device).enter()
        with room_for("the weights", needed := memory.weight_bytes(part.spec, part.tensors, device), device):
            self._held = Held(part.spec, Weights(part.spec, part.tensors, device, progress), self._settings.graphs)
        return needed

    def runner(self, wiring: Wiring, peers: Peers) -> TorchRunner:
        earlier = self._latest.gone if self._latest else None
        self._latest = TorchRunner(self._device, self._address, wiring, peers, lambda: self._held, earlier, self._leave)
        return self._latest
