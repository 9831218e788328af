"""What the caller of `open_checkpoint` asked for, which every way of finding a model passes along."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoint.checkpoint import Checkpoint
from loadstone.progress import Progress, no_progress


@dataclass(frozen=True)
class Request:
    name: str
    """The model, as the user gave it."""
    overrides: Mapping[str, Any]
    open_base: "Callable[[Request], Checkpoint] | None"
    """Opens the base that an adapter names. None while it does, since a base cannot have one."""
    revision: str | None = None
    download_dir: str | os.PathLike[str] | None = None
    progress: Progress = no_progress
    approve: Callable[[Mapping[str, Any]], None] | None = None
    weights: bool = True
    headers_only: bool = False
    adapter_alone: bool = False
    """Whether an adapter is wanted, for a base that is already chosen."""
