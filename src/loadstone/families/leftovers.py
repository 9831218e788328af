"""The tensors that may be stored although the model has no use for them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from loadstone.checkpoint import Tensor
from loadstone.families.config import Config
from loadstone.families.naming import Naming
from loadstone.model.spec import ModelSpec


@dataclass(frozen=True)
class Leftovers:
    naming: Naming
    pattern: re.Pattern[str]
    used: frozenset[str]
    tied: frozenset[str]

    @classmethod
    def of(cls, naming: Naming, config: Config, spec: ModelSpec) -> "Leftovers":
        pattern = re.compile("|".join([naming.leftovers, *(f"{re.escape(each)}.*" for each in config.leftovers)]))
        names = (source.name for weight in spec.weights for source in (weight.hf, weight.source(config.layout)))
        return cls(naming, pattern, frozenset(filter(pattern.fullmatch, names)), frozenset(config.ties))

    def __contains__(self, name: str) -> bool:
        return name not in self.used and self.pattern.fullmatch(name) is not None

    def dropped_from(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: each for name, each in tensors.items() if name not in self}

    def in_adapter(self, name: str) -> str | None:
        """As `Naming.canonical`. An adapter has leftovers too, if its version of transformers had modules for them."""
        canonical = self.naming.canonical(name)
        return None if canonical is None or (canonical in self and canonical not in self.tied) else canonical
