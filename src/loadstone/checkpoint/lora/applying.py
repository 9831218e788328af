"""Puts an adapter's tensors over its base's, and accounts for every one of them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from loadstone.checkpoint.checkpoint import Adapter
from loadstone.checkpoint.encodings import FLOATS
from loadstone.checkpoint.lora import factors
from loadstone.checkpoint.lora.contents import Canonical, Contents, Module
from loadstone.checkpoint.lora.patterns import BadPattern
from loadstone.checkpoint.lora.settings import MERGE, read_settings
from loadstone.checkpoint.lora.targets import Targets
from loadstone.checkpoint.messages import listing
from loadstone.checkpoint.tensor import Tensor
from loadstone.errors import Problem

_WRONG_BASE = "Check that its base is the model that it was trained on (base_model_name_or_path, adapter_config.json)."
_WRONG_CONFIG = "Use the adapter_config.json that was saved with these tensors, or save the adapter again."

# The end of a sentence about some tensors, and the fix.
_UNKNOWN = ("cannot be placed in the base model", f"{_WRONG_BASE} If it is: {MERGE}")
_UNCALLED_FOR = ("would be ignored under the settings in adapter_config.json", _WRONG_CONFIG)
_MISSING = ("should be there under the settings in adapter_config.json, but cannot be found", _WRONG_CONFIG)
_NOT_FLOATS = (f"must be stored as one of {', '.join(FLOATS)}", "Save the adapter in one of those types.")
_NO_BIAS = ("would add a bias (lora_bias) to a layer that has none", "Run it with PEFT, or train it without lora_bias.")
_DORA = ("would apply DoRA (use_dora) to an embedding, a quantised matrix or a GGUF, which is not implemented", MERGE)


def apply_adapter(
    adapter: Adapter, tensors: Mapping[str, Tensor], canonical: Canonical, ties: Mapping[str, str]
) -> tuple[dict[str, Tensor], list[Problem]]:
    """The base's tensors with the changed ones replaced, and every fault. No tensor is read.

    `canonical` gives the name in `tensors` for any spelling of it, or None for a part of the model that is skipped.
    `ties` leads from a name that is not stored to the one whose values it shares.
    """
    settings, problems = read_settings(adapter.settings)
    if settings is None:
        return dict(tensors), problems
    overlay = _Overlay(settings, Contents(adapter.tensors, canonical), tensors, ties)
    try:
        result = overlay.apply()
    except BadPattern as error:
        fix = "List the modules by name instead."
        return dict(tensors), [*problems, Problem(f"In adapter_config.json, the pattern {error}.", fix)]
    for (fault, fix), names in overlay.faults.items():
        count = f"{len(names)} tensors" if len(names) > 1 else "tensor"
        problems.append(Problem(f"The adapter's {count} {listing(names, 3)} {fault}.", fix))
    if not problems and result == tensors:
        problems.append(Problem("The adapter changes nothing in the text model.", f"Load its base. {_WRONG_BASE}"))
    return result, problems


class _Overlay:
    def __init__(
        self, settings: Mapping[str, Any], contents: Contents, base: Mapping[str, Tensor], ties: Mapping[str, str]
    ) -> None:
        self._settings, self._contents, self._targets = settings, contents, Targets(settings, len(base))
        self._ties = {name: source for name, source in ties.items() if name not in base and source in base}
        self._tensors = {**base, **{name: base[source] for name, source in self._ties.items()}}
        self.faults: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    def apply(self) -> dict[str, Tensor]:
        names = dict.fromkeys(name.rpartition(".")[0] for name in self._tensors)
        modules = {name: self._contents.modules.get(name) or Module(self._contents.spelling(name)) for name in names}
        strangers = [module for name, module in self._contents.modules.items() if name not in modules]
        lost = [tensor.name for module in strangers for tensor in (*module.factors.values(), *module.copies.values())]
        for name in (*self._contents.strangers, *lost):
            self.faults[_UNKNOWN].append(name)

        saved = {name for name, module in modules.items() if self._holds(self._targets.is_saved_whole, name, module)}
        for name, module in modules.items():
            self._load_in_place(name, module, name in saved)
        for name in filter(saved.__contains__, modules):
            self._load_saved_module(name, modules[name])
        for name, module in modules.items():
            if (adapted := self._holds(self._targets.is_adapted, name, module)) or module.factors:
                self._adapt(name, module, adapted)
        for name, source in self._ties.items():
            if self._tensors[name] is self._tensors[source]:
                del self._tensors[name]
        return self._tensors

    def _load_in_place(self, name: str, module: Module, saved_whole: bool) -> None:
        """PEFT writes trained biases and resized embeddings over the base's own, and so over what is tied to them."""
        setting = self._settings["bias"]
        for end, copy in module.copies.items():
            holder, _, kind = end.rpartition(".")
            key = f"{name}.{kind}"
            if key not in self._tensors:
                self.faults[_UNKNOWN].append(copy.name)
            elif holder == "modules_to_save" and not saved_whole:
                self.faults[_UNCALLED_FOR].append(copy.name)
            elif holder in ("base_layer", "original_module") or not saved_whole:
                self._replace(key, copy)
                for other in self._tied_to(key):
                    if not self._contents.modules.get(other.removesuffix(".weight"), Module("")).copies:
                        self._tensors[other] = self._tensors[key]
        trained = setting == "all" or (setting == "lora_only" and bool(module.factors))
        if trained and self._is_parameter(name, "bias") and not any(end.endswith("bias") for end in module.copies):
            self.faults[_MISSING].append(f"{module.spelling}.bias")

    def _load_saved_module(self, name: str, module: Module) -> None:
        """A module in modules_to_save is a copy of its own, which nothing is tied to."""
        for kind in ("weight", "bias"):
            if self._is_parameter(name, kind):
                if copy := module.copies.get(kind) or module.copies.get(f"modules_to_save.{kind}"):
                    self._replace(f"{name}.{kind}", copy)
                else:
                    self.faults[_MISSING].append(f"{module.spelling}.{kind}")

    def _is_parameter(self, name: str, kind: str) -> bool:
        """A bias without a weight is a buffer, such as GPT-2's causal mask, and PEFT saves none."""
        return f"{name}.{kind}" in self._tensors and f"{name}.weight" in self._tensors

    def _replace(self, key: str, copy: Tensor) -> None:
        # A vocabulary may have been resized. The audit compares it with the settings.
        expected = self._tensors[key].shape
        resizable = len(expected) == 2 and (factors.is_embedding(key.removesuffix(".weight")) or "lm_head" in key)
        if self._fits(copy, (*copy.shape[:1], expected[1]) if resizable else expected):
            self._tensors[key] = copy

    def _adapt(self, name: str, module: Module, called_for: bool) -> None:
        weight, found = self._tensors.get(f"{name}.weight"), module.factors
        shapes = {}
        if weight and len(weight.shape) == 2 and called_for:
            options = {"dora": self._settings["use_dora"], "bias": self._settings["lora_bias"]}
            shapes = factors.factor_shapes(name, weight, self._targets.rank(module.spelling), **options)
        for end in sorted(found.keys() ^ shapes.keys()):
            self.faults[_MISSING if end in shapes else _UNCALLED_FOR].append(f"{module.spelling}.{end}")
        fitting = [end for end, shape in shapes.items() if end in found and self._fits(found[end], shape)]
        if not (weight and shapes and len(fitting) == len(shapes) == len(found)):
            return
        scale, bias = self._targets.scale(module.spelling), self._tensors.get(f"{name}.bias")
        if factors.MAGNITUDE in found and (factors.is_embedding(name) or weight.encoding not in FLOATS):
            self.faults[_DORA].append(found[factors.MAGNITUDE].name)
        elif factors.BIAS in found and (bias is None or bias.shape != shapes[factors.BIAS]):
            self.faults[_NO_BIAS].append(found[factors.BIAS].name)
        else:
            self._tensors[f"{name}.weight"] = factors.adapted_weight(name, weight, found, scale)
            if bias and factors.BIAS in found:
                self._tensors[f"{name}.bias"] = factors.adapted_bias(bias, found[factors.BIAS], scale)

    def _fits(self, tensor: Tensor, shape: tuple[int, ...]) -> bool:
        if tensor.shape != shape:
            fault = f"should have the shape {list(shape)} to fit the base and the rank, not {list(tensor.shape)}"
            self.faults[fault, f"{_WRONG_BASE} Check r and rank_pattern too."].append(tensor.name)
        elif tensor.encoding not in FLOATS:
            self.faults[_NOT_FLOATS].append(tensor.name)
        return tensor.shape == shape and tensor.encoding in FLOATS

    def _tied_to(self, key: str) -> list[str]:
        source = self._ties.get(key, key)
        return [other for other in (source, *self._ties) if other != key and self._ties.get(other, other) == source]

    def _holds(self, rule: Callable[[str], bool], name: str, module: Module) -> bool:
        """Whether a rule applies to the module, or under ensure_weight_tying to one that it is tied to."""
        if rule(module.spelling):
            return True
        tied = self._tied_to(f"{name}.weight") if self._settings["ensure_weight_tying"] else []
        return any(rule(self._contents.spelling(each.removesuffix(".weight"))) for each in tied)
