"""Brings tensor names, as trainers and older libraries saved them, to those that transformers uses today."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

from loadstone.checkpoint import Tensor, printable
from loadstone.errors import Problem

logger = logging.getLogger(__name__)

# What torch.compile, activation checkpointing and FSDP put into names, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\.")
_PREFIXES = re.compile(r"((module|model|base_model|pretrained_model|language_model|transformer|gpt_neox)\.)*")
_VISION = (
    *("vision_tower.", "vision_model.", "visual.", "embed_vision.", "multi_modal_projector.", "v.", "mm."),
    *("audio_tower.", "embed_audio.", "a."),
)
# Buffers that older transformers saved, and that are computed from the settings.
ROTARY_BUFFERS = r".*rotary_emb(_local)?\.(inv_freq|original_inv_freq|cos_cached|sin_cached)"


@dataclass(frozen=True)
class Naming:
    root: str
    """What transformers puts before every name but the head's."""
    tops: tuple[str, ...]
    """How those names can go on."""
    leftovers: str = ROTARY_BUFFERS
    """A pattern for the tensors that may be stored and need not be used."""
    has_vision: bool = False
    head: str = "lm_head."
    """What its files may call the head."""

    def canonical(self, name: str) -> str | None:
        """None for a part of a vision or audio tower. A name that is not recognised stays as it is."""
        bare = _PREFIXES.sub("", _WRAPPERS.sub("", name) if "_mod" in name else name, count=1)
        if bare.startswith(self.tops):
            return self.root + bare
        if self.has_vision and bare.startswith(_VISION):
            return None
        return "lm_head." + bare.partition(".")[2] if bare.startswith(("lm_head.", self.head)) else name


def without_vision(tensors: Mapping[str, Tensor], naming: Naming) -> Mapping[str, Tensor]:
    if not naming.has_vision:
        return tensors
    kept = {name: each for name, each in tensors.items() if naming.canonical(name) is not None}
    if len(kept) < len(tensors):
        logger.info(
            "Images and sound are not served, so the %d tensors of the vision tower and its like are skipped.",
            len(tensors) - len(kept),
        )
    return kept


def renamed(tensors: Mapping[str, Tensor], naming: Naming) -> tuple[dict[str, Tensor], list[Problem]]:
    """For Hugging Face's names. GGUF's have one spelling."""
    prefix = _unknown_prefix(tensors, naming)
    names = {name: naming.canonical(name.removeprefix(prefix)) for name in tensors}
    first_spelling: dict[str, str] = {}
    clashes = [
        (first_spelling[new], old)
        for old, new in names.items()
        if new and first_spelling.setdefault(new, old) != old and tensors[first_spelling[new]] != tensors[old]
    ]
    problems = [
        Problem(
            f"{printable(one)} and {printable(other)} are two spellings of one tensor, so it is unclear which to use.",
            "The weights hold two copies of the model, or of a part of it. Save the one that you want by itself.",
        )
        for one, other in clashes[:1]
    ]
    return {new: tensors[old] for new, old in first_spelling.items()}, problems


def _unknown_prefix(tensors: Mapping[str, Tensor], naming: Naming) -> str:
    """The attribute that a training script kept the model under, if every name starts with it."""
    parts = next(iter(tensors), "").split(".")
    for length in range(min(4, len(parts))):
        prefix = "".join(f"{part}." for part in parts[:length])
        if not all(name.startswith(prefix) for name in tensors):
            break
        rests = (naming.canonical(name.removeprefix(prefix)) or "" for name in tensors)
        if any(rest.removeprefix(naming.root).startswith(naming.tops) for rest in rests):
            return prefix
    return ""
