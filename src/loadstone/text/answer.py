"""Splits an answer, as it arrives, into reasoning, what is said, and calls."""

import re
from collections.abc import Callable, Iterable

from loadstone.text.calls.reading import Calling, CallReader
from loadstone.text.parsing import Parser
from loadstone.text.parts import CallStart, Part, Said, Thought
from loadstone.text.reasoning import Reasoning
from loadstone.text.scanner import Reading, Scanner

_LINE_BREAKS = re.compile(r"[\r\n]*")


class AnswerParser(Parser):
    """The parts are the same however the text is cut. Space next to a marker belongs to the marker."""

    def __init__(self, reasoning: Reasoning | None, calling: Calling | None, hidden: Iterable[str] = ()) -> None:
        """`hidden` are control tokens, which are in the text only to be seen here, and so are never passed on."""
        super().__init__(calling)
        self._reasoning, self._calling, self._hidden = reasoning, calling, tuple(hidden)
        self._thought, self._said = (_Prose(kind, self._hidden, self._emit) for kind in (Thought, Said))
        self._thought.holds_space, self._said.holds_space = True, calling is not None

    def _read(self) -> Reading[None]:
        if self._reasoning:
            yield from self._read_reasoning(self._reasoning)
        markers: tuple[str, ...] = ()
        if self._calls and self._calling:
            self._said.write((yield from self._scanner.space()))
            yield from self._read_calls(self._calls)
            trigger = self._calling.format.trigger
            markers = (trigger,) if trigger and not self._calling.only_first else ()
        again = self._reasoning
        if again and again.recurs and again.end in self._hidden:
            markers += (again.start,)
        while marker := (yield from self._scanner.until(markers, self._said.write)):
            if again and marker == again.start:
                yield from self._read_thought(again)
            elif self._calls:
                yield from self._read_calls(self._calls)
        self._said.close(keep_space=True)

    def _read_reasoning(self, reasoning: Reasoning) -> Reading[None]:
        self.has_thought = reasoning.opened
        if not reasoning.resumed:
            space = yield from self._scanner.space()
            if not ((yield from self._scanner.ahead(reasoning.start)) == reasoning.start or reasoning.opened):
                self._said.write(space)
                return
            self.has_thought = True
        yield from self._read_thought(reasoning, reasoning.resumed)

    def _read_thought(self, reasoning: Reasoning, resumed: bool = False) -> Reading[None]:
        scanner, thought = self._scanner, self._thought
        if not resumed:
            yield from scanner.takes(reasoning.start)  # A model may repeat a marker that the template has written.
            yield from scanner.space()
        trigger = self._calling.format.trigger if self._calling else ""
        end = yield from scanner.until((reasoning.end, trigger) if trigger else (reasoning.end,), thought.write)
        if end == trigger:
            # Qwen's models at times go on to their calls without closing the reasoning. Only the end can tell.
            pieces: list[str] = []
            end = yield from scanner.until((reasoning.end,), pieces.append)
            if end is None and self._is_all_calls("".join(pieces)):
                thought.close(keep_space=False)
                scanner.feed("".join(pieces), last=True)
                return
            thought.write("".join(pieces))
        thought.close(keep_space=end is None)
        if end:
            scanner.take(len(end))
            yield from scanner.run(_LINE_BREAKS)

    def _is_all_calls(self, text: str) -> bool:
        trial = AnswerParser(None, self._calling)
        return not any(isinstance(part, Said) for part in trial.push(text, last=True)) and trial.made_calls

    def _read_calls(self, calls: CallReader) -> Reading[None]:
        self._scanner.taken()
        before = calls.completed
        rest = yield from calls.read()
        if calls.completed > before:
            self._said.follows_call()
        self._said.write(rest)

    def _emit(self, part: Part) -> None:
        if isinstance(part, CallStart):
            self._said.close(keep_space=False)
        super()._emit(part)


class _Prose:
    """Passes text on without control tokens, and can hold back space until it is known what follows it."""

    def __init__(self, kind: type[Thought | Said], hidden: tuple[str, ...], emit: Callable[[Part], None]) -> None:
        self.holds_space = False
        self._kind, self._hidden, self._emit = kind, hidden, emit
        self._space: list[str] = []
        self._has_text = False
        self._gap: str | None = None
        self._scanner = Scanner()
        self._reading = self._read(self._scanner)

    def write(self, text: str, last: bool = False) -> None:
        self._scanner.feed(text, last)
        next(self._reading, None)

    def follows_call(self) -> None:
        """The space round calls gives way to one line break between the texts on either side, if there are two."""
        self._gap = "\n" if self._has_text else ""

    def close(self, keep_space: bool) -> None:
        self.write("", last=True)
        if keep_space and self._space:
            self._emit(self._kind("".join(self._space)))
        self._space, self._scanner = [], Scanner()
        self._reading = self._read(self._scanner)

    def _read(self, scanner: Scanner) -> Reading[None]:
        while token := (yield from scanner.until(self._hidden, self._pass_on)):
            scanner.take(len(token))

    def _pass_on(self, text: str) -> None:
        if self._gap is not None:
            if not text.strip():
                return
            text, self._gap = self._gap + text.lstrip(), None
        if body := text.rstrip() if self.holds_space else text:
            self._emit(self._kind("".join(self._space) + body))
            self._space, self._has_text = [], True
        if space := text[len(body) :]:
            self._space.append(space)
