"""The original's rotary settings, which its spec holds only as finished tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.convert.original import Original
from loadstone.convert.sizes import attentions, windows
from loadstone.convert.translation import config_of, family_of
from loadstone.families.config import Config
from loadstone.families.registry import Family
from loadstone.families.rotary import rotary
from loadstone.families.rotary_settings import RotarySettings, local_rotary_settings, rotary_settings
from loadstone.model.spec import Rotary, parts_of

_USUAL_BASE = 10000.0
STANDING_STILL = 1e30
"""The divisor by which GGUF stops a pair."""


def full_and_local(family: Family, config: Config) -> tuple[RotarySettings, RotarySettings | None]:
    """The second is for sliding layers, in a family where they have settings of their own."""
    if family.gguf_architecture in ("gemma3", "gemma4"):
        return rotary_settings(config, "full_attention"), local_rotary_settings(config)
    return rotary_settings(config), None


def given_values(settings: RotarySettings) -> dict[str, Any]:
    return {key: value for key, value in settings.values.items() if value is not None}


@dataclass(frozen=True)
class Turning:
    table: Rotary
    """Of the layers that see everything."""
    kind: str | None
    given: Mapping[str, Any]
    context: int
    """As the settings give it, before any scaling."""
    base: float
    local_base: float
    sliding_layers: list[bool]

    @classmethod
    def of(cls, original: Original) -> "Turning":
        family, layers = family_of(original), attentions(original.spec)
        config = config_of(family, original.checkpoint)
        settings, local = full_and_local(family, config)
        size = config.size("head_dim", layers[-1].head_size) if config.is_gguf else layers[-1].head_size
        table = rotary(config, settings, size)[0] if local else next(parts_of(original.spec, Rotary))
        # A window that spans the context hides nothing, but with two tables it still picks the layer's.
        lengths, given = windows(original.spec), given_values(settings)
        sliding = [bool(length) or each.rotary != table for length, each in zip(lengths, layers, strict=True)]
        context, base = config.size("max_position_embeddings"), given.get("rope_theta", _USUAL_BASE)
        local_base = given_values(local).get("rope_theta", _USUAL_BASE) if local else base
        return cls(table, settings.kind, given, context, float(base), float(local_base), sliding)

    @property
    def plain(self) -> NDArray[np.float64]:
        """The frequencies without scaling."""
        pairs = len(self.table.frequencies.values)
        return self.base ** -(np.arange(pairs, dtype=np.float64) / pairs)
