"""An answer's parts as output items, and as the events that build them."""

from collections.abc import Iterator, Sequence

from loadstone.server.openai.responses.fields import ResponseFields
from loadstone.server.openai.responses.items import Item, Message, Thinking, call_item
from loadstone.server.openai.responses.store import item_id
from loadstone.server.openai.responses.tools import Toolbox
from loadstone.server.wire import Json
from loadstone.text.parts import CallArguments, CallStart, Part, Said, Thought


class Output:
    def __init__(self, response_id: str, fields: ResponseFields, toolbox: Toolbox) -> None:
        self.items: list[Item] = []
        self._response_id, self._fields, self._toolbox = response_id, fields, toolbox
        self._logprobs: list[Json] = []
        """Of tokens whose text is still held back."""

    def add(self, parts: Sequence[Part], logprobs: Sequence[Json], is_reasoning: bool) -> Iterator[Json]:
        """`logprobs` and `is_reasoning` tell of the token that brought these parts."""
        if is_reasoning:  # Then so were those held back, which spelt its marker.
            self._logprobs.clear()
        else:
            self._logprobs += logprobs
        for part in parts:
            last = self.items[-1] if self.items else None
            match part:
                case Thought(text=text) if text and self._fields.include_reasoning:
                    if not isinstance(last, Thinking):
                        yield from self._start(last := Thinking("reasoning.encrypted_content" in self._fields.include))
                    yield from self._placed(last.grown(text))
                case Said(text=text) if text:
                    if not isinstance(last, Message):
                        yield from self._start(last := Message())
                    yield from self._placed(last.grown(text, self._take_logprobs()))
                case CallStart():
                    self._logprobs.clear()
                    yield from self._start(call_item(self._toolbox.called(part.name), part.id))
                case CallArguments(text=text):
                    self._logprobs.clear()
                    yield from self._placed(self.items[-1].grown(text))

    def finish(self, status: str) -> Iterator[Json]:
        if not self.items:  # Clients look for a message, even if it is empty.
            yield from self._start(message := Message())
            yield from self._placed(message.grown(""))
        if isinstance(last := self.items[-1], Message):
            last.logprobs += self._take_logprobs()
        yield from self._end(status)

    def _take_logprobs(self) -> list[Json]:
        taken, self._logprobs = self._logprobs, []
        return taken

    def _start(self, item: Item) -> Iterator[Json]:
        if self.items:
            yield from self._end("completed")
        item.id = item_id(item.prefix, self._response_id, len(self.items))
        self.items.append(item)
        yield self._item_event("added")
        yield from self._placed(item.started())

    def _end(self, status: str) -> Iterator[Json]:
        self.items[-1].status = status if self.items[-1].is_whole() else "incomplete"
        yield from self._placed(self.items[-1].ended())
        yield self._item_event("done")

    def _item_event(self, what: str) -> Json:
        index = len(self.items) - 1
        return {"type": f"response.output_item.{what}", "output_index": index, "item": self.items[index].json()}

    def _placed(self, events: Sequence[Json]) -> list[Json]:
        return [{**each, "item_id": self.items[-1].id, "output_index": len(self.items) - 1} for each in events]
