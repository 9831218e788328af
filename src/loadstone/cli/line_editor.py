"""Reads a message from the terminal, with editing and history."""

import contextlib
import os
import readline
import sys
from collections.abc import Iterator
from io import TextIOWrapper
from typing import cast

from loadstone.cli.console import STDERR, STDOUT
from loadstone.cli.text_input import clean_text, stdin_ready


class LineEditor:
    def __init__(self) -> None:
        # Python switches this off. With it, pasted lines wait to be edited and sent together.
        readline.parse_and_bind("set enable-bracketed-paste on")
        cast(TextIOWrapper, sys.stdin).reconfigure(errors="surrogateescape")

    def read_message(self) -> str:
        """Raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C."""
        typed_ahead = stdin_ready()
        with _editing_kept_out_of_answers():
            lines = [input(">>> ")]
            # Not every terminal and readline marks a paste, but nobody types the next line this fast.
            while not typed_ahead and stdin_ready():
                lines.append(input("... "))
        return clean_text("\n".join(lines), "The message")


@contextlib.contextmanager
def _editing_kept_out_of_answers() -> Iterator[None]:
    """readline draws on stdout, and does nothing unless that is a terminal."""
    answers = os.dup(STDOUT)
    try:
        if not os.isatty(STDOUT):
            os.dup2(STDERR, STDOUT)
        yield
    finally:
        os.dup2(answers, STDOUT)
        os.close(answers)
