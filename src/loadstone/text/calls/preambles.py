"""Keeps what a turn says ahead of its calls, where the model wrote it.

Gemma 4's template writes it after the results, and then closes the turn that the model is to go on with.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from loadstone.text.messages import Message

# Digits come through every filter that a template may apply.
_TAG = "8460291735528"


def saying_first(render: Callable[..., str], opening: str) -> Callable[..., str]:
    """`opening` is what the template writes just before the name of a call."""

    def rendered(messages: Sequence[Message], **options: Any) -> str:
        said, tagged = dict[str, str](), list(messages)
        for index, message in enumerate(messages):
            if message.get("tool_calls") and message["content"]:
                (first, *others), tag = message["tool_calls"], f"{_TAG}{index:09}"
                function = {**first["function"], "name": f"{tag}{first['function'].get('name')}"}
                tagged[index] = {**message, "content": "", "tool_calls": [{**first, "function": function}, *others]}
                said[tag] = message["content"]

        def restored(found: re.Match[str]) -> str:
            if found[2] not in said:
                return found[0]
            return said[found[2]] + found[1] if found[1] else ""

        return re.sub(rf"({re.escape(opening)})?({_TAG}\d{{9}})", restored, render(tagged, **options))

    return rendered
