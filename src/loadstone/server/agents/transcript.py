"""Gathers a flat run of texts, reasoning, calls and results into chat messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from loadstone.errors import RequestError
from loadstone.server.body import json_object
from loadstone.server.wire import Json


@dataclass
class _Answer:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        extra = {"reasoning_content": "\n".join(self.thoughts), "tool_calls": self.calls}
        return {"role": "assistant", "content": "\n".join(self.texts), **{k: v for k, v in extra.items() if v}}


class Transcript:
    """All that the assistant does between two other messages is one message, as the model wrote it in one turn."""

    def __init__(self, earlier: Sequence[Json] = ()) -> None:
        self._turns: list[Json | _Answer] = list(earlier)
        self._tool_of = {call["id"]: call["function"]["name"] for m in earlier for call in m.get("tool_calls", ())}

    def messages(self) -> list[Json]:
        return [turn.message() if isinstance(turn, _Answer) else turn for turn in self._turns]

    def say(self, role: str, text: str) -> None:
        if role != "assistant":
            self._turns.append({"role": role, "content": text})
        else:
            self._answer().texts += [text] if text else []

    def think(self, text: str) -> None:
        if text:
            self._answer().thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: Json | str) -> None:
        self._tool_of[call_id] = name
        self._answer().calls.append(
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        )

    def result(self, call_id: str, text: str, where: str) -> None:
        if call_id not in self._tool_of:
            raise RequestError(
                f"{where} is the result of the call {call_id!r:.80}, but no call before it has that id. "
                "Send the call too.",
                where,
            )
        self._turns.append({"role": "tool", "tool_call_id": call_id, "name": self._tool_of[call_id], "content": text})

    def _answer(self) -> _Answer:
        if self._turns and isinstance(last := self._turns[-1], _Answer):
            return last
        self._turns.append(answer := _Answer())
        return answer


def arguments_of(text: str) -> Json:
    """Those of a broken call are kept as text, for the client to complain of."""
    try:
        return json_object(text.strip().encode() or b"{}")
    except ValueError:
        return {"invalid_json": text}


def function_tool(name: str, description: str, parameters: Json | None, strict: bool = False) -> Json:
    """In the chat route's form."""
    function = {
        "name": name,
        **({"description": description} if description else {}),
        "parameters": parameters or {"type": "object", "properties": {}},
        **({"strict": True} if strict else {}),
    }
    return {"type": "function", "function": function}
