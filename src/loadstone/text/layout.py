"""Renders a chat in the first layout in which its template shows all of it."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from loadstone.errors import RequestError
from loadstone.text.calls.history import Tools, with_tools
from loadstone.text.calls.probe import ToolForm
from loadstone.text.control import without_wedges
from loadstone.text.faults import TemplateLimitError
from loadstone.text.messages import Message
from loadstone.text.roles import SYSTEM_ROLES, arrangements, leading_count

# Digits come through every filter that a template may apply.
_TAG = "7391846205517"


def laid_out(
    messages: Sequence[Message],
    tools: Tools | None,
    form: ToolForm | None,
    render: Callable[..., str],
    approve: Callable[[str], None] | None,
) -> str:
    """Many templates skip a role that they do not know. A tag on each message shows whether and where it comes out."""
    spoken = [index for index, each in enumerate(messages) if each["role"] != "assistant" and each["content"].strip()]
    tags = {index: f"{_TAG}{index:09}" for index in spoken}
    tagged = [{**each, "content": each["content"] + tags.get(index, "")} for index, each in enumerate(messages)]
    is_doubtful = any(messages[index]["role"] != "user" for index in spoken)
    refusals = []
    for (chat, shown), (tagged_chat, _) in zip(
        _layouts(messages, tools, form), _layouts(tagged, tools, form), strict=True
    ):
        try:
            prompt = render(chat, tools=shown)
            if approve:
                approve(without_wedges(prompt))
            if is_doubtful:
                _require_in_place(messages, spoken, render(tagged_chat, tools=shown))
        except RequestError as error:
            if error.param != "messages" or isinstance(error, TemplateLimitError):
                raise
            refusals.append(error)
        else:
            return prompt
    raise refusals[-1]


def _layouts(
    messages: Sequence[Message], tools: Tools | None, form: ToolForm | None
) -> Iterator[tuple[Sequence[Message], Tools | None]]:
    """The ways to give a chat to a template, from the one that relies on it most."""
    forms = [None] if form is None else [form, replace(form, shows_calls=False), ToolForm(form.format)]
    for each in dict.fromkeys(forms):
        fitted, shown = (messages, tools) if each is None else with_tools(messages, tools, each)
        yield from ((arranged, shown) for arranged in arrangements(fitted))


def _require_in_place(messages: Sequence[Message], spoken: Sequence[int], tagged_prompt: str) -> None:
    """A later system message that moves to the top would make the whole chat miss the cache."""
    places = {int(tag[1]): tag.start() for tag in re.finditer(rf"{_TAG}(\d{{9}})", tagged_prompt)}
    leading = leading_count(messages)
    for before, index in itertools.pairwise([-1, *spoken]):
        role = messages[index]["role"]
        must_follow = places.get(before, 0) if index > leading and role in SYSTEM_ROLES else 0
        if role != "user" and places.get(index, -1) < must_follow:
            raise RequestError(
                f"The chat template leaves out messages[{index}], whose role is {role!r:.40}, so "
                'the model would never see it. Give it a role that the template knows, such as "user".',
                "messages",
            )
