"""Sorts an adapter's tensors by the module of the base that each belongs to."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from loadstone.checkpoint.tensor import Tensor

logger = logging.getLogger(__name__)

Canonical = Callable[[str], str | None]

_PREFIX = "base_model.model."
_MOST_NAME_CHARACTERS = 500
_MOST_SPELLINGS = 16  # A real adapter has one for each top-level module at most.
_NAME = re.compile(
    r"""(?P<module>.+?)\.(?:
        (?P<factor>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?
        |(?P<copy>(?:base_layer\.|original_module\.|modules_to_save\.)?(?:weight|bias))
    )""",
    re.VERBOSE,
)


@dataclass
class Module:
    spelling: str
    """Its name in the adapter, to which the settings' patterns apply."""
    factors: dict[str, Tensor] = field(default_factory=dict)
    copies: dict[str, Tensor] = field(default_factory=dict)
    """Whole weights and biases. Both mappings go by the rest of the tensor's name."""


class Contents:
    def __init__(self, tensors: Mapping[str, Tensor], canonical: Canonical) -> None:
        self.modules: dict[str, Module] = {}
        """By the base's name for the module."""
        self.strangers: list[str] = []
        skipped = 0
        for name, tensor in tensors.items():
            found = len(name) <= _MOST_NAME_CHARACTERS and _NAME.fullmatch(name.removeprefix(_PREFIX))
            if not found:
                self.strangers.append(name)
            elif (weight := canonical(f"{found['module']}.weight")) is None:
                skipped += 1
            else:
                module = self.modules.setdefault(weight.removesuffix(".weight"), Module(found["module"]))
                kept = module.factors if found["factor"] else module.copies
                if kept.setdefault(found["factor"] or found["copy"], tensor) is not tensor:
                    self.strangers.append(name)
        if skipped:
            logger.info("Skipped %d tensors of the adapter, for a vision tower or other unused parts.", skipped)
        starts = dict(_differing_starts(name, module.spelling) for name, module in self.modules.items())
        self._starts = dict(islice(starts.items(), _MOST_SPELLINGS))

    def spelling(self, name: str) -> str:
        """What the adapter calls a module of the base, or would if it held tensors for it."""
        if name in self.modules:
            return self.modules[name].spelling
        for ours, theirs in self._starts.items():
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        return name


def _differing_starts(name: str, spelling: str) -> tuple[str, str]:
    """The part of each name before their common end. A common first word is kept, so the head is not renamed."""
    ours, theirs = name.split("."), spelling.split(".")
    while len(ours) > 1 and theirs and ours[-1] == theirs[-1]:
        del ours[-1], theirs[-1]
    return "".join(f"{part}." for part in ours), "".join(f"{part}." for part in theirs)
