"""Settings that are read again, or only on trial, must leave no notes in the log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quietly() -> Iterator[None]:
    readers = [logging.getLogger(f"loadstone.{name}") for name in ("checkpoint", "families", "text")]
    levels = [reader.level for reader in readers]
    for reader in readers:
        reader.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for reader, level in zip(readers, levels, strict=True):
            reader.setLevel(level)
