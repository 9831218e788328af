"""Where the output goes: never over an input, and either whole or not at all."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from loadstone.checkpoint.messages import listing, printable
from loadstone.checkpoint.names import (
    CONFIG,
    GENERATION_CONFIG,
    TEMPLATE_FILES,
    TEMPLATE_FOLDER,
    TOKENIZER_FILES,
    USUAL_SAFETENSORS,
)
from loadstone.convert.errors import OutputError

_BESIDE_SHARDS = {CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, *TEMPLATE_FILES, TEMPLATE_FOLDER}
_ELSEWHERE = "Choose another name for the output."


@dataclass(frozen=True)
class Destination:
    path: Path
    is_folder: bool
    overwrite: bool

    def protect(self, inputs: Iterable[Path]) -> None:
        """Refuse an output that is, or holds, one of these files or folders under any name."""
        with self._reported():
            replaced = [self.path, *(self._entries() if self.is_folder and self.path.is_dir() else [])]
            identities = {_identity(path) for path in replaced if path.exists()}
            for path in inputs:
                if path.exists() and _identity(path) in identities:
                    raise OutputError(
                        f"Writing {self._shown} would replace the input {printable(path, 1000)}, "
                        f"and an input is never overwritten. {_ELSEWHERE}"
                    )

    def require_free(self) -> None:
        with self._reported():
            if not self.path.parent.is_dir():
                parent = printable(self.path.parent, 1000)
                raise OutputError(f"Cannot write {self._shown}: there is no folder {parent}. Create it first.")
            if not os.path.lexists(self.path):
                return
            if not (self.path.is_dir() if self.is_folder else self.path.is_file()):
                kind = "folder" if self.is_folder else "regular file"
                raise OutputError(f"{self._shown} exists, and is not a {kind}. {_ELSEWHERE}")
            held = sorted(entry.name for entry in self._entries()) if self.is_folder else [self.path.name]
            others = [name for name in held if name not in _BESIDE_SHARDS and not USUAL_SAFETENSORS.fullmatch(name)]
            if self.is_folder and others:
                raise OutputError(
                    f"{self._shown} holds files that are not a conversion's ({listing(others, 3)}), "
                    "so it is not overwritten. Choose a new or empty folder."
                )
            if held and not self.overwrite:
                raise OutputError(f"{self._shown} already exists. Choose another name, or pass --overwrite.")

    @contextmanager
    def staged(self, nbytes: int) -> Iterator[Path]:
        """A path to write in the output's place. It takes that place only if all goes well."""
        with self._reported():
            # A folder that exists may be a mount point or somebody's working directory, so it is filled, not replaced.
            fills = self.is_folder and self.path.is_dir()
            beside = self.path if fills else self.path.parent
            if (free := shutil.disk_usage(beside).free) < nbytes:
                raise OutputError(
                    f"{self._shown} needs {nbytes / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
                    "Make room, write it elsewhere, or choose a smaller --type."
                )
            with tempfile.TemporaryDirectory(prefix=".loadstone-partial-", dir=beside) as scratch:
                new = Path(scratch, "new")
                if self.is_folder:
                    new.mkdir()
                yield new
                for path in new.rglob("*") if self.is_folder else [new]:
                    _flush(path)
                self.require_free()
                if fills:
                    self._fill(new, Path(scratch))
                else:
                    new.replace(self.path)

    def _fill(self, new: Path, discarded: Path) -> None:
        """config.json leaves first and arrives last, so a mixture of two models never loads."""
        moves = [(path, discarded / path.name) for path in sorted(self._entries(), key=lambda p: p.name != CONFIG)]
        moves += [(path, self.path / path.name) for path in sorted(new.iterdir(), key=lambda p: p.name == CONFIG)]
        try:
            for source, target in moves:
                source.rename(target)
        except BaseException:
            for source, target in reversed(moves):
                if os.path.lexists(target) and not os.path.lexists(source):
                    target.rename(source)
            raise

    def _entries(self) -> list[Path]:
        return [entry for entry in self.path.iterdir() if not entry.name.startswith(".")]

    @property
    def _shown(self) -> str:
        return printable(self.path, 1000)

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            fix = "Make room, or write it to another disk." if is_full else "Choose a place that this user may write."
            raise OutputError(f"Cannot write {self._shown}: {error.strerror}. {fix}") from error


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _flush(path: Path) -> None:
    """Some disks report that they are full only now."""
    if path.is_file():
        with path.open("rb") as file:
            os.fsync(file.fileno())
