"""Chooses a chat template, and renders a chat with it."""

from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.errors import RequestError
from loadstone.text.messages import REASONING_KEYS, Message

_END_MARK = "MESSAGE_CONTINUES_IN_LOADSTONE"


def chosen_template(templates: Mapping[str, str], requested: object, *, has_tools: bool) -> str:
    if isinstance(requested, str):
        return templates.get(requested, requested)
    if requested is not None:
        raise RequestError("chat_template must be a string: the text of a Jinja template.", "chat_template")
    name = "tool_use" if has_tools and "tool_use" in templates else "default"
    if name in templates:
        return templates[name]
    raise RequestError(
        "This model has several chat templates, and none is the default. Pass one with --chat-template "
        f"(chat_template= in Python); a request can name one of: {', '.join(sorted(templates))}.",
        "chat_template",
    )


def check_template(template: str) -> None:
    """Refuses a template that could serve no chat."""
    from loadstone.text.sandbox import check  # Importing jinja2 would slow every start, also without a chat.

    if not (has_jinja_tags(template) and "messages" in template):
        raise RequestError(
            f"The chat template must be Jinja text that uses the variable messages, but is {template!r:.80}.",
            "chat_template",
        )
    check(template)


def has_jinja_tags(text: str) -> bool:
    return "{{" in text or "{%" in text


def render_chat(
    template: str,
    messages: Sequence[Message],
    *,
    tools: object,
    add_generation_prompt: bool,
    continue_final_message: bool | str,
    variables: Mapping[str, Any],
) -> str:
    from loadstone.text.sandbox import render  # Importing jinja2 would slow every start, also without a chat.

    if add_generation_prompt and continue_final_message:
        raise RequestError(
            "add_generation_prompt starts a new message and continue_final_message goes on with the last one, "
            "so they cannot both be true. To continue, set add_generation_prompt to false.",
            "continue_final_message",
        )
    require_tool_list(tools)
    _require_jinja_tags(template)
    if continue_final_message:
        messages = _with_end_marked(messages, continue_final_message)
    chat = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
    if clashes := sorted(chat.keys() & variables.keys()):
        raise RequestError(
            f"{clashes[0]} cannot be set as a template variable. Pass it as an argument of its own.",
            "chat_template_kwargs",
        )
    prompt = render(template, {"documents": None, **variables, **chat})
    return _cut_at_end_mark(prompt) if continue_final_message else prompt


def require_tool_list(tools: object) -> None:
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
        raise RequestError("tools must be a list of dicts, each with the JSON schema of one tool.", "tools")


def _require_jinja_tags(template: str) -> None:
    if not has_jinja_tags(template):
        raise RequestError(
            f"The chat template {template!r:.80} has no Jinja tags, so it would ignore the messages. "
            "Pass the text of a template, not a name or a path.",
            "chat_template",
        )


def _with_end_marked(messages: Sequence[Message], continued: bool | str) -> list[Message]:
    """As in transformers, a string names the field to continue."""
    *earlier, last = messages
    field = continued if isinstance(continued, str) else "content"
    if not isinstance(text := last.get(field), str):
        raise RequestError(f"The final message has no text to continue. Give it a string as {field:.40}.", "messages")
    fields = [key for key in REASONING_KEYS if last.get(key) == text] if field in REASONING_KEYS else [field]
    return [*earlier, {**last, **dict.fromkeys(fields, f"{text}{_END_MARK} ")}]


def _cut_at_end_mark(prompt: str) -> str:
    before, mark, after = prompt.rpartition(_END_MARK)
    if not mark:
        raise RequestError(
            "The chat template leaves out the end of the final message, so it cannot be continued. "
            "Turn continue_final_message off, or use another template.",
            "continue_final_message",
        )
    # A template that trimmed the space after the mark would have trimmed the message's own.
    return before if after.startswith(" ") else before.rstrip()
