"""Turns one output's tokens into text as they arrive."""

import codecs
from collections.abc import Collection, Mapping, Sequence

from loadstone.text.tidy import SpaceTidier
from loadstone.text.tokenizer import Tokenizer

_LONGEST_UNFINISHED = 3  # Bytes of a UTF-8 character that can still be waiting for another.


class _StopSearch:
    """Follows one stop string through a text by Knuth, Morris and Pratt's method, so nothing is read twice."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.matched = 0
        # Grown only as far as a match has come, so a huge stop string costs nothing up front.
        self._fallback = [0, 0]

    def ends_in(self, text: str) -> int | None:
        """Reads on through `text`, and gives the offset just past the first match that ends in it."""
        end = None
        for offset, char in enumerate(text, 1):
            self.matched = self._advance(self.matched, char)
            if self.matched == len(self._fallback):
                self._fallback.append(self._advance(self._fallback[-1], char))
            if self.matched == len(self.stop):
                end = end or offset
                self.matched = self._fallback[self.matched]
        return end

    def _advance(self, matched: int, char: str) -> int:
        while matched and self.stop[matched] != char:
            matched = self._fallback[matched]
        return matched + (self.stop[matched] == char)


class TextStream:
    """The pieces that `push` and `finish` return add up to the output's text, cut at the first stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
        strips_space: bool = False,
        end_text: str | None = None,
        shown_ids: Collection[int] = (),
        signs: Mapping[int, str] | None = None,
        verbatim: bool = False,
    ) -> None:
        """`end_text` is a stop string that is never part of the text. `strips_space` drops a space at the start.

        `shown_ids` are special tokens that are not skipped, and `signs` stand in the place of others. A `verbatim`
        text is just its tokens' bytes, as a grammar sees them.
        """
        self.stopped_by: str | None = None
        self._vocabulary = tokenizer._vocabulary
        self._searches = [_StopSearch(text) for text in (*stop, end_text) if text]
        self._end_text = end_text
        self._tidier = SpaceTidier() if self._vocabulary.tidies_spaces and not verbatim else None
        self._include_stop = include_stop
        self._skip_special, self._shown_ids, self._signs = skip_special_tokens, shown_ids, signs or {}
        self._joins_added_tokens = not (skip_special_tokens or spaces_between_special_tokens or verbatim)
        self._after_added_token = False
        self._held = ""

        prompt_end = b""
        for token_id in () if verbatim else reversed(prompt_ids):
            prompt_end = self._vocabulary.bytes_of(token_id, skip_special_tokens) + prompt_end
            if len(prompt_end) >= _LONGEST_UNFINISHED:
                break
        self._strips_space = strips_space or (self._vocabulary.strips_first_space and not (prompt_end or verbatim))
        # A prompt of ids can end inside a character, which the output completes.
        self._unfinished = prompt_end[codecs.utf_8_decode(prompt_end, "replace")[1] :]

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        """The text that this token makes certain. Without `may_stop`, a stop string that it completes is plain text."""
        sign = self._signs.get(token_id)
        text = self._decoded(b"", final=True) + sign if sign else self._decoded(self._next_bytes(token_id))
        return self._searched(text, may_stop) if self._searches else text

    def finish(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD, as in `Tokenizer.decode`."""
        text = self._searched(self._decoded(b"", final=True), may_stop=self._tidier is not None)
        held, self._held = self._held, ""
        return text + held if self.stopped_by is None else text

    def _decoded(self, data: bytes, final: bool = False) -> str:
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._unfinished = data[used:]
        return self._tidier.tidied(text, final=final) if self._tidier else text

    def _searched(self, new: str, may_stop: bool) -> str:
        if self.stopped_by is not None:
            return ""
        text = self._held + new
        matches = [
            (len(self._held) + end - len(search.stop), len(search.stop), search.stop)
            for search in self._searches
            if (end := search.ends_in(new)) is not None
        ]
        if matches and may_stop:
            start, length, self.stopped_by = min(matches)
            included = self._include_stop and self.stopped_by != self._end_text
            return text[: start + length if included else start]
        certain = len(text) - max((search.matched for search in self._searches), default=0)
        self._held = text[certain:]
        return text[:certain]

    def _next_bytes(self, token_id: int) -> bytes:
        data = self._vocabulary.bytes_of(token_id, self._skip_special and token_id not in self._shown_ids)
        if self._joins_added_tokens:
            # As in vLLM, the setting never adds a space: it only leaves the second of two added tokens as written.
            added = self._vocabulary.added.get(token_id)
            if added is not None and self._after_added_token:
                data = added.content.encode()
            self._after_added_token = added is not None
        if data and self._strips_space:
            data, self._strips_space = data.removeprefix(b" "), False
        return data
