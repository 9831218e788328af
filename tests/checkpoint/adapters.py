"""Adapters as PEFT makes and saves them."""

import warnings
from functools import partial
from types import SimpleNamespace

import peft
import torch

from loadstone import LoRARequest
from tests import tiny


def save_adapter(net, folder, base, save_embedding_layers="auto", **options):
    """Adapt `net` in place, as if it had been trained, and return it. `base` is where it is stored."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = peft.get_peft_model(net, peft.LoraConfig(r=4, **options)).eval()
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
        adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return net


def choosing(llm, folder):
    """Stands for `llm`, with every request going through the adapter."""
    return SimpleNamespace(generate=partial(llm.generate, lora_request=LoRARequest("chosen", 1, folder)))
