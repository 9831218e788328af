"""Moves system messages to where a template has a place for them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from loadstone.text.messages import Message

SYSTEM_ROLES = ("system", "developer")


def arrangements(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The chat as it is; then with one system message, at the start; then with none, and in turns.

    The others become the user's where they stand, so that a later one leaves the cached start of the prompt as it was.
    """
    yield messages
    as_user = [{**message, "role": "user"} if _is_system(message) else message for message in messages]
    if (leading := leading_count(messages)) and sum(map(_is_system, messages)) > 1:
        yield [_joined(messages[:leading]), *joined_turns(as_user[leading:])]
    if (turns := joined_turns(as_user)) != messages:
        yield turns
    # Mistral's templates let the user speak only after the assistant, not after a tool.
    answered = turns[:1]
    for before, turn in itertools.pairwise(turns):
        is_abrupt = (before["role"], turn["role"]) == ("tool", "user")
        answered += [{"role": "assistant", "content": ""}, turn] if is_abrupt else [turn]
    if answered != turns:
        yield answered


def with_one_opening(messages: Sequence[Message]) -> list[Message]:
    """With the system messages at the start as one. Llama 3's template would take a second for the user's question."""
    leading = leading_count(messages)
    return [_joined(messages[:leading]), *messages[leading:]] if leading else list(messages)


def joined_turns(messages: Iterable[Message]) -> list[Message]:
    """With the messages that follow each other from one speaker put together, for templates that insist on turns."""
    turns: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: None if "tool_calls" in message else message["role"]):
        same = list(run)
        turns += [_joined(same)] if role in ("user", "assistant") else same
    return turns


def leading_count(messages: Sequence[Message]) -> int:
    """Of system messages."""
    return sum(1 for _ in itertools.takewhile(_is_system, messages))


def _is_system(message: Message) -> bool:
    return message["role"] in SYSTEM_ROLES


def _joined(messages: Sequence[Message]) -> Message:
    return {**messages[0], "content": "\n\n".join(message["content"] for message in messages if message["content"])}
