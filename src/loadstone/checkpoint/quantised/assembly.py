"""Finds a checkpoint's scheme, and joins each quantised matrix's tensors into one, from headers alone."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from loadstone.checkpoint.checkpoint import Checkpoint
from loadstone.checkpoint.json_file import read_json
from loadstone.checkpoint.messages import listing, printable
from loadstone.checkpoint.names import QUANTISATION_FILES
from loadstone.checkpoint.quantised.awq import awq
from loadstone.checkpoint.quantised.compressed_tensors import compressed_tensors
from loadstone.checkpoint.quantised.fp8 import fp8
from loadstone.checkpoint.quantised.gptq import gptq
from loadstone.checkpoint.quantised.gptq_zeros import FORMAT_KEYS
from loadstone.checkpoint.quantised.mxfp4 import mxfp4
from loadstone.checkpoint.quantised.options import USE_ANOTHER, Options
from loadstone.checkpoint.quantised.scheme import Misfit, Parts, Scheme
from loadstone.checkpoint.tensor import Tensor
from loadstone.errors import CheckpointError, Problem

logger = logging.getLogger(__name__)

SCHEMES: dict[str, Callable[[Options], Scheme]] = {
    "gptq": gptq,
    "awq": awq,
    "fp8": fp8,
    "fbgemm_fp8": fp8,
    "compressed-tensors": compressed_tensors,
    "mxfp4": mxfp4,
}

_OF_ACTIVATIONS = re.compile(
    r"((input|output|activation|k|v|kv|q|prob)_(scale|zero_point)|input_scale_ub|\w+_activation_scale)"
)


def scheme_problems(settings: Mapping[str, Any]) -> list[Problem]:
    """The faults that config.json shows by itself. `assemble` reports them too."""
    problems: list[Problem] = []
    if options := _in_config(settings, problems):
        _scheme(options)
    return list(dict.fromkeys(problems))


def assemble(checkpoint: Checkpoint) -> tuple[dict[str, Tensor], list[Problem]]:
    """The checkpoint's tensors, with one `<module>.weight` of outputs by inputs for each quantised matrix."""
    stored = dict(checkpoint.tensors)
    problems: list[Problem] = []
    options = _in_config(checkpoint.settings, problems) if checkpoint.layout == "hf" else None
    if options is None and not problems and any(name.endswith(".qweight") for name in stored):
        options = _in_sidecar(checkpoint, problems)
    elif options and str(options.values.get("quant_method")).strip().lower() == "gptq":
        options.values = _with_format_of_sidecar(options.values, checkpoint)
    scheme = _scheme(options) if options else None
    if options is None or scheme is None or problems:
        return stored, list(dict.fromkeys(problems))

    if unread := options.unread():
        logger.warning("Loadstone does not know %s, and reads the weights without it.", listing(unread, 10))
    if scheme.rounds_activations:
        logger.info(
            "This checkpoint also quantises its activations or its cache. Loadstone uses its weights exactly, "
            "and keeps the rest at its own precision, so results can differ slightly from a GPU's."
        )
        stored = {name: each for name, each in stored.items() if not _OF_ACTIVATIONS.fullmatch(name.rpartition(".")[2])}
    return _joined(checkpoint.name, stored, scheme)


def _joined(model: str, stored: dict[str, Tensor], scheme: Scheme) -> tuple[dict[str, Tensor], list[Problem]]:
    matrices: dict[str, Tensor] = {}
    misfits: dict[tuple[str, str], list[str]] = {}
    for name in list(stored):
        if name not in stored:
            continue
        module, _, part = name.rpartition(".")
        try:
            if (matrix := scheme.matrix(Parts(model, module, stored), part, stored[name])) is None:
                continue
            if matrix.name != name and matrix.name in stored:
                raise Misfit(f"there is a weight beside {part}", "Keep only one copy of the weights in the folder.")
            matrices[matrix.name] = matrix
        except Misfit as misfit:
            misfits.setdefault((misfit.fault, misfit.fix), []).append(module)
        del stored[name]
    problems = [Problem(f"In {listing(modules, 3)}, {fault}.", fix) for (fault, fix), modules in misfits.items()]
    return stored | matrices, problems


def _scheme(options: Options) -> Scheme | None:
    for key in ("load_in_4bit", "load_in_8bit"):  # Its older folders name no method.
        options.refuse_if_set(key, "bitsandbytes")
    method = None if options.problems else options.one_of("quant_method", SCHEMES)
    return None if method is None or options.problems else SCHEMES[method](options)


def _in_config(settings: Mapping[str, Any], problems: list[Problem]) -> Options | None:
    text = settings.get("text_config")
    for holder, key in [
        (settings, "quantization_config"),
        (text, "quantization_config"),
        (settings, "compression_config"),
    ]:
        values = holder.get(key) if isinstance(holder, Mapping) else None
        if values and isinstance(values, Mapping):
            return Options(values, key, problems)
        if values:
            problems.append(Problem(f"{key} is {printable(values, 80)}, which is not an object.", USE_ANOTHER))
            break
    return None


def _in_sidecar(checkpoint: Checkpoint, problems: list[Problem]) -> Options | None:
    if path := _sidecar(checkpoint):
        try:
            values = read_json(path, checkpoint.name)
        except CheckpointError as error:
            problems += error.problems
            return None
        # The oldest name no method, and only AutoAWQ's have these keys.
        method = "awq" if values.keys() & {"zero_point", "w_bit"} else "gptq"
        return Options({"quant_method": method, **values}, path.stem, problems)
    problems.append(
        Problem(
            "Its weights are quantised (qweight), but neither config.json nor a quantize_config.json says how.",
            "Put the model's quantize_config.json beside its weights, or pass --hf-overrides "
            '\'{"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}\' with its own values.',
        )
    )
    return None


def _with_format_of_sidecar(values: Mapping[str, Any], checkpoint: Checkpoint) -> Mapping[str, Any]:
    """No shape shows how GPTQ's zero points are stored, and settings that were copied by hand leave it out."""
    beside: dict[str, Any] = {}
    if path := _sidecar(checkpoint):
        with suppress(CheckpointError):  # transformers does not read it at all.
            beside = read_json(path, checkpoint.name)
    lacking = [key for keys in (FORMAT_KEYS, ("meta",)) if not any(map(values.get, keys)) for key in keys]
    return {**values, **{key: beside.get(key) for key in lacking}}


def _sidecar(checkpoint: Checkpoint) -> Path | None:
    folder = checkpoint.files[0].parent if checkpoint.files else checkpoint.path  # `path` may be an adapter's.
    return next((folder / name for name in QUANTISATION_FILES if (folder / name).is_file()), None)
