"""Which sets of weights a name could mean. An index is read only when it matters, since it may need a download."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from loadstone.checkpoint.folder import Folder
from loadstone.checkpoint.json_file import read_json
from loadstone.checkpoint.names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    USUAL_SAFETENSORS,
    cut_from,
    in_order,
    is_gguf_name,
    is_index,
    is_no_model,
)
from loadstone.checkpoint.weight_set import WeightSet, grouped, listed_by, weight_sets
from loadstone.errors import CheckpointError, Problem

# save_pretrained deletes an earlier save's shards, but not its index or single file. So a whole index is the later.
_USUAL = ("model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin")
_PART_NUMBER = re.compile(r"-\d{5}-of-\d{5}")


@dataclass(frozen=True)
class Choice:
    folder: Folder
    weights: WeightSet
    subfolder: str = ""

    @property
    def label(self) -> str:
        return f"{self.subfolder}/{self.weights.name}".removeprefix("/")

    @property
    def is_adapter(self) -> bool:
        return self.weights.name in ADAPTER_WEIGHTS


def untagged(folder: Folder, model_name: str) -> list[Choice]:
    """One set if custom decides, or else all of those between which only the user can."""
    here = [Choice(folder, weights) for weights in _best(folder, model_name)]
    if here and here[0].weights.is_gguf:
        return _all_ggufs(folder)
    # A GGUF may go by any name.
    found = here or _in_subfolders(folder, model_name) or _unmarked_ggufs(folder)
    if len(found) == 1 and found[0].folder.is_gguf(found[0].weights.name):
        return [replace(found[0], weights=replace(found[0].weights, is_gguf=True))]
    return found


def tagged(folder: Folder, tag: str, model_name: str) -> list[Choice]:
    """The sets that `tag` names outright, or else as a word: Q4_K is not Q4_K_M, nor F16 BF16."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag.casefold())}(?!_?[a-z0-9])")

    def among(options: list[Choice]) -> list[Choice]:
        exact = [choice for choice in options if choice.label.casefold() == tag.casefold()]
        return exact or [choice for choice in options if word.search(choice.label.casefold())]

    return among(_all_ggufs(folder)) or among(everything(folder, model_name))


def everything(folder: Folder, model_name: str) -> list[Choice]:
    here = [*weight_sets(folder, model_name), *_adapter(folder)]
    return [Choice(folder, weights) for weights in here if weights.files] + _in_subfolders(folder, model_name)


def _best(folder: Folder, model_name: str) -> list[WeightSet]:
    ggufs, adapter = _ggufs(folder), _adapter(folder)
    if ggufs and CONFIG not in folder.files and not adapter:
        return ggufs
    broken = []
    for name in (*_named_in_config(folder, model_name), *_USUAL):
        if name in folder.files:
            weights = listed_by(name, folder, model_name) if is_index(name) else WeightSet(name, (name,))
            if not weights.problem:
                return [weights]
            broken.append(weights)
    if found := [weights for weights in broken if weights.files][:1] or adapter:
        return found
    sets = [weights for weights in weight_sets(folder, model_name) if not weights.is_gguf]
    others = [weights for weights in sets if weights.files]
    # Mistral and Meta publish a consolidated copy under their own tensor names.
    own = [weights for weights in others if not weights.name.startswith("consolidated")]
    safetensors = [weights for weights in own if ".safetensors" in weights.name.lower()]
    return safetensors or ggufs or own or broken[:1] or others or sets[:1]


def _named_in_config(folder: Folder, model_name: str) -> list[str]:
    """transformers loads the safetensors file or index that transformers_weights names, whatever else is there."""
    unusual = {name for name in folder.files if ".safetensors" in name and not USUAL_SAFETENSORS.fullmatch(name)}
    if unusual and CONFIG in folder.files:
        with suppress(CheckpointError):  # It is reported when the settings are read.
            named = read_json(folder.fetch(CONFIG), model_name).get("transformers_weights")
            return [name for name in unusual if name == named]
    return []


def _ggufs(folder: Folder) -> list[WeightSet]:
    """Less any split copy of a file that is also here whole."""
    sets = grouped(name for name in folder.files if is_gguf_name(cut_from(name) or name) and not is_no_model(name))
    wholes = {weights.name for weights in sets if not _PART_NUMBER.search(weights.name)}
    return [found for found in sets if found.name in wholes or _PART_NUMBER.sub("", found.name) not in wholes]


def _adapter(folder: Folder) -> list[WeightSet]:
    names = [name for name in ADAPTER_WEIGHTS if name in folder.files]
    if names or ADAPTER_CONFIG not in folder.files:
        return [WeightSet(name, (name,)) for name in names[:1]]
    cause = f"There is an {ADAPTER_CONFIG}, but no {' or '.join(ADAPTER_WEIGHTS)}."
    return [WeightSet(ADAPTER_WEIGHTS[0], (), Problem(cause, "Copy the adapter's weights into its folder."))]


def _subfolders(folder: Folder) -> Iterator[tuple[str, Folder]]:
    return ((name, folder.inside(name)) for name in sorted(folder.subfolders, key=in_order))


def _all_ggufs(folder: Folder) -> list[Choice]:
    places = [("", folder), *_subfolders(folder)]
    return [Choice(place, weights, name) for name, place in places for weights in _ggufs(place)]


def _in_subfolders(folder: Folder, model_name: str) -> list[Choice]:
    return [
        Choice(inner, weights, name)
        for name, inner in _subfolders(folder)
        if inner.files & {CONFIG, ADAPTER_CONFIG} or _ggufs(inner)
        for weights in _best(inner, model_name)
    ]


def _unmarked_ggufs(folder: Folder) -> list[Choice]:
    names = [name for name in folder.files if not is_no_model(name) and folder.is_gguf(name)]
    return [Choice(folder, replace(weights, is_gguf=True)) for weights in grouped(names)]
