"""Tiny models as GGUF files, written without Loadstone."""

import gguf
import numpy as np
import torch

from tests.blocks import random_rows
from tests.gguf_layout import architecture_of, gguf_settings, gguf_views, rotary_divisors
from tests.tiny_text import CONTROL, END, TEMPLATE, TOKENS

_STAY_FLOAT = ("gate_inp.weight", "gate_inp_shexp.weight", "rel_b.weight", "conv1d.weight", ".bias")


def save_gguf(net, path, encoding_of=lambda name: "F32", metadata=None, tensors=None, edit=None):
    """Write `net` as llama.cpp's converter would. Quantised matrices are redrawn, and `net` gets their values.

    `edit` may change the dictionary of each tensor's stored array and type.
    """
    config, rng, family = net.config, np.random.default_rng(3), architecture_of(net.config)
    writer = gguf.GGUFWriter(path, family)
    for key, value in (gguf_settings(config) | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(f"{family}.{key}", value, gguf.GGUFValueType.get_type(value))
    _add_tokenizer(writer, config.vocab_size)

    written = {}
    for name, weight, places in gguf_views(net):
        stays_float = places.ndim == 1 or name.endswith(_STAY_FLOAT)
        kind = gguf.GGMLQuantizationType["F32" if stays_float else encoding_of(name)]
        stored = _as_stored(family, name, weight.take(places)).numpy()
        if kind.name != "F32":
            *rows, columns = places.shape
            stored = random_rows(kind.name, np.prod(rows), columns, rng).reshape(*rows, -1)
            weight.put_(places, torch.tensor(gguf.quants.dequantize(stored, kind)))
        written[name] = stored, kind
    written |= {name: (values, None) for name, values in (rotary_divisors(config) | (tensors or {})).items()}
    if edit:
        edit(written)
    for name, (stored, kind) in written.items():
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, size):
    padding = [f"[PAD{i}]" for i in range(len(TOKENS), size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS + padding)
    writer.add_token_types([3 if token in CONTROL else 1 for token in TOKENS] + [5] * len(padding))
    writer.add_token_merges(["t h"])
    writer.add_eos_token_id(END)
    writer.add_chat_template(TEMPLATE)


def _as_stored(family, name, values):
    if name.endswith(".ssm_a"):
        return -values.exp()
    is_norm = name.endswith("norm.weight") and not name.endswith("ssm_norm.weight")
    return values + 1 if is_norm and family.startswith(("gemma2", "gemma3", "qwen35")) else values
