"""An adapter that was trained with added tokens brings its embedding, but not the setting that gives its size."""

import re
from dataclasses import replace

from loadstone.checkpoint.checkpoint import Checkpoint

_TABLE = re.compile(r"(^|\.)(embed_(tokens|in|out)|wte|shared|lm_head)(\.base_layer|\.modules_to_save)?\.weight$")


def with_adapters_vocabulary(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint, with the vocab_size of any embedding or head that its adapter holds."""
    stored = checkpoint.adapter.tensors if checkpoint.adapter else {}
    rows = [tensor.shape[0] for name, tensor in stored.items() if len(tensor.shape) == 2 and _TABLE.search(name)]
    if not rows:
        return checkpoint
    settings = {**checkpoint.settings, "vocab_size": max(rows)}
    if isinstance(inner := settings.get("text_config"), dict):
        settings["text_config"] = {**inner, "vocab_size": max(rows)}
    return replace(checkpoint, settings=settings)
