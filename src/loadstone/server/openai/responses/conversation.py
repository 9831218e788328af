"""A request's input items, after those of the response that it continues, as chat messages."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from loadstone.errors import RequestError
from loadstone.server.agents.objects import Content, Text, located, not_text, read
from loadstone.server.agents.sealing import unsealed
from loadstone.server.agents.transcript import Transcript
from loadstone.server.fields import Fields
from loadstone.server.openai.responses.fields import ResponseFields
from loadstone.server.openai.responses.store import Store
from loadstone.server.openai.responses.tools import SEARCH, Toolbox, flat_name
from loadstone.server.wire import Json


class _Message(Fields):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class _Refusal(Fields):
    refusal: str


class _Reasoning(Fields):
    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)
    encrypted_content: str = ""


class _Call(Fields):
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""


class _Output(Fields):
    call_id: str
    output: Content


class _Search(Fields):
    call_id: str = ""
    arguments: Json = Field(default_factory=dict)
    tools: list[Json] = Field(default_factory=list)


class _Reference(Fields):
    id: str


class Conversation:
    def __init__(self, fields: ResponseFields, store: Store) -> None:
        history: Json = {"messages": [], "tools": []}
        output: list[Json] = []
        if fields.previous_response_id is not None:
            history, output = store.continuation(fields.previous_response_id)
        self._store, self._referenced = store, set[str]()
        self._transcript = Transcript(history["messages"])
        self.toolbox = Toolbox()
        self.loaded_tools: list[Json] = []
        """Those that came as input items, and so last as long as the conversation."""
        self.toolbox.add(fields.tools, "tools")
        self._load(history["tools"], "previous_response_id")
        for item, where in (*located(output, "previous_response_id"), *located(fields.input, "input")):
            self._add(item, where)
        self.messages = self._transcript.messages()
        if not self.messages:
            raise RequestError("input is missing or empty. Give a text, or a list of items.", "input")

    def _add(self, item: Json, where: str) -> None:
        transcript = self._transcript
        match item.get("type") or ("item_reference" if item.keys() & {"id", "role"} == {"id"} else "message"):
            case "message":
                message = read(_Message, item, where)
                transcript.say(message.role, _text(message.content, f"{where}.content"))
            case "reasoning":
                thought = read(_Reasoning, item, where)
                text = _text(thought.content, f"{where}.content") or unsealed(thought.encrypted_content)
                transcript.think(text or _text(thought.summary, f"{where}.summary"))
            case "function_call" | "custom_tool_call" as kind:
                call = read(_Call, item, where)
                arguments = call.arguments if kind == "function_call" else {"input": call.input}
                transcript.call(call.call_id, flat_name(call.namespace, call.name), arguments)
            case "function_call_output" | "custom_tool_call_output":
                result = read(_Output, item, where)
                transcript.result(result.call_id, _text(result.output, f"{where}.output"), where)
            case "tool_search_call":
                search = read(_Search, item, where)
                transcript.call(search.call_id, SEARCH, search.arguments)
            case "tool_search_output":
                found = read(_Search, item, where)
                names = self._load(found.tools, f"{where}.tools")
                transcript.result(found.call_id, f"Tools found: {', '.join(names) or 'none'}.", where)
            case "additional_tools":
                self._load(read(_Search, item, where).tools, f"{where}.tools")
            case "item_reference":
                self._add(self._referenced_item(read(_Reference, item, where).id, where), where)
            case _:
                raise not_text(item, where)

    def _load(self, tools: Sequence[Json], where: str) -> list[str]:
        self.loaded_tools += tools
        return self.toolbox.add(tools, where)

    def _referenced_item(self, item_id: str, where: str) -> Json:
        # Or a small request could stand for an input of any size.
        if item_id in self._referenced:
            raise RequestError(f"{where} refers to the item {item_id!r:.80} a second time. Remove it.", where)
        self._referenced.add(item_id)
        return self._store.item(item_id, where)


def _text(parts: Sequence[Json], where: str) -> str:
    return "\n".join(_part_text(*each) for each in located(parts, where))


def _part_text(part: Json, where: str) -> str:
    match part.get("type"):
        case "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text":
            return read(Text, part, where).text
        case "refusal":
            return read(_Refusal, part, where).refusal
    raise not_text(part, where)
