"""Opening a PEFT adapter together with the base model that it names."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loadstone.checkpoint.checkpoint import Adapter, Checkpoint
from loadstone.checkpoint.folder import Folder
from loadstone.checkpoint.json_file import read_json
from loadstone.checkpoint.messages import Faults, listing, printable, refusal
from loadstone.checkpoint.names import (
    ADAPTER_CONFIG,
    BESIDE_WEIGHTS,
    GENERATION_CONFIG,
    TEMPLATE_FILES,
    TEMPLATE_FOLDER,
    VOCABULARY_FILES,
)
from loadstone.checkpoint.request import Request
from loadstone.checkpoint.shards import read_shards
from loadstone.checkpoint.weight_set import NO_WEIGHTS, WeightSet
from loadstone.errors import CheckpointError, Problem

logger = logging.getLogger(__name__)

BASE_KEY = "base_model_name_or_path"

_NAME_THE_BASE = f"""Say where the base model is with --hf-overrides '{{"{BASE_KEY}": "PATH OR HUB ID"}}'."""


def open_adapter(folder: Folder, weights: WeightSet, request: Request) -> Checkpoint:
    """The base's Checkpoint under the adapter's name, with whatever the adapter brings in place of the base's."""
    if request.open_base is None and not request.adapter_alone:
        raise refusal(request.name, "It is an adapter itself.", "Merge it into its own base with merge_and_unload().")
    if ADAPTER_CONFIG not in folder.files:
        cause = f"{weights.name} has no {ADAPTER_CONFIG} beside it, so nothing says how to apply it."
        raise refusal(request.name, cause, "Copy that file from where the adapter was saved.")
    settings = read_json(folder.fetch(ADAPTER_CONFIG), request.name)
    weights = weights if request.weights else NO_WEIGHTS
    folder.fetch_model(weights.files)
    faults = Faults(request.name, weights.problem, folder.problem_with_links(BESIDE_WEIGHTS))
    adapter = Adapter(settings, read_shards(folder, weights, faults))
    files = tuple(folder.path / name for name in weights.files)
    if request.adapter_alone:
        faults.refuse_if_any()
        _warn_of_what_is_shared(folder, request.name)
        return Checkpoint(request.name, "hf", folder.path, {}, {}, {}, adapter, files)
    generation: Mapping[str, Any] | None = None
    if GENERATION_CONFIG in folder.files:
        with faults.noted():
            generation = read_json(folder.path / GENERATION_CONFIG, request.name)
    has_vocabulary = not folder.files.isdisjoint(VOCABULARY_FILES)
    try:
        # A base is not worth downloading for an adapter that will be refused.
        base = _open_base(settings, folder.path, replace(request, headers_only=True) if faults.problems else request)
    except CheckpointError as error:
        if request.weights or not has_vocabulary:
            raise CheckpointError(request.name, [*faults.problems, *error.problems]) from None
        logger.warning("%s Only the adapter's own tokenizer files are used.", error.problems[0].cause)
        base = Checkpoint(request.name, "hf", folder.path, {}, {}, {})
    faults.refuse_if_any()

    generation = base.generation if generation is None else generation
    joined = replace(base, name=request.name, generation=generation, adapter=adapter, files=(*base.files, *files))
    if base.layout == "gguf":
        if has_vocabulary:
            logger.warning("The tokenizer and chat template are those inside the base's GGUF, not the adapter's.")
        return joined
    path = folder.path if has_vocabulary else base.path
    templates = folder.path if _has_template(folder, request.name) else base.path
    return replace(joined, path=path, template_folder=None if templates == path else templates)


def _warn_of_what_is_shared(folder: Folder, model_name: str) -> None:
    own = {*VOCABULARY_FILES, *TEMPLATE_FILES, GENERATION_CONFIG, "tokenizer_config.json"} & folder.files
    if own:
        logger.warning(
            "All requests use the base's tokenizer, chat template and sampling defaults, so %s of %s is not read.",
            *(listing(sorted(own)), printable(model_name)),
        )


def _open_base(settings: Mapping[str, Any], adapter_folder: Path, request: Request) -> Checkpoint:
    assert request.open_base is not None
    overrides = dict(request.overrides)
    is_users = BASE_KEY in overrides
    name = overrides.pop(BASE_KEY, settings.get(BASE_KEY))
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        source = "The override" if is_users else ADAPTER_CONFIG
        cause = f"{source} does not name the adapter's base model: {BASE_KEY} is {printable(repr(name))}."
        raise refusal(request.name, cause, _NAME_THE_BASE)
    name, revision = str(name), None
    if not is_users:
        # os.path's functions, unlike Path's, do not raise for a name that no file could have.
        places = (str(adapter_folder / name), os.path.expanduser(name))  # noqa: PTH111
        found = next(filter(os.path.exists, places), None)
        name = found or name
        revision = str(settings["revision"]) if settings.get("revision") and not found else None
    try:
        base = request.open_base(replace(request, name=name, revision=revision, overrides=overrides, open_base=None))
    except CheckpointError as error:
        *others, last = (Problem(f"The base model {printable(name)}: {p.cause}", p.fix) for p in error.problems)
        raise CheckpointError(request.name, [*others, Problem(last.cause, f"{last.fix} {_NAME_THE_BASE}")]) from None
    logger.info("%s is an adapter of %s.", printable(request.name), printable(name))
    return base


def _has_template(folder: Folder, model_name: str) -> bool:
    if not folder.files.isdisjoint(TEMPLATE_FILES) or TEMPLATE_FOLDER in folder.subfolders:
        return True
    name = "tokenizer_config.json"
    return name in folder.files and bool(read_json(folder.path / name, model_name).get("chat_template"))
