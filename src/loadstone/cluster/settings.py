"""How a model is to be spread, as the engine's settings ask for it."""

import os
from dataclasses import dataclass, field

from loadstone.cluster.lanes import Role


@dataclass(frozen=True)
class Side:
    """Lanes of one role."""

    role: Role
    lanes: int = 1
    stages: int | None = None
    """None leaves it to the topology or the nodes."""
    ranks: int = 1


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    device: str = "cpu"
    """Where to look for GPUs: auto, cuda, cuda:N or mps; or cpu for nowhere."""
    falls_to_torch: bool = False
    """Whether torch runs the model, and not our CPU kernels, if no node has a GPU."""
    dtype: str = "auto"
    prefers_float16: bool = False
    """Even on a GPU that has bfloat16."""
    graphs: bool = True


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    sides: tuple[Side, ...]
    """One for both roles, or prefill and then decode."""
    topology: str | os.PathLike[str] | None = None
    threads: int | None = None
    """Of each worker."""
    ray_address: str | None = None
    key: str | None = field(default=None, repr=False)
    address: str | None = None
    """HOST or HOST:PORT, where home machines join."""
    min_workers: int | None = None
    discovery_timeout: float | None = None
