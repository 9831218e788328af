"""OpenAI's ways to offer and choose tools in a chat, old and new, brought into one: functions."""

from collections.abc import Collection
from typing import Any, Literal

from loadstone.errors import RequestError
from loadstone.server.fields import Fields
from loadstone.server.toolset import Named, ToolChoice
from loadstone.server.wire import Json

INPUT = "input"
"""The one argument of the function that stands for a custom tool."""

_CHOICES = '"none", "auto", "required", {"type": "function", "function": {"name": "..."}} or allowed_tools'


class ToolFields(Fields):
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    functions: list[Any] | None = None
    function_call: Literal["none", "auto"] | dict[str, Any] | None = None

    @property
    def is_legacy(self) -> bool:
        return bool(self.functions)

    def custom_names(self) -> Collection[str]:
        return {name for tool in self.tools or () if (name := _name_of(tool, "custom"))}

    def tool_options(self) -> dict[str, Any]:
        """As ChatTurn takes them."""
        if self.is_legacy and self.tools:
            raise RequestError("functions is the old name of tools. Send only one of them.", "functions")
        given = self.function_call if self.tool_choice is None else self.tool_choice
        if given is self.function_call and isinstance(given, dict):
            given = {"type": "function", "function": given}
        legacy = [{"type": "function", "function": function} for function in self.functions or ()]
        choice, allowed = _choice(given)
        return {
            "tools": legacy or list(map(_as_function, self.tools or ())),
            "tool_choice": choice,
            "allowed_tools": allowed,
            "parallel_tool_calls": self.parallel_tool_calls and not self.is_legacy,
        }


def with_function_calls(message: Any) -> Any:
    """A message of the past, with its old-style or custom calls as those of functions."""
    match message:
        case {"role": "function"}:
            return {**message, "role": "tool", "content": message.get("content") or ""}
        case {"function_call": dict(call)} if not message.get("tool_calls"):
            return {**message, "function_call": None, "tool_calls": [{"type": "function", "function": call}]}
        case {"tool_calls": list(calls)}:
            return {**message, "tool_calls": list(map(_as_function_call, calls))}
    return message


def _choice(given: Any) -> tuple[ToolChoice, list[str] | None]:
    """With the names of the tools that are allowed, if not all are."""
    match given:
        case None | "none" | "auto" | "required":
            return given or "auto", None
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return mode, [name for tool in tools if (name := _name_of(tool, "function") or _name_of(tool, "custom"))]
    if name := _name_of(given, "function") or _name_of(given, "custom"):
        return Named(name), None
    raise RequestError(
        f"tool_choice must be {_CHOICES}, but is {given!r:.80}. The server runs no tools of its own.", "tool_choice"
    )


def _name_of(tool: Any, kind: str) -> str | None:
    inner = tool.get(kind) if isinstance(tool, dict) and tool.get("type", "function") == kind else None
    return name if isinstance(inner, dict) and isinstance(name := inner.get("name"), str) else None


def _as_function(tool: Any) -> Any:
    if not (isinstance(tool, dict) and tool.get("type") == "custom"):
        return tool
    if not (name := _name_of(tool, "custom")):
        raise RequestError('A custom tool must be {"type": "custom", "custom": {"name": "..."}}.', "tools")
    text: Json = {"type": "string", "description": "The tool's whole input, as free text."}
    match tool["custom"]:
        case {"format": {"grammar": {"syntax": str(syntax), "definition": str(definition)}}}:
            text["description"] = f"The tool's whole input. It must match this {syntax} grammar:\n{definition}"
    parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
    function = {"name": name, "description": tool["custom"].get("description"), "parameters": parameters}
    return {"type": "function", "function": function}


def _as_function_call(call: Any) -> Any:
    if not (name := _name_of(call, "custom")):
        return call
    function = {"name": name, "arguments": {INPUT: call["custom"].get(INPUT, "")}}
    return {"id": call.get("id"), "type": "function", "function": function}
