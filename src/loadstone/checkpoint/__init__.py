"""Files in, settings and lazy named tensors out."""

from loadstone.checkpoint.checkpoint import Adapter, Checkpoint, Layout
from loadstone.checkpoint.files import read_text
from loadstone.checkpoint.json_file import read_json
from loadstone.checkpoint.messages import printable
from loadstone.checkpoint.opening import open_adapter_alone, open_checkpoint, open_files
from loadstone.checkpoint.tensor import StoredTensor, Tensor

__all__ = [
    "Adapter",
    "Checkpoint",
    "Layout",
    "StoredTensor",
    "Tensor",
    "open_adapter_alone",
    "open_checkpoint",
    "open_files",
    "printable",
    "read_json",
    "read_text",
]
