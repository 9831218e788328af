"""The files that `bench` and `plan` write beside their reports."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from loadstone.checkpoint import printable
from loadstone.errors import LoadstoneError, SettingsError


def require_plottable(path: Path) -> None:
    if path.suffix.lower() != ".svg":
        raise SettingsError(f"--plot writes SVG, so its name must end in .svg, but is {printable(path)}.")
    require_writable(path)


def require_writable(path: Path) -> None:
    """Before the work, which may be long."""
    with _scratch_beside(path):
        if path.exists() and not path.is_file():
            raise SettingsError(f"{printable(path)} exists, and is not a regular file. Choose another name.")


def write_whole(path: Path, content: str) -> None:
    with _scratch_beside(path) as scratch:
        scratch.write_text(content, encoding="utf-8")
        scratch.replace(path)


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".loadstone-partial-", dir=path.parent) as folder:
            yield Path(folder, "plot")
    except OSError as error:
        raise LoadstoneError(f"Cannot write {printable(path)}: {error.strerror}. Choose another place.") from error
