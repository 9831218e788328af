"""Fits a chat and its settings to a Harmony template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.text.calls.history import Tools
from loadstone.text.calls.values import json_text
from loadstone.text.harmony.channels import CHANNEL, END, MESSAGE, OWN_TURN, RETURN
from loadstone.text.messages import REASONING_KEYS, Message

_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_FINAL_HEADER = re.compile(rf"{re.escape(CHANNEL)}final.{{0,40}}?{re.escape(MESSAGE)}")


def with_known_effort(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The template writes any word into the prompt, but the model knows only low, medium and high."""
    effort = variables.get("reasoning_effort") or ("none" if skips_thinking(variables) else None)
    others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
    return others if effort is None else {**others, "reasoning_effort": _NEAREST_EFFORT.get(str(effort), effort)}


def skips_thinking(variables: Mapping[str, Any]) -> bool:
    return variables.get("enable_thinking", variables.get("reasoning_effort") != "none") is False


def with_final_text(message: Message) -> Message:
    """An answer from Python comes back with all its channels."""
    if message["role"] != "assistant" or not message["content"].startswith(CHANNEL):
        return message
    _, *finals = _FINAL_HEADER.split(message["content"], maxsplit=1)
    return {**message, "content": "".join(finals).removesuffix(RETURN)}


def with_preambles(messages: Sequence[Message]) -> list[Message]:
    """The template has one place for text before a call, and refuses a turn that both reasons and speaks there."""

    def fitted(message: Message) -> Message:
        if not ("tool_calls" in message and message["content"] and message.get("thinking")):
            return message
        both = f"{message['thinking']}{END}{OWN_TURN}{CHANNEL}commentary{MESSAGE}{message['content']}"
        return {**message, **dict.fromkeys(REASONING_KEYS, both), "content": ""}

    return list(map(fitted, messages))


def with_written_defaults(tools: Tools) -> Tools:
    """The template joins the default of a choice to its own text, and so fails unless that is a string."""

    def fitted(schema: Any) -> Any:
        is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            return {**schema, "default": json_text(schema["default"])}
        return schema

    def fitted_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
        match tool:
            case {"function": {"parameters": {"properties": {**properties}} as parameters} as function}:
                parameters = {**parameters, "properties": {key: fitted(each) for key, each in properties.items()}}
                return {**tool, "function": {**function, "parameters": parameters}}
        return tool

    return list(map(fitted_tool, tools))
