"""Checks chat messages, and brings OpenAI's forms of them into the one that templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from loadstone.errors import RequestError

Message = Mapping[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_KEY_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def checked_messages(messages: object) -> list[Message]:
    """Copies as transformers makes them: without keys that are None, and with reasoning under its usual names."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _refusal('messages must be a list of at least one message, such as [{"role": "user", "content": "Hi"}].')
    return [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]


def plain_messages(messages: object) -> list[Message]:
    """Checked copies in which content is one string and tool-call arguments are parsed, as vLLM makes them."""
    return [_plain(message, f"messages[{index}]") for index, message in enumerate(checked_messages(messages))]


def _refusal(text: str) -> RequestError:
    return RequestError(text, "messages")


def _checked(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise _refusal(f"{where} is of type {type(message).__name__}. Give a dict with a role and content.")
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise _refusal(f'{where} has no role. Give it one, such as "system", "user", "assistant" or "tool".')
    present = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_KEYS:
        if key in present:
            return {"thinking": present[key], **present, "reasoning_content": present[key]}
    return present


def _plain(message: Message, where: str) -> Message:
    if "content" not in message and message["role"] != "assistant":
        raise _refusal(f'{where} has no content. Put its text under the key "content".')
    if message.get("images"):
        raise _refusal(f"{where} has images, but only text is supported. Remove them.")
    plain = {**message, "content": _text_of(message.get("content", ""), f"{where}.content")}
    calls = plain.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise _refusal(f"{where}.tool_calls is of type {type(calls).__name__}. Give a list of calls.")
    if calls:  # Templates ask whether the key is there, so an empty list would pass for a call.
        plain["tool_calls"] = [_parsed_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return plain


def _text_of(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _refusal(f"{where} is of type {type(content).__name__}. Give a string, or a list of text parts.")
    return "\n".join(_text_of_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _text_of_part(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and isinstance(kind := part.get("type"), str):
        if kind not in _TEXT_KEY_OF_PART:
            raise _refusal(f"{where} is a part of type {kind!r:.40}, but only text is supported. Remove that part.")
        if isinstance(text := part.get(_TEXT_KEY_OF_PART[kind]), str):
            return text
    raise _refusal(f'{where} is not a text part. Write it as {{"type": "text", "text": "..."}}.')


def _parsed_call(call: object, where: str) -> Message:
    if not (isinstance(call, Mapping) and isinstance(function := call.get("function"), Mapping)):
        raise _refusal(f'{where} has no function. Write it as {{"function": {{"name": "...", "arguments": "..."}}}}.')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            # Agents send back what the model wrote, so refusing a broken call would end their conversation for good.
            arguments = {"invalid_json": arguments}
    return {**call, "function": {**function, "arguments": arguments}}
