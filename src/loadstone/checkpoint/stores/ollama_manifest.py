"""Opening the layers that an Ollama manifest lists. Each is a blob that is named for its SHA-256."""

import logging
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from loadstone.checkpoint.assembly import open_choice
from loadstone.checkpoint.checkpoint import Checkpoint
from loadstone.checkpoint.folder import Folder
from loadstone.checkpoint.json_file import read_json
from loadstone.checkpoint.messages import Faults, listing, printable, refusal
from loadstone.checkpoint.options import Choice
from loadstone.checkpoint.request import Request
from loadstone.checkpoint.weight_set import WeightSet
from loadstone.errors import CheckpointError

logger = logging.getLogger(__name__)

_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_KIND_PREFIX = "application/vnd.ollama.image."
# Ollama's parameters, and generation_config.json's names.
_DEFAULTS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "mirostat")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "repeat_last_n")},
    **{name: name for name in ("mirostat_tau", "mirostat_eta")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_new_tokens",
}
# Layers that change what Ollama answers.
_NOT_APPLIED = {
    "system": "system prompt is not used. Send it as a system message",
    "messages": "example messages are not used. Send them with the chat",
}
_LEFT = {"template": "its Go template", "prompt": "its Go template", "projector": "its vision projector"}


def open_manifest(path: Path, blobs: Path, request: Request) -> Checkpoint:
    layers = _layers(path, blobs, request.name)
    models, adapters, parameters = (layers.pop(kind, []) for kind in ("model", "adapter", "params"))
    if not models:
        raise refusal(
            request.name,
            f"Ollama's copy of this model is not a GGUF: its layers are {listing(layers) or 'missing'}.",
            "Pull a tag that is one, or give the model's hub id.",
        )
    faults = Faults(request.name)
    if adapters and request.weights:
        faults.add(
            "In Ollama this model has an ADAPTER, and an adapter in GGUF cannot be applied.",
            "Give the PEFT folder that the adapter was made from, or merge it with llama.cpp's llama-export-lora. "
            f"The model without it is {printable(blobs / models[0], 1000)}.",
        )
    if missing := [name for name in [*models, *parameters] if not (blobs / name).exists()]:
        faults.add(f"{printable(blobs, 1000)} lacks {listing(missing)}.", _pull_again(request.name))
        faults.refuse_if_any()
    given: dict[str, Any] = {}
    for name in parameters:
        with faults.noted():
            given |= read_json(blobs / name, request.name)
    with faults.noted():
        checkpoint = open_choice(Choice(Folder(blobs), WeightSet(models[0], tuple(models), is_gguf=True)), request)
    faults.refuse_if_any()

    logger.info("Found %s in Ollama's store, %s.", request.name, printable(blobs.parent, 1000))
    if not request.weights:
        return checkpoint
    _log_unused(layers.keys() - {"license"})
    return replace(checkpoint, generation={**checkpoint.generation, **_defaults(given)})


def _layers(path: Path, blobs: Path, model_name: str) -> dict[str, list[str]]:
    """The names of the blobs of each kind, in order."""
    manifest = read_json(path, model_name)
    if "manifests" in manifest:  # One for each of Ollama's runners, of which only some were pulled.
        children = sorted(_objects(manifest["manifests"], model_name), key=lambda c: c.get("runner") != "llamacpp")
        ggufs = [child for child in children if child.get("format", "gguf") == "gguf"]
        pulled = [child for child in ggufs if child.get("layers") or (blobs / _blob(child, model_name)).exists()]
        if not pulled:
            return {}
        manifest = pulled[0] if pulled[0].get("layers") else read_json(blobs / _blob(pulled[0], model_name), model_name)
    layers = defaultdict(list)
    for layer in _objects(manifest.get("layers"), model_name):
        layers[str(layer.get("mediaType")).removeprefix(_KIND_PREFIX)].append(_blob(layer, model_name))
    return layers


def _objects(value: object, model_name: str) -> list[dict[str, Any]]:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return value
    raise _damaged("lists no layers", model_name)


def _blob(layer: dict[str, Any], model_name: str) -> str:
    if digest := _DIGEST.fullmatch(str(layer.get("digest"))):
        return f"sha256-{digest[1]}"
    raise _damaged(f"has the invalid digest {printable(layer.get('digest'))}", model_name)


def _damaged(fault: str, model_name: str) -> CheckpointError:
    return refusal(model_name, f"Ollama's manifest of this model {fault}.", _pull_again(model_name))


def _pull_again(model_name: str) -> str:
    return f"Run `ollama pull {model_name}`, or create the model again."


def _defaults(parameters: dict[str, Any]) -> dict[str, Any]:
    if isinstance(limit := parameters.get("num_predict"), int) and limit <= 0:  # No limit.
        del parameters["num_predict"]
    if used := sorted(parameters.keys() & _DEFAULTS.keys()):
        logger.info("Ollama's parameters are the defaults for %s.", listing(used))
    if unused := sorted(parameters.keys() - _DEFAULTS.keys()):
        logger.warning("These of Ollama's parameters are not used: %s.", listing(unused))
    return {_DEFAULTS[name]: parameters[name] for name in used}


def _log_unused(kinds: set[str]) -> None:
    for kind in sorted(kinds & _NOT_APPLIED.keys()):
        logger.warning("Ollama's %s.", _NOT_APPLIED[kind])
    if left := sorted({_LEFT.get(kind, f"its {kind} layer") for kind in kinds - _NOT_APPLIED.keys()}):
        logger.info("Not used from Ollama: %s. Any chat template comes from the GGUF.", listing(left))
