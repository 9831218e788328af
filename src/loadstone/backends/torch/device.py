"""One of torch's devices: how it computes, and how much memory it has."""

from dataclasses import dataclass

import psutil
import torch

from loadstone.backends.torch.kernels import Flavour
from loadstone.resources import available_memory


@dataclass(frozen=True)
class Device:
    place: torch.device
    dtype: torch.dtype
    """Of float matrices, and of the inputs of products. Sums, residuals and attention scores are float32."""
    flavour: Flavour = "plain"
    name: str = "the CPU"

    @property
    def is_gpu(self) -> bool:
        """CUDA's or ROCm's, which torch calls alike. These have memory of their own, and graphs."""
        return bool(self.place.type == "cuda")

    @property
    def narrow(self) -> torch.dtype:
        """For activations on their way into a product. float16 lacks the range, so a product scales them itself."""
        return torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32

    @property
    def described(self) -> str:
        kernels = "Triton's kernels" if self.flavour == "triton" else "plain torch"
        return f"{self.name} in {str(self.dtype).removeprefix('torch.')}, with {kernels}"

    def enter(self) -> None:
        """Each thread has a current GPU, on which Triton launches and graphs are captured."""
        if self.is_gpu:
            torch.cuda.set_device(self.place)

    def total_memory(self) -> int:
        if self.is_gpu:
            return int(torch.cuda.mem_get_info(self.place)[1])
        return int(torch.mps.recommended_max_memory() if self.place.type == "mps" else psutil.virtual_memory().total)

    def free_memory(self) -> int:
        if self.is_gpu:
            torch.cuda.empty_cache()
            return int(torch.cuda.mem_get_info(self.place)[0])
        if self.place.type == "mps":
            return min(available_memory(), self.total_memory() - int(torch.mps.driver_allocated_memory()))
        return available_memory()


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator for CUDA has a type for it. MPS's has none, nor have the driver, cuBLAS and Triton."""
    said = str(error) if isinstance(error, RuntimeError) else ""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in said or "ALLOC_FAILED" in said
