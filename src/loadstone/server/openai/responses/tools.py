"""Shows each kind of tool to the model as a function, and remembers what each function stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from loadstone.errors import RequestError
from loadstone.server.agents.objects import located, note, note_left_out, read
from loadstone.server.agents.transcript import function_tool
from loadstone.server.fields import Fields
from loadstone.server.toolset import Named
from loadstone.server.wire import Json

SEARCH = "tool_search"
_FREEFORM = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Function(Fields):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class _Format(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Custom(Fields):
    name: str
    description: str = ""
    format: _Format = _Format()


class _Namespace(Fields):
    name: str
    description: str = ""
    tools: list[Json]


class _Choice(Fields):
    name: str
    namespace: str = ""


class _Allowed(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json] = Field(default_factory=list)


@dataclass(frozen=True)
class Tool:
    call_type: str
    """The type of the item that calls it."""
    name: str
    namespace: str = ""


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._functions: dict[str, Json] = {}

    def add(self, tools: Sequence[Json], where: str, group: _Namespace | None = None) -> list[str]:
        """Returns their names as functions. A later definition of a tool replaces an earlier one."""
        names = []
        for given, place in located(tools, where):
            match given.get("type"):
                case "function":
                    names.append(self._keep("function_call", read(_Function, given, place), group, place))
                case "custom":
                    names.append(
                        self._keep("custom_tool_call", _as_function(read(_Custom, given, place)), group, place)
                    )
                case "tool_search" if given.get("execution") == "client":
                    names.append(
                        self._keep("tool_search_call", read(_Function, {**given, "name": SEARCH}, place), None, place)
                    )
                case "namespace" if group is None:
                    inner = read(_Namespace, given, place)
                    names += self.add(inner.tools, f"{place}.tools", inner)
                case str() as kind:
                    note_left_out(kind)
                case _:
                    raise RequestError(f'{place} has no type. Give it one, such as "function".', f"{place}.type")
        return names

    def called(self, name: str) -> Tool:
        """A name that the model made up goes to the client, which can tell the model so."""
        return self._tools.get(name) or Tool("function_call", name)

    def offered(self, choice: Any) -> Json:
        """ChatTurn's arguments about tools."""
        shown = {"tools": list(self._functions.values())}
        match choice:
            case "required" if not self._functions:
                raise _cannot_force("a tool")
            case "auto" | "none" | "required":
                return {**shown, "tool_choice": choice}
            case {"type": "allowed_tools"}:
                allowed = read(_Allowed, choice, "tool_choice")
                names = [name for each in located(allowed.tools, "tool_choice.tools") for name in self._chosen(*each)]
                if allowed.mode == "required" and not names:
                    raise _cannot_force("one of its tools")
                return {**shown, "tool_choice": allowed.mode, "allowed_tools": names}
            case {"type": "function" | "custom"}:
                return {**shown, "tool_choice": Named(*self._chosen(choice, "tool_choice"))}
            case {"type": str() as kind}:
                raise _cannot_force(f"a tool of the type {kind!r:.60}")
        raise RequestError(
            'tool_choice must be "auto", "none", "required" or an object like {"type": "function", "name": "..."}.',
            "tool_choice",
        )

    def _chosen(self, choice: Json, where: str) -> list[str]:
        if choice.get("type") not in ("function", "custom"):
            return []
        chosen = read(_Choice, choice, where)
        if (name := flat_name(chosen.namespace, chosen.name)) not in self._tools:
            raise _cannot_force(f"the tool {name!r:.80}")
        return [name]

    def _keep(self, call_type: str, function: _Function, group: _Namespace | None, where: str) -> str:
        namespace, description = group.name if group else "", function.description
        if group and group.description:  # Only the first tool gets it: it may be long, and there may be hundreds.
            description, group.description = f"{group.description}\n\n{description}".strip(), ""
        name, tool = flat_name(namespace, function.name), Tool(call_type, function.name, namespace)
        if self._tools.setdefault(name, tool) != tool:
            raise RequestError(f"{where} and another tool would both be called {name!r:.80}. Rename one.", where)
        self._functions[name] = function_tool(name, description, function.parameters, function.strict)
        return name


def _as_function(tool: _Custom) -> _Function:
    description = tool.description
    if tool.format.type == "grammar":
        note("The grammars of custom tools are shown to the model, but not enforced.")
        description += f"\n\nThe input must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
    return _Function(name=tool.name, description=description.strip(), parameters=_FREEFORM)


def _cannot_force(wanted: str) -> RequestError:
    return RequestError(
        f"tool_choice asks for {wanted}, but tools has no such function or custom tool. This server cannot run "
        'OpenAI\'s hosted tools. Define the tool, or set tool_choice to "auto".',
        "tool_choice",
    )
