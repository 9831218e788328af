"""Text from pipes, files and the command line, checked and made the same whichever system wrote it."""

import select
from typing import BinaryIO

from loadstone.cli.console import STDIN
from loadstone.errors import RequestError

MAX_TEXT_MIB = 4
_MAX_TEXT_BYTES = MAX_TEXT_MIB << 20


def read_text(file: BinaryIO, source: str) -> str:
    data = file.read(_MAX_TEXT_BYTES + 1)
    if len(data) > _MAX_TEXT_BYTES:
        raise RequestError(f"{source} is larger than the limit of {MAX_TEXT_MIB} MiB. Give a part of it.")
    return clean_text(data.decode(errors="surrogateescape"), source)


def clean_text(text: str, source: str) -> str:
    """`text` holds undecodable bytes as surrogates, as Python's command line does."""
    fix = "Convert it, for example with iconv -f ENCODING -t UTF-8."
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        raise RequestError(f"{source} is not valid UTF-8, on line {line}. {fix}") from None
    if "\0" in text:
        raise RequestError(f"{source} holds zero bytes, so it is binary or UTF-16, and not UTF-8 text. {fix}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def read_stdin() -> str:
    """Without the last line's end, so that `echo TEXT |` means the same as the argument TEXT."""
    try:
        with open(STDIN, "rb", closefd=False) as stdin:
            return read_text(stdin, "The input").removesuffix("\n")
    except OSError as error:
        raise RequestError(f"Cannot read stdin: {error.strerror}. Give a PROMPT and --no-stdin.") from error


def stdin_ready(seconds: float = 0) -> bool:
    """Whether stdin has data, or has ended, within that time."""
    return bool(select.select([STDIN], [], [], max(seconds, 0))[0])
