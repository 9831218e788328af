"""Reads a streamed answer, and notes when each of its tokens came."""

import json
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from loadstone.checkpoint import printable

_SAID = ("content", "reasoning", "reasoning_content", "tool_calls")


class BadAnswer(Exception):
    """The request failed, for the reason in the message."""


@dataclass
class Record:
    """What became of one request. Times are in seconds, on perf_counter's clock."""

    arrived: float
    asked_tokens: int
    was_held: bool = False
    """Whether it had to wait for a free client."""
    events: "array[float]" = field(default_factory=lambda: array("d"))
    """When each event with a token came."""
    ended: float = 0
    has_usage: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    failure: str | None = None

    @property
    def time_to_first_token(self) -> float:
        return self.events[0] - self.arrived

    @property
    def time_per_token(self) -> float | None:
        return (self.ended - self.events[0]) / (self.output_tokens - 1) if self.output_tokens > 1 else None


def read_answer(lines: Iterable[bytes], record: Record, clock: Callable[[], float] = time.perf_counter) -> None:
    finished = False
    for data in _events(lines):
        now = clock()
        if data == b"[DONE]":
            break
        try:
            finished |= _note(json.loads(data), now, record)
        except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, RecursionError):
            raise BadAnswer(f"The stream has an event that is not OpenAI's: {explanation(data)}") from None
    if not finished:
        raise BadAnswer("The stream ended before the answer did.")
    if not record.events:
        record.events.append(record.ended)
    if not record.has_usage:
        record.output_tokens = len(record.events)


def explanation(body: bytes) -> str:
    """The message of an error, in any of the usual shapes."""
    said: Any = body.decode(errors="replace").strip()
    try:
        said = json.loads(said)
    except (ValueError, RecursionError):
        return printable(said)
    for key in ("error", "detail", "message"):
        if isinstance(said, dict) and said.get(key):
            said = said[key]
    return printable(said, 400)


def _events(lines: Iterable[bytes]) -> Iterator[bytes]:
    data: list[bytes] = []
    for line in lines:
        if line.startswith(b"data:"):
            data.append(line[5:].strip())
        elif data and line.isspace():
            yield b"\n".join(data)
            data.clear()


def _note(chunk: Any, now: float, record: Record) -> bool:
    """Returns whether the answer ends here."""
    if chunk.get("error"):
        raise BadAnswer(f"The stream ended with an error: {explanation(json.dumps(chunk).encode())}")
    if usage := chunk.get("usage"):
        record.has_usage = True
        record.prompt_tokens, record.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        record.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    if not chunk.get("choices"):
        return False
    choice = chunk["choices"][0]
    delta, is_last = choice.get("delta") or {}, bool(choice.get("finish_reason"))
    # A token may have no text, but the events that only open and close an answer are not tokens.
    if choice.get("text") or any(map(delta.get, _SAID)) or not (is_last or delta.get("role") or chunk.get("usage")):
        record.events.append(now)
    if is_last:
        record.ended = now
    return is_last
