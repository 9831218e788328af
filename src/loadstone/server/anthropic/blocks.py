"""An answer's parts as content blocks, and as the events that build them."""

from collections.abc import Iterable, Iterator

from loadstone.server.agents.sealing import sealed
from loadstone.server.agents.transcript import arguments_of
from loadstone.server.wire import Json
from loadstone.text.parts import CallArguments, CallStart, Part, Said, Thought


class Blocks:
    def __init__(self, shows_thinking: bool) -> None:
        self.content: list[Json] = []
        """Those that are closed."""
        self._shows_thinking = shows_thinking
        self._open: Json = {}
        self._pieces: list[str] = []

    def add(self, parts: Iterable[Part]) -> Iterator[Json]:
        for part in parts:
            match part:
                case Thought(text=text) if text:
                    yield from self._continue({"type": "thinking", "thinking": "", "signature": ""})
                    self._pieces.append(text)
                    if self._shows_thinking:
                        yield self._delta(type="thinking_delta", thinking=text)
                case Said(text=text) if text:
                    yield from self._continue({"type": "text", "text": ""})
                    self._pieces.append(text)
                    yield self._delta(type="text_delta", text=text)
                case CallStart():
                    yield from self._start({"type": "tool_use", "id": part.id, "name": part.name, "input": {}})
                case CallArguments(text=text):
                    self._pieces.append(text)
                    yield self._delta(type="input_json_delta", partial_json=text)

    def close(self) -> Iterator[Json]:
        block, text = self._open, "".join(self._pieces)
        match block.get("type"):
            case None:
                return
            case "thinking":
                # Some clients drop a block that has no signature.
                shown, hidden = (text, "") if self._shows_thinking else ("", text)
                block = {**block, "thinking": shown, "signature": sealed(hidden)}
                yield self._delta(type="signature_delta", signature=block["signature"])
            case "text":
                block = {**block, "text": text}
            case "tool_use":
                block = {**block, "input": arguments_of(text)}
        yield {"type": "content_block_stop", "index": len(self.content)}
        self.content.append(block)
        self._open, self._pieces = {}, []

    def _continue(self, empty: Json) -> Iterator[Json]:
        if self._open != empty:
            yield from self._start(empty)

    def _start(self, empty: Json) -> Iterator[Json]:
        yield from self.close()
        self._open = empty
        yield {"type": "content_block_start", "index": len(self.content), "content_block": empty}

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": len(self.content), "delta": delta}
