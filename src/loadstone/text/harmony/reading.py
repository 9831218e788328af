"""Splits an answer in Harmony, as it arrives, into reasoning, what is said, and calls."""

import re
from dataclasses import dataclass

from loadstone.text.calls.body import NAME
from loadstone.text.calls.reading import Calling, CallReader
from loadstone.text.calls.values import MalformedError, json_value
from loadstone.text.harmony.channels import CHANNEL, CONSTRAIN, MESSAGE, OWN_TURN, SIGNS, START, Channels
from loadstone.text.parsing import Parser
from loadstone.text.parts import Said, Thought
from loadstone.text.scanner import Reading, Sink

_MARKER_OF = {sign: marker for marker, sign in SIGNS.items()}
_SIGNS = tuple(_MARKER_OF)
_WORDS = re.compile(f"[^{''.join(_SIGNS)}]*")


@dataclass
class _Header:
    author: str = "assistant"
    channel: str = ""
    recipient: str = ""
    overrun: str = ""
    """Text that was read as part of the header, and proved to be the start of the message."""

    @property
    def is_call(self) -> bool:
        return self.recipient not in ("", "assistant", "all")


class HarmonyParser(Parser):
    """Takes a text that has signs for its markers. The parts are the same however it is cut."""

    def __init__(self, channels: Channels, calling: Calling | None) -> None:
        super().__init__(calling)
        self.signs_before_answer: int | None = None
        """How many signs came before the text of the first message that is not reasoning, once that has begun."""
        self._thinks = channels.thinks
        self._written: set[type[Thought | Said]] = set()
        begun = channels.begun.removeprefix(OWN_TURN)
        for marker, sign in SIGNS.items():
            begun = begun.replace(marker, sign)
        self._signs = -sum(map(begun.count, _SIGNS))
        self._scanner.feed(begun, last=False)

    def _read(self) -> Reading[None]:
        # A model that goes on to write another's message has finished its own answer.
        while (header := (yield from self._header())) and header.author == "assistant":
            is_call = header.is_call and self._calls is not None
            is_thought = self._thinks and header.channel == "analysis" and not is_call
            if self.signs_before_answer is None:
                self.has_thought |= is_thought
                self.signs_before_answer = None if is_thought else self._signs
            if self._calls and is_call:
                yield from self._call(self._calls, header)
            else:
                yield from self._body(header, self._writer(Thought if is_thought else Said))

    def _header(self) -> Reading[_Header | None]:
        """None if the answer ends in it. Text that cannot be part of one begins the message, so that none is lost."""
        scanner, header, has_type = self._scanner, _Header(), False
        while True:
            space = yield from scanner.space()
            if not (char := (yield from scanner.peek())):
                return None
            if marker := _MARKER_OF.get(char):
                self._take_sign()
                header.overrun = ""
                if marker == MESSAGE:
                    return header
                if marker == CHANNEL:
                    header.channel = yield from scanner.run(NAME)
                elif marker == START:
                    header = _Header((yield from scanner.run(NAME)) or "assistant")
                has_type = False
            elif (yield from scanner.takes("to=")):
                header.recipient = yield from scanner.run(NAME)
            elif (header.channel or header.recipient) and not has_type and (kind := (yield from scanner.run(NAME))):
                header.overrun, has_type = kind, True  # The type of the content, such as json.
            else:
                header.overrun += space
                return header

    def _body(self, header: _Header, sink: Sink) -> Reading[None]:
        """A header's first marker ends it too, since models at times leave out its own end."""
        if header.overrun:
            sink(header.overrun)
        while True:
            yield from self._scanner.run(_WORDS, sink)
            if _MARKER_OF.get((yield from self._scanner.peek())) not in (MESSAGE, CONSTRAIN):
                return
            self._take_sign()

    def _call(self, calls: CallReader, header: _Header) -> Reading[None]:
        """A recipient outside `functions` is a tool from the model's training. The client can say that it has none."""
        pieces: list[str] = []

        def pass_on(text: str) -> None:
            if text := text if pieces else text.lstrip():
                pieces.append(text)
                calls.arguments(text)

        calls.start(header.recipient.removeprefix("functions.") or header.recipient)
        yield from self._body(header, pass_on)
        try:
            if isinstance(json_value("".join(pieces)), dict):
                calls.end()
        except MalformedError:
            return

    def _writer(self, kind: type[Thought | Said]) -> Sink:
        """A line break parts two messages of one kind."""
        gap = "\n" if kind in self._written else ""

        def write(text: str) -> None:
            nonlocal gap
            self._emit(kind(gap + text))
            self._written.add(kind)
            gap = ""

        return write

    def _take_sign(self) -> None:
        self._scanner.take(1)
        self._scanner.taken()
        self._signs += 1
