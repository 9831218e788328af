"""How families declare their weights and caches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

from loadstone.checkpoint.encodings import GROUPED_TYPES
from loadstone.checkpoint.views import unadapted
from loadstone.errors import Problem
from loadstone.families.config import MAX_HEAD_SIZE, Config
from loadstone.model.spec import CacheGroup, CacheSlot, Linear, Norm, Recurrence, Source, Weight


@dataclass(frozen=True)
class Scope:
    """Weights whose names share a prefix. Each is named as in Hugging Face folders, then as in GGUF."""

    config: Config
    hf: str = ""
    gguf: str = ""

    def weight(self, hf: str, gguf: str, *shape: int) -> Weight:
        return Weight(Source(hf and self.hf + hf), Source(gguf and self.gguf + gguf), shape)

    def has(self, weight: Weight) -> bool:
        return weight.source(self.config.layout).name in self.config.tensors

    def linear(self, hf: str, gguf: str, outputs: int, inputs: int, biased: bool = False) -> Linear:
        bias = self.weight(f"{hf}.bias", gguf and f"{gguf}.bias", outputs)
        weight = self.weight(f"{hf}.weight", gguf and f"{gguf}.weight", outputs, inputs)
        return Linear(weight, bias if biased or self.brings_bias(weight, bias) else None)

    def brings_bias(self, weight: Weight, bias: Weight) -> bool:
        """GGUF has no settings for biases, and AutoGPTQ gave every layer one. There, any that is stored applies."""
        if not self.has(bias):
            return False
        stored = self.config.tensors.get(weight.hf.name)
        return self.config.is_gguf or (stored is not None and unadapted(stored).encoding in GROUPED_TYPES)

    def rms_norm(self, hf: str, gguf: str, size: int, epsilon: float) -> Norm:
        return Norm(self.weight(f"{hf}.weight", f"{gguf}.weight", size), epsilon)

    def layer_norm(self, hf: str, gguf: str, size: int, epsilon: float) -> Norm:
        weight, bias = (self.weight(f"{hf}.{part}", gguf and f"{gguf}.{part}", size) for part in ("weight", "bias"))
        return Norm(weight, epsilon, bias, centred=True)

    def fused(self, hf: str, gguf: str, linears: Sequence[Linear], biased: bool = False) -> list[Linear]:
        """The same linears, stored one above another as one. An empty name leaves that layout as it is."""
        total, first, parts = sum(linear.weight.shape[0] for linear in linears), 0, []
        whole = self.linear(hf, gguf, total, linears[0].weight.shape[1], biased)

        def within(part: Weight, stored: Weight) -> Weight:
            of_hf, of_gguf = (Source(source.name, stored.shape, first) for source in (stored.hf, stored.gguf))
            return Weight(of_hf if hf else part.hf, of_gguf if gguf else part.gguf, part.shape)

        for linear in linears:
            bias = linear.bias
            if whole.bias:
                bias = within(bias or self.weight("", "", linear.weight.shape[0]), whole.bias)
            parts.append(Linear(within(linear.weight, whole.weight), bias))
            first += linear.weight.shape[0]
        return parts

    def shared(self, weight: Weight, *others: Weight) -> Weight:
        """A tied weight: its own tensor if that is stored, as in transformers, or else the first other that is."""
        stored = next((each for each in (weight, *others) if self.has(each)), weight)
        return stored if stored.hf == weight.hf else self.tied(weight, stored)

    def tied(self, weight: Weight, stored: Weight) -> Weight:
        self.config.ties[weight.hf.name] = stored.hf.name
        return replace(stored, tied_name=weight.hf.name)

    def table_and_head(self, table: Weight, tied: bool) -> tuple[Weight, Linear]:
        """A stored head is always used, even where the settings say that it is tied. In GGUF an absent one is tied."""
        head = Scope(self.config).linear("lm_head", "output", table.shape[0], table.shape[1])
        if tied or self.config.is_gguf:
            table = self.shared(table) if self.config.is_gguf else self.shared(table, head.weight)
            return table, replace(head, weight=self.shared(head.weight, table) if self.has(table) else table)
        untied = Problem(
            "lm_head.weight is missing, and config.json does not say tie_word_embeddings: true.",
            "If this model shares its head with its embedding, pass --hf-overrides '{\"tie_word_embeddings\": true}'.",
        )
        return table, Linear(replace(head.weight, if_missing=untied))


def in_hf(weight: Weight, **changes: Any) -> Weight:
    return replace(weight, hf=replace(weight.hf, **changes))


def in_gguf(weight: Weight, **changes: Any) -> Weight:
    return replace(weight, gguf=replace(weight.gguf, **changes))


@overload
def from_one(norm: Norm) -> Norm: ...
@overload
def from_one(norm: None) -> None: ...
def from_one(norm: Norm | None) -> Norm | None:
    """For a norm whose weight Hugging Face folders hold less one. GGUF's converter adds the one back."""
    return replace(norm, weight=in_hf(norm.weight, plus=1.0)) if norm and norm.weight else norm


def taking_turns(linear: Linear, parts: int, run: int) -> list[Linear]:
    """So many linears, which are stored as this one with `run` rows of each in turn."""

    def own(weight: Weight, part: int) -> Weight:
        rows = weight.shape[0] // parts
        strides = ((rows // run, parts * run), (run, 1))
        hf, gguf = (
            replace(each, whole=each.whole or weight.shape, first_row=each.first_row + part * run, row_strides=strides)
            for each in (weight.hf, weight.gguf)
        )
        return Weight(hf, gguf, (rows, *weight.shape[1:]))

    return [Linear(own(linear.weight, part), linear.bias and own(linear.bias, part)) for part in range(parts)]


def vocabulary_rows(config: Config) -> int:
    table = config.tensors.get("token_embd.weight")
    return config.size("vocab_size", (table.rows if table and table.rows else 1) if config.is_gguf else None)


def size_of_heads(config: Config, width: int, heads: int) -> int:
    """For families whose heads are always an even share of the width."""
    if config.describes_tensors and (width % heads or width // heads > MAX_HEAD_SIZE):
        config.invalid(f"A width of {width} cannot be cut into {heads} equal heads of up to {MAX_HEAD_SIZE} values.")
    return max(1, width // heads)


class Caches:
    """Puts layers that keep state of one shape for the same tokens into one group."""

    def __init__(self) -> None:
        self._layers: dict[CacheGroup, int] = {}

    def slot(self, kv_heads: int, head_size: int, window: int | None = None, of_encoder: bool = False) -> CacheSlot:
        return self._slot(CacheGroup(0, kv_heads, head_size, window, of_encoder))

    def recurrent_slot(self, key_heads: int, head_size: int, recurrence: Recurrence) -> CacheSlot:
        return self._slot(CacheGroup(0, key_heads, head_size, window=2, recurrence=recurrence))

    def _slot(self, kind: CacheGroup) -> CacheSlot:
        self._layers[kind] = self._layers.get(kind, 0) + 1
        return CacheSlot(list(self._layers).index(kind), self._layers[kind] - 1)

    @property
    def groups(self) -> tuple[CacheGroup, ...]:
        return tuple(replace(kind, layers=count) for kind, count in self._layers.items())
