"""What a worker says when its device has no room for something that it must load."""

import contextlib
from collections.abc import Iterator

from loadstone.backends.torch.device import Device, is_out_of_memory
from loadstone.checkpoint.messages import refusal
from loadstone.errors import CheckpointError

_FIX = (
    "Stop other programs that use it, lower --gpu-memory-utilization, --max-model-len or --max-num-batched-tokens, "
    "or spread the model over more GPUs."
)


@contextlib.contextmanager
def room_for(subject: str, needed: int, device: Device, is_exact: bool = True) -> Iterator[None]:
    if needed > (free := device.free_memory()) and is_exact:
        raise _no_room(subject, needed, free, device)
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise _no_room(subject, needed, free, device) from None


def _no_room(subject: str, needed: int, free: int, device: Device) -> CheckpointError:
    cause = (
        f"Memory ran out on {device.name} ({device.place}). The worker needs about {needed / 1e6:,.0f} MB more, and "
        f"{free / 1e6:,.0f} MB of {device.total_memory() / 1e6:,.0f} MB was free."
    )
    return refusal(subject, cause, _FIX)
