"""Runs llguidance's compiler where a bad grammar cannot end the process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from loadstone.engine.grammar.faults import gist, refusal
from loadstone.errors import RequestError
from loadstone.text.faults import reported_as

T = TypeVar("T")

_BYTES_PER_CHAR = 2048  # Twice what the deepest grammar for its length, all brackets, was seen to need.
_setting_size = threading.Lock()


def on_deep_stack(compile_it: Callable[[], T], chars: int) -> T:
    """The compiler recurses along every reference, and a chain of a thousand overflows an ordinary thread's stack."""
    with reported_as(_failure), ThreadPoolExecutor(1, "loadstone-grammar") as thread:
        with _setting_size:
            usual = threading.stack_size((16 + (chars * _BYTES_PER_CHAR >> 20)) << 20)
            try:
                result = thread.submit(compile_it)
            finally:
                threading.stack_size(usual)
        return result.result()


def _failure(error: BaseException) -> RequestError:
    return refusal(f"The constraint cannot be compiled: {gist(str(error))}. Correct or simplify it.")
