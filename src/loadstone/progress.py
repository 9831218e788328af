"""How slow work reports itself, without knowing who is watching."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

Progress = Callable[[str, int, int], None]
"""Called with an activity ("Downloading", "Loading"), the bytes done and the bytes in all, from any thread."""


def no_progress(activity: str, done: int, total: int) -> None:
    """Report to nobody."""


@contextlib.contextmanager
def terminal_progress() -> Iterator[Progress]:
    """A bar on stderr for each activity, gone when it ends. Nothing is drawn unless stderr is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield no_progress
        return
    from tqdm import tqdm

    bars: dict[str, Any] = {}
    lock = threading.Lock()

    def close_all() -> None:
        while bars:
            bars.popitem()[1].close()

    def report(activity: str, done: int, total: int) -> None:
        with lock:
            if activity not in bars:
                close_all()
                bars[activity] = tqdm(desc=activity, total=total, unit="B", unit_scale=True, leave=False)
            bars[activity].total = total
            bars[activity].update(done - bars[activity].n)
            if done >= total:
                close_all()

    try:
        yield report
    finally:
        close_all()
