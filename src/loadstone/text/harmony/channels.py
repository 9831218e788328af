"""Harmony's control tokens, and where among its messages a prompt leaves off."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loadstone.text.vocabulary import Vocabulary

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
RETURN, CALL = "<|return|>", "<|call|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)
CLOSERS = (END, RETURN, CALL)
SIGNS = {marker: chr(0xD800 + index) for index, marker in enumerate(MARKERS)}
"""What stands for each in a text that is to be read. No bytes decode to a surrogate, so no words can pass for one."""
OWN_TURN = f"{START}assistant"
NO_THOUGHT = f"{CHANNEL}analysis{MESSAGE}{END}{OWN_TURN}"
_LONGEST_HEADER = 64  # In tokens.


@dataclass(frozen=True)
class Channels:
    ids: Mapping[str, int]
    """Of the markers."""
    begun: str
    """The header of the message that the prompt leaves open, as far as it goes, or nothing if none is open."""
    thinks: bool = True
    """If not, the analysis channel counts as part of the answer, and a constraint leaves no room for it."""

    @property
    def signs(self) -> dict[int, str]:
        return {token_id: SIGNS[marker] for marker, token_id in self.ids.items()}


def marker_ids(vocabulary: Vocabulary) -> dict[str, int]:
    """Empty unless all of them are control tokens of this vocabulary."""
    found = {marker: vocabulary.encoder.token_to_id(marker) for marker in MARKERS}
    control = {marker: each for marker, each in found.items() if each is not None and vocabulary.is_special(each)}
    return control if len(control) == len(MARKERS) else {}


def channels_after(vocabulary: Vocabulary, prompt_ids: Sequence[int], thinks: bool) -> Channels | None:
    """None if the prompt goes on with a message that is not the model's own."""
    ids = marker_ids(vocabulary)
    bounds = {ids[marker] for marker in (START, *CLOSERS)}
    at = next((at for at in reversed(range(len(prompt_ids))) if prompt_ids[at] in bounds), None)
    if at is None:
        return None
    if prompt_ids[at] != ids[START]:
        return Channels(ids, "", thinks)
    opening = b"".join(map(vocabulary.bytes_of, prompt_ids[at : at + _LONGEST_HEADER])).decode(errors="replace")
    header = "".join(opening.partition(MESSAGE)[:2])
    return Channels(ids, header, thinks) if header.startswith(OWN_TURN) else None
