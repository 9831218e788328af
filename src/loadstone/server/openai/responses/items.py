"""The kinds of output item. Each holds its text so far, and words the events that build it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from loadstone.server.agents.sealing import sealed
from loadstone.server.agents.transcript import arguments_of
from loadstone.server.openai.responses.tools import Tool
from loadstone.server.wire import Json


class Item(ABC):
    prefix: str
    """Of its id."""

    def __init__(self) -> None:
        self.id, self.status = "", "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def json(self) -> Json:
        return {"id": self.id, "status": self.status, **self._fields()}

    def started(self) -> list[Json]:
        return []

    def grown(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return []

    def ended(self) -> list[Json]:
        return []

    def is_whole(self) -> bool:
        return True

    @abstractmethod
    def _fields(self) -> Json: ...


class _OnePart(Item):
    """An item whose content is one part, which is added after the item itself."""

    part_type: str

    def started(self) -> list[Json]:
        return [{"type": "response.content_part.added", "content_index": 0, "part": self._part()}]

    def grown(self, text: str) -> list[Json]:
        super().grown(text)
        return [{"type": f"response.{self.part_type}.delta", "content_index": 0, "delta": text}]

    def ended(self) -> list[Json]:
        return [
            {"type": f"response.{self.part_type}.done", "content_index": 0, "text": self.text},
            {"type": "response.content_part.done", "content_index": 0, "part": self._part()},
        ]

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.text}

    def _content(self) -> list[Json]:
        return [self._part()] if self._pieces else []


class Thinking(_OnePart):
    prefix, part_type = "rs", "reasoning_text"

    def __init__(self, is_sealed: bool) -> None:
        super().__init__()
        self._is_sealed = is_sealed

    def _fields(self) -> Json:
        opaque = {"encrypted_content": sealed(self.text)} if self._is_sealed and self._pieces else {}
        return {"type": "reasoning", "summary": [], "content": self._content(), **opaque}


class Message(_OnePart):
    prefix, part_type = "msg", "output_text"

    def __init__(self) -> None:
        super().__init__()
        self.logprobs: list[Json] = []

    def grown(self, text: str, logprobs: Sequence[Json] = ()) -> list[Json]:
        self.logprobs += logprobs
        return [{**delta, "logprobs": _without_bytes(logprobs)} for delta in super().grown(text)]

    def ended(self) -> list[Json]:
        text, part = super().ended()
        return [{**text, "logprobs": _without_bytes(self.logprobs)}, part]

    def _part(self) -> Json:
        return {**super()._part(), "annotations": [], "logprobs": list(self.logprobs)}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}


class _Call(Item):
    def __init__(self, tool: Tool, call_id: str) -> None:
        super().__init__()
        self._tool, self._call_id = tool, call_id

    def is_whole(self) -> bool:
        return arguments_of(self.text) != {"invalid_json": self.text}

    def _fields(self) -> Json:
        tool = self._tool
        namespace = {"namespace": tool.namespace} if tool.namespace else {}
        return {"type": tool.call_type, "call_id": self._call_id, "name": tool.name, **namespace}


class _FunctionCall(_Call):
    prefix = "fc"

    def grown(self, text: str) -> list[Json]:
        super().grown(text)
        return [{"type": "response.function_call_arguments.delta", "delta": text}]

    def ended(self) -> list[Json]:
        return [{"type": "response.function_call_arguments.done", "name": self._tool.name, "arguments": self.text}]

    def _fields(self) -> Json:
        return {**super()._fields(), "arguments": self.text}


class _CustomCall(_Call):
    """The model writes the input as a JSON string, so it is sent only once that is whole."""

    prefix = "ctc"

    def ended(self) -> list[Json]:
        return [
            {"type": "response.custom_tool_call_input.delta", "delta": self._input()},
            {"type": "response.custom_tool_call_input.done", "input": self._input()},
        ]

    def _fields(self) -> Json:
        return {**super()._fields(), "input": self._input()}

    def _input(self) -> str:
        if self.status != "completed":
            return ""  # Clients run a call whatever its status, and half a command may do harm.
        match list(arguments_of(self.text).values()):
            case [str() as only]:
                return only
        return self.text


class _SearchCall(_Call):
    prefix = "tsc"

    def _fields(self) -> Json:
        arguments = arguments_of(self.text)
        return {"type": self._tool.call_type, "call_id": self._call_id, "execution": "client", "arguments": arguments}


def call_item(tool: Tool, call_id: str) -> Item:
    kinds = {"function_call": _FunctionCall, "custom_tool_call": _CustomCall, "tool_search_call": _SearchCall}
    return kinds[tool.call_type](tool, call_id)


def _without_bytes(logprobs: Sequence[Json]) -> list[Json]:
    def brief(entry: Json) -> Json:
        return {"token": entry["token"], "logprob": entry["logprob"]}

    return [{**brief(entry), "top_logprobs": list(map(brief, entry["top_logprobs"]))} for entry in logprobs]
