"""Choosing one set of weights from file names alone, so that a folder and a hub repository agree."""

import re
from collections.abc import Collection
from pathlib import Path

from loadstone.checkpoint.json_file import read_json
from loadstone.checkpoint.messages import listing, printable, refusal
from loadstone.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "merges.txt")

_SHARD = re.compile(r".*-\d{5}-of-(?P<count>\d{5})\.safetensors")
_GGUF_PART = re.compile(r".*-\d{5}-of-(?!00001)\d{5}\.gguf")


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def choose_weights(names: Collection[str], model_name: str) -> str:
    """The file that holds or lists the weights: a safetensors file, an index or a GGUF."""
    # This is transformers' order, which makes an index that is left from another sharding harmless.
    for usual in (SINGLE_FILE, INDEX):
        if usual in names:
            return usual
    if "adapter_config.json" in names:
        raise refusal(
            model_name,
            "This is a LoRA or other PEFT adapter (it has adapter_config.json), not a whole model.",
            "Merge it into its base with PEFT's merge_and_unload(), call save_pretrained(), and load that folder.",
        )
    safetensors = sorted(name for name in names if name.endswith(".safetensors"))
    if safetensors:
        return _only_safetensors(safetensors, model_name)
    ggufs = _gguf_models(names)
    if ggufs:
        return _only_gguf(ggufs, model_name)
    pickles = sorted(name for name in names if name.endswith(PICKLE_SUFFIXES) and name != "training_args.bin")
    if pickles:
        raise pickle_refusal(pickles, model_name)
    raise refusal(
        model_name,
        f"There are no weights: no {SINGLE_FILE}, {INDEX} or .gguf file. "
        + (f"It holds {listing(sorted(names), 10)}." if names else "It is empty."),
        "Give the folder that directly holds the weights, or a GGUF file.",
    )


def choose_for_tokenizer(names: Collection[str], model_name: str) -> str | None:
    """The GGUF to read the tokenizer from, or None where it has files of its own."""
    ggufs = _gguf_models(names)
    if not ggufs or any(name in names for name in VOCABULARY_FILES):
        return None
    return _only_gguf(ggufs, model_name)


def shards_in_index(index: Path, present: Collection[str], model_name: str) -> list[str]:
    """The files that an index lists, all of which must be `present` beside it."""
    weight_map = read_json(index, model_name).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(f, str) for f in weight_map.values())):
        raise refusal(model_name, f"{INDEX} has no weight_map from tensors to files.", "Download it again.")
    shards = sorted(set(weight_map.values()))
    # `present` has bare names only, so an index cannot lead out of its folder.
    if missing := [shard for shard in shards if shard not in present]:
        raise refusal(
            model_name,
            f"{len(missing)} of the {len(shards)} files that {INDEX} lists cannot be found: {listing(missing, 300)}.",
            "The download, upload or copy is incomplete. Put each of them beside the index.",
        )
    return shards


def pickle_refusal(names: Collection[str], model_name: str) -> CheckpointError:
    return refusal(
        model_name,
        f"Weights in PyTorch's pickle format cannot be read: {listing(names, 5)}.",
        "Load the model in transformers and call save_pretrained(), which writes safetensors; or use a GGUF of it.",
    )


def split_gguf_refusal(name: str, model_name: str) -> CheckpointError:
    return refusal(
        model_name,
        f"{printable(name)} is one part of a split GGUF, and only whole files can be read.",
        "Join the parts with llama.cpp's `llama-gguf-split --merge FIRST_PART OUT.gguf`, and load OUT.gguf.",
    )


def _gguf_models(names: Collection[str]) -> list[str]:
    """The GGUF files, less the vision projectors that are published beside a model."""
    return sorted(name for name in names if is_gguf_name(name) and "mmproj" not in name.lower())


def _only_safetensors(names: list[str], model_name: str) -> str:
    shards = [match[0] for match in map(_SHARD.fullmatch, names) if match and int(match["count"]) > 1]
    if shards:
        raise refusal(
            model_name,
            f"There are shards, such as {printable(shards[0])}, but no {INDEX} that lists them.",
            "Download the index from where the shards came from, and put it beside them under that name.",
        )
    if len(names) > 1:
        raise refusal(
            model_name,
            f"There are several safetensors files, and none is {SINGLE_FILE}: {listing(names)}.",
            f"Give the path of the one to load, on this machine and with {CONFIG} beside it.",
        )
    return names[0]


def _only_gguf(names: list[str], model_name: str) -> str:
    if all(map(_GGUF_PART.fullmatch, names)):
        raise split_gguf_refusal(names[0], model_name)
    if len(names) > 1:
        raise refusal(
            model_name,
            f"There are {len(names)} GGUF files to choose from: {listing(names)}.",
            "Give the path of one. From the hub, `hf download REPOSITORY FILE` fetches one and prints its path.",
        )
    return names[0]
