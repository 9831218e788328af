"""One text's place in a grammar."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from loadstone.engine.grammar import faults
from loadstone.engine.grammar.lexicon import Lexicon, Mask, has
from loadstone.engine.grammar.stack import on_deep_stack
from loadstone.errors import DeadEndError

_LIMITS = LLParserLimits(
    step_max_items=faults.STEP_ITEMS,
    max_items_in_row=faults.ROW_ITEMS,
    step_lexer_fuel=faults.STEP_LEXER_FUEL,
    max_lexer_states=faults.LEXER_STATES,
    verbose_errors=False,
)
# Every text is matched after a space, which either the model writes or we do. Forcing would need an encoder that
# changes no text, and would collide with banned tokens.
_FRAME = '%llguidance {"no_forcing": true}\nstart: " "'


@dataclass
class Matcher:
    _lexicon: Lexicon
    _state: LLMatcher
    _before_space: LLMatcher | None
    """Set until the first token, if a space at its start will be dropped from the text."""
    _reachable: Mask

    @classmethod
    def compiled(cls, lexicon: Lexicon, grammar: str, drops_space: bool, lead: str = "") -> "Matcher":
        """`lead` is an expression for what comes before the grammar's text. llguidance does this without the GIL."""
        frame = f"{_FRAME} {lead} @answer"
        both = json.dumps({"grammars": [{"lark_grammar": frame}, {"name": "answer", "lark_grammar": grammar}]})
        fresh = on_deep_stack(lambda: LLMatcher(lexicon.for_matchers, both, log_level=0, limits=_LIMITS), len(grammar))
        state = fresh.deep_copy()
        state.consume_tokens(lexicon.by_bytes(b" "))
        if state.is_error():
            cause = faults.gist(state.get_error())
            fix = (
                "Put it in quotes if it is not a control token"
                if "special token" in cause
                else "Correct or simplify it"
            )
            raise faults.refusal(f"The constraint cannot be compiled: {cause}. {fix}.")
        return cls(lexicon, state, fresh if drops_space else None, ~lexicon.mask(_unnamed(lexicon, lead + grammar)))

    def copy(self, at_text_start: bool = True) -> "Matcher":
        before = self._before_space.deep_copy() if self._before_space and at_text_start else None
        return replace(self, _state=self._state.deep_copy(), _before_space=before)

    def permitted(self) -> Mask:
        mask = self._mask_of(self._state)
        if self._before_space is None:
            return mask
        spaced = self._mask_of(self._before_space)
        return mask & ~self._lexicon.spaced | (spaced if mask.any() else spaced & ~self._lexicon.lone_space)

    def accepts(self, more: bytes = b"") -> bool:
        """Whether the text would satisfy the grammar if it ended after `more`."""
        if not more:
            return self._state.is_accepting()
        probe = self._lexicon.by_bytes(more)
        return self._reading(more).validate_tokens([*probe, self._lexicon.end]) > len(probe)

    def consume(self, token_id: int) -> None:
        self._state, self._before_space = self._reading(self._lexicon.spellings[token_id]), None
        self._state.consume_token(token_id)
        _require_alive(self._state)

    def _reading(self, data: bytes) -> LLMatcher:
        return self._before_space if self._before_space and data.startswith(b" ") else self._state

    def _mask_of(self, state: LLMatcher) -> Mask:
        mask = np.frombuffer(state.compute_bitmask(), np.uint32, self._lexicon.words)
        _require_alive(state)
        return mask & self._reachable


@dataclass
class AnyOf:
    """A text that satisfies one of some grammars. Within one grammar, llguidance fails on schemas that begin alike."""

    _matchers: list[Matcher]
    _masks: Sequence[Mask] = ()

    def copy(self, at_text_start: bool = True) -> "AnyOf":
        return replace(self, _matchers=[each.copy(at_text_start) for each in self._matchers])

    def permitted(self) -> Mask:
        self._masks = [each.permitted() for each in self._matchers]
        return functools.reduce(np.bitwise_or, self._masks)

    def accepts(self, more: bytes = b"") -> bool:
        return any(each.accepts(more) for each in self._matchers)

    def consume(self, token_id: int) -> None:
        """Takes a token of the latest `permitted`."""
        self._matchers = [each for each, mask in zip(self._matchers, self._masks, strict=True) if has(mask, token_id)]
        for each in self._matchers:
            each.consume(token_id)


def _unnamed(lexicon: Lexicon, grammar: str) -> set[int]:
    """The control tokens that a grammar does not ask for. A negated terminal would match them all."""
    listed = {each.strip() for ids in re.findall(r"<\[([0-9,\s*^-]+)\]>", grammar) for each in ids.split(",")}
    if not all(each.isdecimal() for each in listed):
        return set()
    names = {name.encode() for name in re.findall(r"<[^<>\s]+>", grammar)}
    return {each for each in lexicon.control if str(each) not in listed and lexicon.spellings[each] not in names}


def _require_alive(state: LLMatcher) -> None:
    if not state.is_error():
        return
    cause = faults.gist(state.get_error())
    if cause == "NoExtensionBias":
        message = "No text can satisfy the constraint from here. Look for a rule or a $ref that can never end."
    else:
        message = (
            f"The constraint needs more work for one token than is allowed ({cause}). Simplify it: match runs of "
            "characters with terminals, and repeat with * or + and not by recursion."
        )
    raise DeadEndError(message, "structured_outputs")
