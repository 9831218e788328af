"""Turns a chat request into the prompt that the engine runs."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from loadstone.errors import RequestError
from loadstone.text.calls.formats import CallFormat
from loadstone.text.calls.history import Tools, has_calls, with_tools
from loadstone.text.calls.probe import ToolForm, tool_form_of
from loadstone.text.control import without_wedges
from loadstone.text.faults import TemplateLimitError
from loadstone.text.messages import Message, plain_messages
from loadstone.text.roles import arrangements
from loadstone.text.template import render_chat, require_tool_list
from loadstone.text.tokenizer import Tokenizer
from loadstone.text.turn_end import TurnEnd

# Digits come through every filter that a template may apply.
_TAG = "7391846205517"
_TOOLS_AS_TEXT = (
    "The chat template has no way of offering tools that Loadstone knows, so they are described in the system prompt. "
    "A model that was trained for tools will use them better."
)

_Layout = tuple[Sequence[Message], Tools | None]


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    tools: Tools | None = None,
    documents: Sequence[Mapping[str, Any]] | None = None,
    chat_template: str | None = None,
    tool_call_parser: str = "auto",
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    template_kwargs: Mapping[str, Any] | None = None,
    trust_control_tokens: bool = False,
    add_special_tokens: bool = False,
    approve: Callable[[str], None] | None = None,
) -> tuple[str, list[int]]:
    """The prompt and its ids. Control-token text from users, tools and documents stays text, unless it is trusted.

    `approve` sees the prompt before it is tokenised, and may raise.
    """
    if not isinstance(template_kwargs, Mapping | None):
        raise RequestError("chat_template_kwargs must be a dict of template variables.", "chat_template_kwargs")
    plain = plain_messages(messages)
    form = tokenizer._chats.chosen(chat_template, has_tools=tools is not None)
    if not re.search("[\"']developer[\"']", form.template):  # OpenAI's newer name for the system role.
        plain = [{**message, "role": "system"} if message["role"] == "developer" else message for message in plain]
    require_tool_list(tools)
    shielded = None if trust_control_tokens else form.shield.shielded(plain, [tools, documents])
    plain, (tools, documents) = shielded or (plain, (tools, documents))
    given = {} if documents is None else {"documents": documents}
    render = partial(
        render_chat,
        form.template,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        variables={**tokenizer._vocabulary.named_tokens, **given, **(template_kwargs or {})},
    )
    if documents and "documents" not in form.template:
        raise RequestError("The chat template has no place for documents. Put their text in a message.", "documents")
    uses_tools = tools or has_calls(plain)
    tool_form = tool_form_of(form.template, tokenizer._vocabulary, tool_call_parser) if uses_tools else None
    if tools and tool_form and not (tool_form.shows_tools or tool_form.tools_in_system):
        form.warn_once(_TOOLS_AS_TEXT)
    prompt = _first_that_shows_all(plain, lambda chat: _layouts(chat, tools, tool_form), render, approve)
    prompt, ids = (
        form.shield.encode(prompt) if shielded else (prompt, tokenizer.encode(prompt, add_special_tokens=False))
    )
    return prompt, tokenizer._vocabulary.with_special_ids(ids) if add_special_tokens else form.framed(ids)


def chat_turn_end(tokenizer: Tokenizer, chat_template: str | None = None, has_tools: bool = False) -> TurnEnd | None:
    """What follows an answer in such a chat, if anything does."""
    return tokenizer._chats.chosen(chat_template, has_tools=has_tools).turn_end


def chat_call_format(tokenizer: Tokenizer, chat_template: str | None, parser: str) -> CallFormat:
    """How the model is to write calls in a chat with tools."""
    template = tokenizer._chats.chosen(chat_template, has_tools=True).template
    return tool_form_of(template, tokenizer._vocabulary, parser).format


def _layouts(messages: Sequence[Message], tools: Tools | None, form: ToolForm | None) -> Iterator[_Layout]:
    """The ways to give a chat to a template, from the one that relies on it most."""
    for each in [None] if form is None else dict.fromkeys([form, ToolForm(form.format)]):
        fitted, shown = (messages, tools) if each is None else with_tools(messages, tools, each)
        yield from ((arranged, shown) for arranged in arrangements(fitted))


def _first_that_shows_all(
    messages: Sequence[Message],
    layouts: Callable[[Sequence[Message]], Iterator[_Layout]],
    render: Callable[..., str],
    approve: Callable[[str], None] | None,
) -> str:
    """Many templates skip a role that they do not know. A tag on each such message shows whether it gets through."""
    tags = {
        index: f"{_TAG}{index:09}"
        for index, message in enumerate(messages)
        if message["role"] not in ("user", "assistant") and message["content"].strip()
    }
    tagged = [{**each, "content": each["content"] + tags.get(index, "")} for index, each in enumerate(messages)]
    refusals = []
    for (chat, tools), (tagged_chat, _) in zip(layouts(messages), layouts(tagged), strict=True):
        try:
            prompt = render(chat, tools=tools)
            if approve:
                approve(without_wedges(prompt))
            shown = set(re.findall(rf"{_TAG}\d{{9}}", render(tagged_chat, tools=tools))) if tags else set()
        except RequestError as error:
            if error.param != "messages" or isinstance(error, TemplateLimitError):
                raise
            refusals.append(error)
            continue
        if (index := next((index for index, tag in tags.items() if tag not in shown), None)) is None:
            return prompt
        refusals.append(_left_out(index, messages[index]["role"]))
    raise refusals[-1]


def _left_out(index: int, role: str) -> RequestError:
    return RequestError(
        f"The chat template leaves out messages[{index}], whose role is {role!r:.40}, so "
        'the model would never see it. Give it a role that the template knows, such as "user".',
        "messages",
    )
