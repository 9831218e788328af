"""The parts of an answer. Each may come in several pieces."""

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
