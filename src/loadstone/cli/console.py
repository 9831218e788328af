"""The two streams: answers go to stdout, and everything else to stderr."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from loadstone.errors import LoadstoneError
from loadstone.progress import Progress, terminal_progress

STDIN, STDOUT, STDERR = 0, 1, 2

# Character by character, so a sequence that is split between two tokens cannot slip through.
_CONTROL_CODES = [*range(0x20), *range(0x7F, 0xA0)]
_MADE_HARMLESS = {code: f"\\x{code:02x}" for code in _CONTROL_CODES if chr(code) not in "\n\t"} | {ord("\r"): ""}


def write_out(text: str) -> None:
    """Files and pipes get the exact text. Nothing is buffered, so nothing is left to fail when Python exits."""
    data = (text.translate(_MADE_HARMLESS) if os.isatty(STDOUT) else text).encode(errors="backslashreplace")
    try:
        while data:
            data = data[os.write(STDOUT, data) :]
    except BrokenPipeError:
        raise
    except OSError as error:
        raise LoadstoneError(f"Cannot write to stdout: {error.strerror}. Send it somewhere else.") from error


def note(message: str) -> None:
    """Messages can quote a checkpoint, which is trusted no more than its answers."""
    with contextlib.suppress(OSError):  # A note that nobody can read is no reason to lose the answer.
        os.write(STDERR, f"{message.translate(_MADE_HARMLESS)}\n".encode(errors="backslashreplace"))


def show_log(level: int = logging.INFO, *, dated: bool = False) -> None:
    """Our own records from `level` up, and only the warnings of libraries."""
    layout = "%(asctime)s %(levelname)s %(message)s" if dated else "%(message)s"
    logging.basicConfig(format=layout, datefmt="%Y-%m-%d %H:%M:%S", stream=sys.stderr)
    logging.getLogger("loadstone").setLevel(level)


def show_brief_log() -> None:
    """Beside an answer: warnings, and the engine's lines on what it has loaded and where that runs."""
    show_log(logging.WARNING)
    logging.getLogger("loadstone.engine").setLevel(logging.INFO)


@contextlib.contextmanager
def loading_progress() -> Iterator[Progress]:
    """Bars on a terminal. In a log, one line, so that a long download is not taken for a hang."""
    if os.isatty(STDERR):
        with terminal_progress() as bars:
            yield bars
        return
    announced = False

    def announce(activity: str, done: int, total: int) -> None:
        nonlocal announced
        if activity == "Downloading" and not announced:
            announced = True
            note(f"Downloading {total / 1e6:,.1f} MB.")

    yield announce
