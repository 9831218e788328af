"""A stage's weights on a device. Matrices that share an input become one, where their types allow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from loadstone.backends.native.values import require
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.kernels import kernels_of
from loadstone.backends.torch.matrices import ExpertStack, Matrix, joinable, load_experts, load_matrix
from loadstone.backends.torch.recurrent import Rule
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.views import Adapted, transposed, unadapted
from loadstone.model.spec import (
    Attention,
    CacheGroup,
    Embedding,
    Experts,
    FeedForward,
    Frequencies,
    GatedDelta,
    Linear,
    ModelSpec,
    Weight,
    parts_of,
)
from loadstone.model.stage import StageSpec, as_stage
from loadstone.progress import Progress, no_progress

ExpertsElsewhere = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From rows and their scores, on the host."""


@dataclass(frozen=True)
class Update:
    """An adapter's two factors, in the order of their use. They are small, and so stay in float32."""

    first: Matrix
    second: Matrix

    @classmethod
    def of(cls, up: Tensor, down: Tensor, place: torch.device, for_table: bool = False) -> "Update":
        factors = (up, transposed(down)) if for_table else (down, up)
        return cls(*(load_matrix([factor], place, torch.float32) for factor in factors))


@dataclass(frozen=True)
class Product:
    """Of one or more linears, whose results lie side by side."""

    linears: tuple[Linear, ...]
    widths: list[int]
    matrix: Matrix
    bias: torch.Tensor | None
    updates: tuple[Update | None, ...]


class Weights:
    def __init__(
        self,
        spec: ModelSpec | StageSpec,
        tensors: Mapping[Weight, Tensor],
        device: Device,
        progress: Progress = no_progress,
        elsewhere: Mapping[Weight, ExpertsElsewhere] | None = None,
    ) -> None:
        """`elsewhere` has the experts that do not run on the device, by their router's weight."""
        if wrong := [tensor.name for weight, tensor in tensors.items() if tensor.shape != weight.shape]:
            raise ValueError(f"{wrong[0]} does not hold a tensor of its weight's shape")
        device.enter()
        self.device, self.elsewhere, self._tensors = device, elsewhere or {}, tensors
        self.kernels = kernels_of(device.flavour)
        self.are_kernels_checked = device.flavour == "plain"
        self._matrices: dict[tuple[tuple[Tensor, ...], torch.dtype], Matrix] = {}

        stage = as_stage(spec)
        kept = [
            body for body in stage.bodies if not (isinstance(body, Experts) and body.router.weight in self.elsewhere)
        ]
        mixtures = [body for body in kept if isinstance(body, Experts) and body.experts]
        groups = dict(sharing_inputs(stage))
        matrices = [linear.weight for group in groups for linear in group] + tables_of(stage)
        matrices += [linear.weight for body in mixtures for expert in body.experts for linear in _linears(expert)]
        self._unread = {unadapted(tensors[weight]) for weight in matrices}
        self._progress, self._done, self._total = progress, 0, sum(tensor.nbytes for tensor in self._unread)

        rules = [body for body in stage.bodies if isinstance(body, GatedDelta)]
        experts = (expert for body in stage.bodies if isinstance(body, Experts) for expert in body.experts)
        stacked = {it.bias for each in experts for it in _linears(each)} | {it for each in rules for it in each.filters}
        vectors = (weight for weight in tensors if len(weight.shape) == 1 and weight not in stacked)
        self.vectors = {weight: self._floats(tensors[weight].to_float32()) for weight in vectors}
        self.rules = {rule.cache: self._rule(rule, stage.cache_groups[rule.cache.group]) for rule in rules}
        self.tables = {table: self._table(table) for table in tables_of(stage)}
        self.products = {
            group: self._products(group, torch.float32 if is_router else device.dtype)
            for group, is_router in groups.items()
        }
        self.experts = {body.router.weight: self._experts(body) for body in mixtures}
        attentions = [body for body in stage.bodies if isinstance(body, Attention)]
        self.frequencies = {
            rotary: [self._frequencies(each) for each in (rotary.frequencies, rotary.long_frequencies) if each]
            for rotary in {each.rotary for each in attentions if each.rotary}
        }
        self.position_biases = {
            bias: self._floats(tensors[bias.table].to_float32()[list(bias.buckets)].T)
            for bias in {each.position_bias for each in attentions if each.position_bias}
        }

    def _floats(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self.device.place)

    def _frequencies(self, frequencies: Frequencies) -> torch.Tensor:
        values, divisors = np.array(frequencies.values, np.float32), frequencies.divisors
        return self._floats(values / self._tensors[divisors].to_float32() if divisors else values)

    def _rule(self, rule: GatedDelta, group: CacheGroup) -> Rule:
        assert group.recurrence
        require(group.recurrence.value_size % 16 == 0, "a recurrent head's values must fill whole vectors")
        shape = group.kv_heads, -1, group.recurrence.taps
        filters = np.concatenate([self._tensors[each].to_float32().reshape(shape) for each in rule.filters], 1)
        return Rule(
            self._floats(filters.transpose(2, 0, 1)), self.vectors[rule.decay_bias], self.vectors[rule.decay_rates]
        )

    def _table(self, table: Weight) -> tuple[Matrix, Update | None]:
        tensor = self._tensors[table]
        return self._matrix((unadapted(tensor),), self.device.dtype), self._update(tensor, for_table=True)

    def _products(self, linears: Sequence[Linear], dtype: torch.dtype) -> list[Product]:
        runs = [[linears[0]]]
        for linear in linears[1:]:
            if joinable(self._bases([*runs[-1], linear])):
                runs[-1].append(linear)
            else:
                runs.append([linear])
        return [self._product(run, dtype) for run in runs]

    def _product(self, linears: Sequence[Linear], dtype: torch.dtype) -> Product:
        widths, biases = [linear.weight.shape[0] for linear in linears], self._biases([linears])
        bias = None if biases is None else biases[0]
        updates = tuple(self._update(self._tensors[linear.weight]) for linear in linears)
        return Product(tuple(linears), widths, self._matrix(self._bases(linears), dtype), bias, updates)

    def _bases(self, linears: Sequence[Linear]) -> tuple[Tensor, ...]:
        return tuple(unadapted(self._tensors[linear.weight]) for linear in linears)

    def _update(self, tensor: Tensor, for_table: bool = False) -> Update | None:
        return Update.of(tensor.up, tensor.down, self.device.place, for_table) if isinstance(tensor, Adapted) else None

    def _matrix(self, tensors: tuple[Tensor, ...], dtype: torch.dtype) -> Matrix:
        if (tensors, dtype) not in self._matrices:  # Or it is tied to one that is loaded.
            self._matrices[tensors, dtype] = load_matrix(tensors, self.device.place, dtype)
            self._note_read(tensors)
        return self._matrices[tensors, dtype]

    def _experts(self, body: Experts) -> ExpertStack:
        each = [_linears(expert) for expert in body.experts]
        require(all(len(linears) == 3 for linears in each), "experts must be gated")
        gates, ups, downs = ([self._tensors[linear.weight] for linear in role] for role in zip(*each, strict=True))
        require(not any(isinstance(it, Adapted) for it in (*gates, *ups, *downs)), "an adapter cannot be applied here")
        stack = load_experts(gates, ups, downs, self.device.place, self.device.dtype)
        self._note_read([*gates, *ups, *downs])
        rising, falling = self._biases([it[:2] for it in each]), self._biases([it[2:] for it in each])
        scales = self.vectors[body.scales] if body.scales else None
        return replace(stack, rising_biases=rising, falling_biases=falling, scales=scales)

    def _biases(self, rows: Sequence[Sequence[Linear]]) -> torch.Tensor | None:
        """Those of each row's linears side by side, if any has one."""

        def values(linear: Linear) -> np.ndarray:
            outputs = linear.weight.shape[:1]
            require(linear.bias is None or linear.bias.shape == outputs, "a bias must have a value for each row")
            return self._tensors[linear.bias].to_float32() if linear.bias else np.zeros(outputs, np.float32)

        if not any(linear.bias for row in rows for linear in row):
            return None
        return self._floats(np.stack([np.concatenate([values(linear) for linear in row]) for row in rows]))

    def _note_read(self, tensors: Sequence[Tensor]) -> None:
        self._done += sum(tensor.nbytes for tensor in self._unread.intersection(tensors))
        self._unread.difference_update(tensors)
        self._progress("Loading", self._done, self._total)


def tables_of(stage: StageSpec) -> list[Weight]:
    return [table for embedding in _embeddings(stage) for table in embedding.tables]


def sharing_inputs(stage: StageSpec) -> Iterator[tuple[tuple[Linear, ...], bool]]:
    """The linears that the forward pass asks for together, and whether they are a router, which rounding would sway."""
    alone: list[Linear | None] = list(parts_of(_embeddings(stage), Linear))
    for body in stage.bodies:
        match body:
            case Attention():
                yield body.inputs, False
                if body.crosses or body.sharing_role == "recomputes":
                    yield body.remembered, False
                alone.append(body.output)
            case GatedDelta():
                yield body.inputs, False
                alone.append(body.output)
            case FeedForward():
                yield _linears(body)[:-1], False
                alone.append(body.down)
                if body.share:  # Its one score may be near zero, where the kernels' check takes rounding for a fault.
                    yield (body.share,), True
            case Experts():
                yield (body.router,), True
    alone += [stage.head.projection, stage.head.linear] if stage.head else []
    yield from (((linear,), False) for linear in alone if linear)


def _embeddings(stage: StageSpec) -> tuple[Embedding, ...]:
    return tuple(stack.embedding for stack in (stage.encoder, stage.decoder) if stack and stack.embedding)


def _linears(body: FeedForward) -> tuple[Linear, ...]:
    return tuple(linear for linear in (body.gate, body.up, body.down) if linear)
