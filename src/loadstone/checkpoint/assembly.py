"""Reading a folder's chosen weights, and the settings beside them, into a Checkpoint."""

import logging
from typing import Any

from loadstone.checkpoint.adapter_folder import BASE_KEY, open_adapter
from loadstone.checkpoint.checkpoint import Checkpoint
from loadstone.checkpoint.choice import choose, choose_for_tokenizer, log_what_is_left
from loadstone.checkpoint.folder import Folder
from loadstone.checkpoint.generation import generation_in_config, generation_in_gguf
from loadstone.checkpoint.json_file import read_json
from loadstone.checkpoint.messages import Faults, printable, refusal
from loadstone.checkpoint.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BESIDE_WEIGHTS, CONFIG, GENERATION_CONFIG
from loadstone.checkpoint.options import Choice, everything
from loadstone.checkpoint.overrides import override_config, override_gguf
from loadstone.checkpoint.request import Request
from loadstone.checkpoint.shards import read_parts, read_shards
from loadstone.checkpoint.weight_set import NO_WEIGHTS, WeightSet
from loadstone.errors import CheckpointError

logger = logging.getLogger(__name__)


def open_folder(folder: Folder, tag: str | None, request: Request) -> Checkpoint:
    if not request.weights:
        return open_choice(choose_for_tokenizer(folder, tag, request.name), request)
    if request.adapter_alone and tag is None:
        adapters = [choice for choice in everything(folder, request.name) if choice.is_adapter]
        if not (adapters or ADAPTER_CONFIG in folder.files):
            raise _no_adapter("This folder", request)
        if adapters and not adapters[0].subfolder:  # Even beside the model that it was merged into.
            return open_choice(adapters[0], request)
    choice = choose(folder, tag, request.name)
    log_what_is_left(choice)
    adapter = next((name for name in ADAPTER_WEIGHTS if name in choice.folder.files), None)
    if adapter and not choice.is_adapter and request.open_base and tag is None:
        logger.warning("The adapter beside this model is not applied. If it was not merged in, name %s.", adapter)
    return open_choice(choice, request)


def open_choice(choice: Choice, request: Request) -> Checkpoint:
    if choice.is_adapter:
        return open_adapter(choice.folder, choice.weights, request)
    if request.adapter_alone:
        raise _no_adapter(printable(choice.label), request)
    if BASE_KEY in request.overrides:
        raise refusal(request.name, f"The override {BASE_KEY} is for adapters, and this is none.", "Leave it out.")
    if choice.weights.is_gguf:
        return _open_gguf(choice.folder, choice.weights, request)
    return _open_hf(choice.folder, choice.weights if request.weights else NO_WEIGHTS, request)


def _no_adapter(subject: str, request: Request) -> CheckpointError:
    fix = f"Give the folder that PEFT saved, with {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}. It fits a GGUF base too."
    return refusal(request.name, f"{subject} is not a PEFT adapter.", fix)


def _open_hf(folder: Folder, weights: WeightSet, request: Request) -> Checkpoint:
    faults = Faults(request.name, weights.problem, folder.problem_with_links(BESIDE_WEIGHTS))
    config: dict[str, Any] = dict(request.overrides)
    if CONFIG in folder.files:
        with faults.noted():
            config = override_config(read_json(folder.fetch(CONFIG), request.name), request.overrides)
            if request.approve and request.weights and folder.is_remote:
                request.approve(config)
    elif request.weights and CONFIG not in folder.broken_links:
        faults.add(
            f"There is no {CONFIG} beside the weights, so nothing says which model they belong to.",
            f"Copy {CONFIG} and the tokenizer's files from the original model into the folder with the weights.",
        )
    elif folder.is_remote and folder.files.isdisjoint(BESIDE_WEIGHTS):
        faults.add("This repository has no tokenizer files.", "Give the id of the original model.")
    if folder.is_remote and not request.headers_only:
        faults.refuse_if_any()
    folder.fetch_model(weights.files)

    generation = generation_in_config(config)
    if GENERATION_CONFIG in folder.files:
        with faults.noted():
            generation = read_json(folder.path / GENERATION_CONFIG, request.name)
    tensors = read_shards(folder, weights, faults)
    faults.refuse_if_any()
    files = tuple(folder.path / name for name in weights.files)
    return Checkpoint(request.name, "hf", folder.path, config, generation, tensors, files=files)


def _open_gguf(folder: Folder, weights: WeightSet, request: Request) -> Checkpoint:
    faults = Faults(request.name, weights.problem)
    if folder.is_remote and not request.headers_only:
        faults.refuse_if_any()
    folder.fetch_model(weights.files, alone=True)
    metadata, tensors = read_parts(folder, weights, faults)
    # The first part holds the whole tokenizer.
    if not request.weights and metadata and not metadata.get("split.no"):
        faults = Faults(request.name)
    if "general.architecture" in metadata or not faults.problems:
        with faults.noted():
            metadata = override_gguf(metadata, request.overrides, request.name)
    faults.refuse_if_any()
    files = tuple(folder.path / name for name in weights.files)
    return Checkpoint(request.name, "gguf", files[0], metadata, generation_in_gguf(metadata), tensors, files=files)
