"""The back end that runs on our own CPU kernels."""

from loadstone.backends.native._kernels import FileFault
from loadstone.backends.native.adapters import adapter_bytes, adapter_working_bytes
from loadstone.backends.native.machine import Machine
from loadstone.backends.native.matrices import ENCODINGS
from loadstone.backends.native.memory import page_bytes, working_bytes
from loadstone.backends.native.model import NativeModel
from loadstone.backends.native.overflow import Overflow, choose_overflow
from loadstone.backends.native.weights import Weights, weight_bytes
from loadstone.backends.states import LOGITS

__all__ = [
    "ENCODINGS",
    "LOGITS",
    "FileFault",
    "Machine",
    "NativeModel",
    "Overflow",
    "Weights",
    "adapter_bytes",
    "adapter_working_bytes",
    "choose_overflow",
    "page_bytes",
    "weight_bytes",
    "working_bytes",
]
