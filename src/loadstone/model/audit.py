"""Compares what a checkpoint holds with what its model needs, from headers alone."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence

from loadstone.checkpoint import Checkpoint, Tensor, printable
from loadstone.checkpoint.encodings import UNQUANTISED
from loadstone.checkpoint.views import Adapted, unadapted
from loadstone.errors import Problem
from loadstone.model.spec import Experts, ModelSpec, Weight, parts_of

_MOST_NAMES_SHOWN = 3


def audit(spec: ModelSpec, checkpoint: Checkpoint, encodings: Collection[str]) -> list[Problem]:
    """Every fault among the tensors. `encodings` are the types that the back end can run."""
    layout, stored = checkpoint.layout, checkpoint.tensors
    needed = {weight.source(layout).name: weight for weight in spec.weights}
    present = [(weight, stored[name]) for name, weight in needed.items() if name in stored]
    missing = {name: weight for name, weight in needed.items() if name not in stored}
    turned = [tensor for weight, tensor in present if weight.source(layout).transposed]
    return [
        *_missing(missing),
        *_misshapen(
            [(weight.stored_shape(layout), tensor) for weight, tensor in present],
            "its metadata" if layout == "gguf" else "config.json",
        ),
        *_unrunnable([unadapted(tensor) for _, tensor in present], encodings),
        *_packed_and_transposed(turned),
        *_adapted_experts(spec, checkpoint),
        *_unused([name for name in stored if name not in needed], missing),
    ]


def _missing(missing: dict[str, Weight]) -> Iterator[Problem]:
    yield from (weight.if_missing for weight in missing.values() if weight.if_missing)
    if plain := [name for name, weight in missing.items() if not weight.if_missing]:
        yield Problem(
            f"{_subject(plain)} missing.",
            "The weights are incomplete, or the settings belong to another model. Download or export the model again.",
        )


def _misshapen(present: list[tuple[tuple[int, ...], Tensor]], settings: str) -> Iterator[Problem]:
    wrong = [(shape, tensor) for shape, tensor in present if tensor.shape != shape]
    if empty := [tensor.name for _, tensor in wrong if 0 in tensor.shape]:
        yield Problem(
            f"{_subject(empty)} empty.",
            "DeepSpeed ZeRO-3 saves such placeholders unless it gathers the weights. Run its zero_to_fp32.py.",
        )
    by_shapes: dict[tuple[tuple[int, ...], tuple[int, ...]], list[str]] = {}
    for shape, tensor in wrong:
        if 0 not in tensor.shape:
            by_shapes.setdefault((tensor.shape, shape), []).append(tensor.name)
    for (found, expected), names in by_shapes.items():
        yield Problem(
            f"{_subject(names)} of shape {list(found)}, but {settings} calls for {list(expected)}.",
            "Use the settings that these weights were saved with, or correct the size with --hf-overrides.",
        )


def _unrunnable(tensors: list[Tensor], encodings: Collection[str]) -> Iterator[Problem]:
    for encoding in sorted({tensor.encoding for tensor in tensors} - set(encodings)):
        names = [tensor.name for tensor in tensors if tensor.encoding == encoding]
        yield Problem(
            f"{_subject(names)} stored as {encoding}, which Loadstone cannot run.",
            "Use a copy of the model in F32, F16 or BF16, or a GGUF of it. If this one is quantised, "
            "its config.json has lost the quantization_config that says how.",
        )


def _packed_and_transposed(tensors: list[Tensor]) -> Iterator[Problem]:
    if names := [tensor.name for tensor in tensors if unadapted(tensor).encoding not in UNQUANTISED]:
        yield Problem(
            f"{_subject(names)} quantised, which Loadstone cannot run in a Conv1D layer.",
            "Use the model's unquantised weights, or a GGUF of it.",
        )


def _adapted_experts(spec: ModelSpec, checkpoint: Checkpoint) -> Iterator[Problem]:
    if not checkpoint.adapter:
        return
    experts = tuple(body.experts for body in spec.bodies if isinstance(body, Experts))
    tensors = (checkpoint.tensors.get(weight.source(checkpoint.layout).name) for weight in parts_of(experts, Weight))
    if names := list(dict.fromkeys(tensor.name for tensor in tensors if isinstance(tensor, Adapted))):
        yield Problem(
            f"{_subject(names)} changed by the adapter, and Loadstone cannot apply one to an expert.",
            "Merge the adapter into its base with PEFT's merge_and_unload(), and load the result.",
        )


def _unused(unused: list[str], missing: Collection[str]) -> Iterator[Problem]:
    def renamed(name: str) -> bool:
        parts = name.split(".")
        return f"model.{name}" in missing or any(".".join(parts[cut:]) in missing for cut in range(1, 4))

    explanations: list[tuple[Callable[[str], bool], str]] = [
        (
            lambda name: "lora_" in name.lower(),
            "That looks like a LoRA adapter that was never merged. Merge it with PEFT's merge_and_unload().",
        ),
        (renamed, "Only a prefix differs from the missing names. Save the model with save_pretrained(), unwrapped."),
        (
            lambda name: name.endswith(".bias"),
            "Dropping a bias gives wrong answers. If the model was trained with it, turn on its setting, "
            'such as --hf-overrides \'{"attention_bias": true}\' or "mlp_bias".',
        ),
        (
            lambda name: True,
            "Ignoring a tensor could give wrong answers. Check that the architecture and the number of layers "
            "in the settings are this model's, or save the model without the extra tensors.",
        ),
    ]
    for applies, fix in explanations:
        if names := [name for name in unused if applies(name)]:
            yield Problem(f"{_subject(names)} not part of this model.", fix)
        unused = [name for name in unused if not applies(name)]


def _subject(names: Sequence[str]) -> str:
    """The start of a sentence about these tensors, which names each kind of tensor before a second of any kind."""
    if len(names) == 1:
        return f"{printable(names[0])} is"
    kinds = {re.sub(r"\d+", "", name): name for name in reversed(names)}
    shown = list(dict.fromkeys([*sorted(kinds.values()), *names]))[:_MOST_NAMES_SHOWN]
    listing = ", ".join(map(printable, shown)) + (", ..." if len(names) > len(shown) else "")
    return f"{len(names)} tensors ({listing}) are"
