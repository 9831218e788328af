"""Follows the reasoning that may come before a constrained answer."""

from dataclasses import dataclass
from enum import Enum, auto

from loadstone.engine.grammar.lexicon import Lexicon, Mask
from loadstone.text import Reasoning

_MOST_NEWLINES = 2


class Phase(Enum):
    UNDECIDED = auto()
    """The text so far could be the start of the answer, or of the marker that opens reasoning."""
    THINKING = auto()
    PAUSE = auto()
    """Newlines between the reasoning and the answer, which belong to neither."""
    OVER = auto()


@dataclass(frozen=True)
class LeadIn:
    """Markers are found in the tokens' bytes, so they can be control tokens, added tokens or plain text."""

    phase: Phase
    start: bytes = b""
    end: bytes = b""
    written: bytes = b""
    """As much of the next marker, or of the pause, as is there."""

    @classmethod
    def of(cls, reasoning: Reasoning | None) -> "LeadIn":
        if reasoning is None or reasoning.closed:
            return cls(Phase.OVER)
        phase = Phase.THINKING if reasoning.opened else Phase.UNDECIDED
        return cls(phase, reasoning.start.lstrip().encode(), reasoning.end.encode())

    def permitted(self, lexicon: Lexicon) -> Mask:
        """Beside those that begin the answer."""
        match self.phase:
            case Phase.UNDECIDED:
                return lexicon.spelling_on(self.start.removeprefix(self.written), not self.written)
            case Phase.THINKING:
                return ~lexicon.overshooting(self.written, self.end)
            case Phase.PAUSE:
                return lexicon.newlines(max(0, _MOST_NEWLINES - len(self.written)))
        return lexicon.nothing

    def after(self, data: bytes) -> "LeadIn":
        text = self.written + data
        match self.phase:
            case Phase.UNDECIDED if text.lstrip().startswith(self.start):
                return self._in(Phase.THINKING).after(text.lstrip().removeprefix(self.start))
            case Phase.UNDECIDED if self.start.startswith(text.lstrip()):
                return self._in(Phase.UNDECIDED, text.lstrip())
            case Phase.THINKING if self.end in text:
                return self._in(Phase.PAUSE, text.partition(self.end)[2])
            case Phase.THINKING:
                begun = max(size for size in range(len(self.end)) if text.endswith(self.end[:size]))
                return self._in(Phase.THINKING, self.end[:begun])
            case Phase.PAUSE if data and not data.strip(b"\n") and len(text) <= _MOST_NEWLINES:
                return self._in(Phase.PAUSE, text)
        return self._in(Phase.OVER)

    def _in(self, phase: Phase, written: bytes = b"") -> "LeadIn":
        return LeadIn(phase, self.start, self.end, written)
