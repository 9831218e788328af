"""Reading a folder or a file on this machine into a Checkpoint."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loadstone.checkpoint.checkpoint import Checkpoint
from loadstone.checkpoint.files import reading
from loadstone.checkpoint.gguf import MAGIC, read_gguf
from loadstone.checkpoint.json_file import read_json
from loadstone.checkpoint.messages import listing, printable, refusal
from loadstone.checkpoint.safetensors import read_safetensors
from loadstone.checkpoint.settings import generation_in_config, generation_in_gguf, override_config, override_gguf
from loadstone.checkpoint.tensor import StoredTensor
from loadstone.checkpoint.weight_set import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    PICKLE_SUFFIXES,
    choose_for_tokenizer,
    choose_weights,
    is_gguf_name,
    pickle_refusal,
    shards_in_index,
    split_gguf_refusal,
)
from loadstone.errors import CheckpointError, Problem

logger = logging.getLogger(__name__)


def open_local(path: Path, model_name: str, overrides: Mapping[str, Any], weights: bool) -> Checkpoint:
    if path.is_dir():
        choose = choose_weights if weights else choose_for_tokenizer
        return open_chosen(path, choose(names_in(path), model_name), model_name, overrides, weights)
    with reading(path, model_name) as (file, _):
        is_gguf = file.read(len(MAGIC)) == MAGIC
    if is_gguf or is_gguf_name(path.name):
        return _open_gguf(path, model_name, overrides, weights)
    if path.suffix == ".safetensors":
        return open_chosen(path.parent, path.name if weights else None, model_name, overrides, weights)
    if path.suffix in PICKLE_SUFFIXES:
        raise pickle_refusal([path.name], model_name)
    raise refusal(
        model_name,
        f"{printable(path.name)} is neither a GGUF nor a safetensors file.",
        f"Give the model's weights, or the folder that holds them and {CONFIG}.",
    )


def open_chosen(
    folder: Path, chosen: str | None, model_name: str, overrides: Mapping[str, Any], weights: bool
) -> Checkpoint:
    """Open a folder whose weights are `chosen`; None asks for its settings alone."""
    if chosen and is_gguf_name(chosen):
        return _open_gguf(folder / chosen, model_name, overrides, weights)
    names = names_in(folder)
    config = read_config(folder, model_name, overrides) if weights or CONFIG in names else dict(overrides)
    if GENERATION_CONFIG in names:
        generation = read_json(folder / GENERATION_CONFIG, model_name)
    else:
        generation = generation_in_config(config)
    tensors = _read_weights(folder, chosen, names, model_name) if chosen else {}
    return Checkpoint(model_name, "hf", folder, config, generation, tensors)


def names_in(folder: Path) -> set[str]:
    """What a folder holds, less broken links and hidden files, such as the ._ twins that macOS leaves."""
    return {entry.name for entry in folder.iterdir() if not entry.name.startswith(".") and entry.exists()}


def read_config(folder: Path, model_name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not (folder / CONFIG).exists():
        raise refusal(
            model_name,
            f"There is no {CONFIG} beside the weights, so nothing says which model they belong to.",
            f"Copy {CONFIG} and the tokenizer's files from the original model into the folder with the weights.",
        )
    return override_config(read_json(folder / CONFIG, model_name), overrides)


def _open_gguf(path: Path, model_name: str, overrides: Mapping[str, Any], weights: bool) -> Checkpoint:
    metadata, tensors = read_gguf(path, model_name)
    # A file that llama.cpp has merged keeps the key, set to zero.
    if weights and metadata.get("split.count", 1) not in (0, 1):
        raise split_gguf_refusal(path.name, model_name)
    settings = override_gguf(metadata, overrides, model_name)
    return Checkpoint(model_name, "gguf", path, settings, generation_in_gguf(settings), tensors)


def _read_weights(folder: Path, chosen: str, names: set[str], model_name: str) -> dict[str, StoredTensor]:
    shards = shards_in_index(folder / INDEX, names, model_name) if chosen == INDEX else [chosen]
    if unused := sorted(name for name in names - {chosen, *shards} if name.endswith((".safetensors", INDEX))):
        logger.info("Loading %s, and leaving %s.", printable(chosen), listing(unused, 5))
    tensors: dict[str, StoredTensor] = {}
    problems: list[Problem] = []
    for shard in shards:
        try:
            found = read_safetensors(folder / shard, model_name)
        except CheckpointError as error:
            problems += error.problems
            continue
        if repeated := sorted(found.keys() & tensors.keys()):
            problems.append(
                Problem(
                    f"{printable(shard)} repeats tensors that other shards hold: {listing(repeated, 3)}.",
                    "The shards probably come from different saves. Download or save the model into an empty folder.",
                )
            )
        tensors |= found
    if problems:
        raise CheckpointError(model_name, problems)
    return tensors
