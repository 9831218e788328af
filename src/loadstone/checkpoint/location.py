"""Telling a path from a hub id, and explaining a path that leads nowhere."""

import difflib
import os
import re
from pathlib import Path

from loadstone.checkpoint.messages import printable, refusal
from loadstone.checkpoint.weight_set import PICKLE_SUFFIXES
from loadstone.errors import CheckpointError

_HUB_ID = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(:(?P<quantisation>[\w.-]+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", *PICKLE_SUFFIXES)
_WHAT_TO_GIVE = "Give a model's folder, a GGUF file, or a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct."


def local_path(model: str | os.PathLike[str]) -> Path | None:
    """The absolute path that `model` names, or None for a hub id. A mistyped path is never sent to the hub."""
    name = os.fspath(model)
    if not name.strip() or "\0" in name:
        raise refusal(repr(name), "This is not the name of a model.", _WHAT_TO_GIVE)
    if "://" in name:
        raise refusal(printable(name), "This is a web address, not a path or a hub id.", _WHAT_TO_GIVE)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user.)
    if path.exists():
        return path.absolute()
    hub_id = _HUB_ID.fullmatch(name)
    if not isinstance(model, str) or not hub_id or _looks_local(path):
        raise _missing(path, name)
    if hub_id["quantisation"]:
        raise refusal(
            name,
            f"A file of a hub repository cannot be chosen with :{hub_id['quantisation']}.",
            f"Fetch it with `hf download {hub_id['repository']} --include '*{hub_id['quantisation']}.gguf'`, "
            "and give the path of the file.",
        )
    return None


def similar_path(path: Path) -> Path | None:
    """An existing path that differs from `path` by letter case or by a slip in each part, if there is one."""
    found = Path(path.anchor)
    for part in path.relative_to(path.anchor).parts:
        if not (found / part).exists():
            try:
                siblings = {entry.name.casefold(): entry.name for entry in found.iterdir() if entry.exists()}
            except OSError:
                return None
            closest = difflib.get_close_matches(part.casefold(), siblings, n=1, cutoff=0.8)
            if not closest:
                return None
            part = siblings[closest[0]]
        found /= part
    return found


def _looks_local(path: Path) -> bool:
    return (
        path.name.lower().endswith(_FILE_SUFFIXES)
        or Path(path.parts[0]).is_dir()
        or path.is_symlink()
        or _differs_in_case(path, similar_path(path))
    )


def _differs_in_case(path: Path, other: Path | None) -> bool:
    return other is not None and str(other).casefold() == str(path).casefold()


def _missing(path: Path, name: str) -> CheckpointError:
    shown = printable(path.absolute(), 1000)
    if path.is_symlink():
        cause = f"{shown} is a link to {printable(path.readlink(), 1000)}, which does not exist."
        return refusal(name, cause, "Put the model back there, or give the path where it now is.")
    similar = similar_path(path)
    if similar is None:
        fix = f"Check the path. {_WHAT_TO_GIVE}"
    elif _differs_in_case(path, similar):
        fix = f"Letter case matters: did you mean {printable(similar, 1000)}?"
    else:
        fix = f"Did you mean {printable(similar, 1000)}?"
    if _HUB_ID.fullmatch(name) and len(path.parts) == 2 and path.parent.is_dir():
        fix += f" If this is a hub id, run from another folder: here, {path.parent} is a local one."
    return refusal(name, f"There is no file or folder at {shown}.", fix)
