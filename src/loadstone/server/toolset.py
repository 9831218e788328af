"""The tools that a request offers, and which of them the model may or must call."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from loadstone.checkpoint import printable
from loadstone.errors import RequestError
from loadstone.server.wire import Json
from loadstone.text.calls.tool import Tool
from loadstone.text.template import require_tool_list

logger = logging.getLogger(__name__)

_SHAPE = '{"type": "function", "function": {"name": "...", "description": "...", "parameters": {...}}}'
_FIELDS = {"name": (str, "a string"), "description": (str, "a string"), "parameters": (Mapping, "a JSON schema")}


@dataclass(frozen=True)
class Named:
    name: str


ToolChoice = Literal["none", "auto", "required"] | Named


class Toolset:
    def __init__(
        self, given: Sequence[Mapping[str, Any]] | None, choice: ToolChoice, allowed: Collection[str] | None
    ) -> None:
        require_tool_list(given)
        is_function = [tool.get("type", "function") == "function" for tool in given or ()]
        if left_out := {str(tool["type"]) for tool, fine in zip(given or (), is_function, strict=True) if not fine}:
            logger.warning("Leaving out tools that the server cannot run: %s.", printable(", ".join(sorted(left_out))))
        self.shown = [_completed(tool, index) for index, tool in enumerate(given or ()) if is_function[index]]
        """For the template. Those that may not be called are among them, so the cached prompt stays as it was."""
        functions = (tool["function"] for tool in self.shown)
        self.tools = {
            each["name"]: Tool(each["name"], each["parameters"], bool(each.get("strict"))) for each in functions
        }
        names = [choice.name] if isinstance(choice, Named) else self.tools if allowed is None else allowed
        self.callable = [] if choice == "none" else [self._tool(name) for name in dict.fromkeys(names)]
        self.is_forced = choice not in ("none", "auto")
        if self.is_forced and not self.callable:
            raise RequestError("tool_choice asks for a call, but there is no function to call. Add one.", "tool_choice")

    @property
    def needs_grammar(self) -> bool:
        return self.is_forced or len(self.callable) < len(self.tools) or any(tool.strict for tool in self.callable)

    def _tool(self, name: str) -> Tool:
        if name not in self.tools:
            known = printable(", ".join(self.tools)) or "none"
            message = f"tool_choice names {name!r:.80}, which is not a function in tools. They are: {known}."
            raise RequestError(message, "tool_choice")
        return self.tools[name]


def _completed(tool: Mapping[str, Any], index: int) -> Json:
    """Templates count on a description and on properties."""
    if not isinstance(given := tool.get("function"), Mapping) or not given.get("name"):
        raise RequestError(f"tools[{index}] has no function with a name. Write it as {_SHAPE}.", "tools")
    function = {key: value for key, value in given.items() if value is not None}
    for key, (kind, wanted) in _FIELDS.items():
        if key in function and not isinstance(function[key], kind):
            raise RequestError(f"tools[{index}].function.{key} must be {wanted}, but is {given[key]!r:.60}.", "tools")
    function.setdefault("description", "")
    function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}
