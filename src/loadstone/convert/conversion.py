"""One conversion from start to end."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loadstone.checkpoint import printable
from loadstone.checkpoint.encodings import FLOATS, UNQUANTISED
from loadstone.checkpoint.quantising.mixes import MIXES, SHORT_NAMES
from loadstone.convert.destination import Destination
from loadstone.convert.errors import ConversionError, OutputError, Unconvertible
from loadstone.convert.original import open_original
from loadstone.convert.stream import Plan
from loadstone.convert.to_gguf import plan_gguf
from loadstone.convert.to_safetensors import plan_safetensors
from loadstone.engine.settings import EngineSettings
from loadstone.errors import SettingsError
from loadstone.families.quiet import quietly
from loadstone.progress import Progress, no_progress
from loadstone.resources import usable_cores

logger = logging.getLogger(__name__)

_OTHER_NAMES = {"FLOAT32": "F32", "FLOAT16": "F16", "BFLOAT16": "BF16", "FP32": "F32", "FP16": "F16"} | SHORT_NAMES
_OTHER_NAMES |= {f"Q{bits}_K": f"Q{bits}_K_M" for bits in (3, 4, 5)}
_TYPE_IN_NAME = re.compile(r"(?:^|[-._ ])(B?F16|F32|[IT]?Q\d_(?:K_)?[0-9A-Z]{1,3})\.GGUF$")
_FILES_OF_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")


@dataclass(frozen=True)
class ConvertSettings:
    source: EngineSettings
    """The model, and how it is opened."""
    out: str
    other_files: Sequence[str] = ()
    """The rest of a pattern that a shell has expanded."""
    type: str | None = None
    max_shard_size: int | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class Written:
    nbytes: int
    tensor_types: Counter[str]


DEFAULT_SHARD_BYTES = 5 * 10**9


def convert(settings: ConvertSettings, progress: Progress = no_progress) -> Written:
    _require_files(settings)
    destination = _destination(settings)
    kind, shard_bytes = _type(settings, destination), _shard_bytes(settings, destination)
    # Before the model is opened, which may mean downloading it.
    destination.protect(Path(name) for name in (settings.source.model, *settings.other_files))
    destination.require_free()
    original = open_original(settings.source, settings.other_files, progress)
    destination.protect(original.inputs())
    try:
        with quietly():
            plan = plan_safetensors(original, kind, shard_bytes) if destination.is_folder else plan_gguf(original, kind)
        _warn_of_requantising(plan)
        with destination.staged(plan.tensor_bytes + plan.other_bytes) as path, quietly():
            plan.carry_out(path, settings.source.threads or usable_cores(), progress)
            original.files.require_unchanged()
            nbytes = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    except Unconvertible as refusal:
        raise ConversionError(f"{original.checkpoint.name} ({original.family})", refusal.problems) from None
    return Written(nbytes, Counter(planned.encoding for planned in plan.tensors))


def _require_files(settings: ConvertSettings) -> None:
    """A shell expands a pattern only into names that exist, so any other word is a slip."""
    names = (settings.source.model, *settings.other_files) if settings.other_files else ()
    if absent := next((name for name in names if not os.path.lexists(name)), None):
        raise SettingsError(
            f"Of several names, all but the last are taken for one model's files, and {printable(absent, 1000)} "
            "is no file. Give one model and then the output, a type with --type, and quotes around a name with spaces."
        )


def _destination(settings: ConvertSettings) -> Destination:
    if not settings.out.strip():
        raise OutputError("The output has no name. Give a folder, or a file whose name ends in .gguf.")
    path = Path(os.path.expanduser(settings.out)).absolute()  # noqa: PTH111 (Path's raises for an unknown user.)
    if path.suffix.lower() in _FILES_OF_WEIGHTS:
        raise OutputError(
            f"The output, which is the last name given, is {printable(settings.out)}. Safetensors need their settings "
            "and tokenizer beside them, so give a folder for them, or a file whose name ends in .gguf."
        )
    return Destination(path, not path.name.lower().endswith(".gguf"), settings.overwrite)


def _type(settings: ConvertSettings, destination: Destination) -> str | None:
    named = None if destination.is_folder else _TYPE_IN_NAME.search(destination.path.name.upper())
    given = settings.type if settings.type is not None else named and named[1]
    if given is None:
        return None
    kind = _OTHER_NAMES.get(given.strip().upper(), given.strip().upper())
    if kind not in MIXES:
        where = "--type is" if settings.type is not None else "The output's name asks for"
        raise SettingsError(f"{where} {given!r:.60}, which cannot be written. Give --type one of: {', '.join(MIXES)}.")
    if destination.is_folder and kind not in FLOATS:
        raise SettingsError(
            f"{kind} is a type of GGUF's, and a folder holds {', '.join(FLOATS)}. Let the output's name end in .gguf."
        )
    return kind


def _shard_bytes(settings: ConvertSettings, destination: Destination) -> int:
    if settings.max_shard_size is None:
        return DEFAULT_SHARD_BYTES
    if not destination.is_folder:
        raise SettingsError("--max-shard-size is for safetensors, and a GGUF is written as one file. Leave it out.")
    if settings.max_shard_size < 1:
        raise SettingsError("--max-shard-size must be above 0. Give a size such as 2G.")
    return settings.max_shard_size


def _warn_of_requantising(plan: Plan) -> None:
    pairs = ((planned.tensor.encoding, planned.encoding) for planned in plan.tensors)
    if any(old != new and old not in UNQUANTISED and new not in UNQUANTISED for old, new in pairs):
        logger.warning("The model is quantised already, so the errors add up. Its original weights would do better.")
