"""Whether a checkpoint is finer than bfloat16. It needs no torch."""

from collections.abc import Iterable

from loadstone.checkpoint import Tensor
from loadstone.checkpoint.views import unadapted


def prefers_float16(tensors: Iterable[Tensor], asked: str) -> bool:
    """bfloat16 would round most weights of an F16 or F32 checkpoint to eight bits."""
    matrices = {unadapted(tensor) for tensor in tensors if len(tensor.shape) == 2}
    finer = sum(matrix.nbytes for matrix in matrices if matrix.encoding in ("F16", "F32"))
    return asked == "auto" and 2 * finer > sum(matrix.nbytes for matrix in matrices)
