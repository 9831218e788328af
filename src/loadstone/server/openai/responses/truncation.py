"""Drops the oldest messages of a conversation that has outgrown the context."""

import bisect
from collections.abc import Callable, Sequence

from loadstone.server.wire import Json
from loadstone.text.roles import SYSTEM_ROLES


def shortened(messages: Sequence[Json], fits: Callable[[Sequence[Json]], bool]) -> Sequence[Json]:
    """The longest form that fits, or else the shortest.

    The leading system messages and the user's last one stay, and a call goes together with its result.
    """
    asks = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asks or fits(messages):
        return messages
    start = next(index for index, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES)
    rounds = [index for index in range(asks[-1], len(messages)) if messages[index]["role"] == "assistant"]
    # The user may speak between a call and its result.
    cuts = [index for index in asks[:-1] if messages[index + 1]["role"] != "tool"] + asks[-1:] + rounds[1:]

    def cut_at(index: int) -> list[Json]:
        task = [messages[asks[-1]]] if index > asks[-1] else []
        return [*messages[:start], *task, *messages[index:]]

    return cut_at(cuts[bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda index: fits(cut_at(index)))])
