"""A PEFT LoRA adapter over its base model's tensors. PEFT's own loading defines the right answer."""

from loadstone.checkpoint.lora.applying import apply_adapter
from loadstone.checkpoint.lora.contents import Canonical
from loadstone.checkpoint.lora.vocabulary import with_adapters_vocabulary

__all__ = ["Canonical", "apply_adapter", "with_adapters_vocabulary"]
