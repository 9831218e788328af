"""The parts of one answer, as a chat's message or as the deltas of a stream."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from loadstone.server.openai.tools import INPUT
from loadstone.server.wire import Json
from loadstone.text.calls.values import MalformedError, json_value
from loadstone.text.parts import CallArguments, CallStart, Part, Said, Thought


@dataclass
class Wording:
    shows_reasoning: bool
    is_legacy: bool
    custom_names: Collection[str]
    _custom: CallStart | None = None
    _arguments: list[str] = field(default_factory=list)

    def delta(self, parts: Sequence[Part], last: bool) -> Json:
        """Only the keys for which there is news."""
        said = "".join(part.text for part in parts if isinstance(part, Said))
        thought = "".join(part.text for part in parts if isinstance(part, Thought) and self.shows_reasoning)
        calls: dict[int, Json] = {}
        for index, news in self._calls(parts, last):
            if index in calls:
                calls[index]["function"]["arguments"] += news["function"]["arguments"]
            else:
                calls[index] = {"index": index, **news}
        delta: Json = {"content": said, "reasoning": thought, "reasoning_content": thought}
        if self.is_legacy:
            delta["function_call"] = calls[0]["function"] if calls else None
        else:
            delta["tool_calls"] = list(calls.values())
        return {key: value for key, value in delta.items() if value}

    def message(self, parts: Sequence[Part]) -> Json:
        message = self.delta(parts, last=True)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"content": None if message else "", **message}

    def _calls(self, parts: Sequence[Part], last: bool) -> Iterator[tuple[int, Json]]:
        for part in parts:
            if isinstance(part, CallStart):
                yield from self._custom_call()
                if part.name in self.custom_names:
                    self._custom = part
                else:
                    function = {"name": part.name, "arguments": ""}
                    yield part.index, {"id": part.id, "type": "function", "function": function}
            elif isinstance(part, CallArguments):
                if self._custom:
                    self._arguments.append(part.text)
                else:
                    yield part.index, {"function": {"arguments": part.text}}
        if last:
            yield from self._custom_call()

    def _custom_call(self) -> Iterator[tuple[int, Json]]:
        """It is sent whole, since its text is known only when its arguments are."""
        if call := self._custom:
            custom = {"name": call.name, INPUT: _input_of("".join(self._arguments))}
            self._custom, self._arguments = None, []
            yield call.index, {"id": call.id, "type": "custom", "custom": custom}


def _input_of(arguments: str) -> str:
    try:
        text = json_value(arguments).get(INPUT)
    except MalformedError:
        return arguments
    return text if isinstance(text, str) else arguments
