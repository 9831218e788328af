"""The tokens that end a turn in the formats whose checkpoints often list too few or too many."""

from dataclasses import replace

from loadstone.text.harmony.channels import CALL, END, RETURN, marker_ids
from loadstone.text.vocabulary import Vocabulary

_GEMMA4_ENDS = ("<turn|>", "<|tool_response>")


def with_known_ends(vocabulary: Vocabulary) -> Vocabulary:
    if harmony := marker_ids(vocabulary):
        false_ends = frozenset({harmony[END]})
        end_ids = (vocabulary.end_ids | {harmony[RETURN], harmony[CALL]}) - false_ends
        return replace(vocabulary, end_ids=end_ids, false_end_ids=false_ends)
    gemma = {token_id for token_id, token in vocabulary.added.items() if token.content in _GEMMA4_ENDS}
    return replace(vocabulary, end_ids=vocabulary.end_ids | gemma) if len(gemma) == len(_GEMMA4_ENDS) else vocabulary
