"""Which known family's tensors are most like those of an unknown architecture, and how they differ."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from loadstone.checkpoint import Checkpoint, Tensor
from loadstone.checkpoint.messages import listing
from loadstone.families.config import Config
from loadstone.families.naming import Naming, renamed
from loadstone.families.quiet import quietly
from loadstone.model.spec import ModelSpec

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_MOST_NAMES_SHOWN = 6
_LIKE_NAMES = 0.6

Known = Mapping[str, tuple[Callable[[Config], ModelSpec], Naming]]


@dataclass(frozen=True)
class _Likeness:
    """Tensors are counted by kind, whatever their layer or expert."""

    family: str
    shared: set[str]
    extra: set[str]
    lacking: set[str]
    misshapen: set[str]
    settings_read: int

    @property
    def distance(self) -> float:
        unshared = len(self.extra) + len(self.lacking)
        return (unshared + len(self.misshapen) / 2) / (unshared + len(self.shared))


def nearest(checkpoint: Checkpoint, architecture: str, known: Known) -> str:
    """Sentences for a refusal."""

    @cache
    def tensors(naming: Naming) -> Mapping[str, Tensor]:
        with_towers = replace(naming, has_vision=True)
        if checkpoint.layout == "hf":
            return renamed(checkpoint.tensors, with_towers)[0]
        return {name: each for name, each in checkpoint.tensors.items() if with_towers.canonical(name)}

    @cache
    def kinds(naming: Naming) -> set[str]:
        return set(map(_kind, tensors(naming)))

    def likeness(family: str) -> _Likeness:
        describe, naming = known[family]
        settings = _settings_as(family, architecture, checkpoint)
        config = Config(replace(checkpoint, settings=settings, tensors=tensors(naming)), family)
        weights = describe(config).weights
        needed = {weight.source(config.layout).name: weight.stored_shape(config.layout) for weight in weights}
        ours, theirs, stored = set(map(_kind, needed)), kinds(naming), config.tensors
        extra = {kind for kind in theirs - ours if not re.fullmatch(naming.leftovers, kind.replace(".N.", ".0."))}
        misshapen = {_kind(name) for name in needed if name in stored and needed[name] != stored[name].shape}
        read = len(config.keys_read & settings.keys()) - len(config.problems)
        return _Likeness(family, ours & theirs, extra, ours - theirs, misshapen, read)

    def rank(each: _Likeness) -> tuple[float, float, int]:
        of_names = difflib.SequenceMatcher(None, architecture[:100], each.family).ratio()
        return each.distance, -of_names * (of_names > _LIKE_NAMES), -each.settings_read

    with quietly():
        return _told(min(map(likeness, known), key=rank))


def _settings_as(family: str, architecture: str, checkpoint: Checkpoint) -> dict[str, Any]:
    settings = checkpoint.settings
    if checkpoint.layout == "gguf":
        own = (key for key in settings if key.startswith(f"{architecture}."))
        return {family + key.removeprefix(architecture): settings[key] for key in own}
    inner = settings.get("text_config")
    settings = {**settings, **(inner if isinstance(inner, dict) else {})}
    # Or a family's default would have tens of thousands of weights described.
    experts = settings.get("num_experts") or settings.get("num_local_experts") or settings.get("n_routed_experts") or 8
    return settings | {"num_local_experts": experts}


def _kind(name: str) -> str:
    return _NUMBER.sub("N", name)


def _told(likeness: _Likeness) -> str:
    family = likeness.family
    if len(likeness.shared) * 2 < len(likeness.lacking) or not likeness.shared:
        return "Its tensors are not named like those of any of them."
    differences = {
        f"It has these, which {family} lacks": likeness.extra,
        f"It lacks these, which {family} has": likeness.lacking,
        f"These are shaped otherwise than {family} would have them": likeness.misshapen,
    }
    told = [f"{words}: {listing(sorted(names), _MOST_NAMES_SHOWN)}." for words, names in differences.items() if names]
    return " ".join([f"The nearest is {family}.", *(told or ["No tensor differs, though the arithmetic may."])])
