"""The parts of an answer. Each may come in several pieces."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Said:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of a JSON object. The pieces of a call that is malformed or cut off do not add up to one."""

    index: int
    text: str


Part = Thought | Said | CallStart | CallArguments


def joined(parts: Iterable[Part]) -> list[Part]:
    """With the pieces that follow each other in one part put together."""
    whole: list[Part] = []
    for _, run in itertools.groupby(parts, type):
        first = (pieces := list(run))[0]
        text = "".join(piece.text for piece in pieces if not isinstance(piece, CallStart))
        if isinstance(first, CallStart):
            whole += pieces
        else:
            whole.append(CallArguments(first.index, text) if isinstance(first, CallArguments) else type(first)(text))
    return whole
