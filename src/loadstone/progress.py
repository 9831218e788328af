"""How slow work reports itself, without knowing who is watching."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with an activity ("Downloading", "Loading"), the bytes done and the bytes in all, from any thread."""


def no_progress(activity: str, done: int, total: int) -> None:
    """Report to nobody."""
