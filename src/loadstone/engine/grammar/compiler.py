"""Makes a request's guide, in the caller's thread."""

import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from loadstone.engine.grammar.faults import require_few_optionals, require_small
from loadstone.engine.grammar.lark import grammar_of
from loadstone.engine.grammar.schema import json_rule
from loadstone.sampling.params import SamplingParams
from loadstone.sampling.structured import StructuredOutputsParams
from loadstone.text import Reasoning, Tokenizer
from loadstone.text.calls.rules import Rules
from loadstone.text.harmony.channels import Channels
from loadstone.text.harmony.forcing import before_content

if TYPE_CHECKING:
    from loadstone.engine.grammar.guide import Guide
    from loadstone.engine.grammar.lexicon import Lexicon
    from loadstone.engine.grammar.matcher import AnyOf


class Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lexicon: Lexicon | None = None
        self._lock = threading.Lock()

    def lexicon(self) -> "Lexicon":
        """llguidance holds the GIL while it makes this, the first time."""
        from loadstone.engine.grammar.lexicon import Lexicon

        with self._lock:
            self._lexicon = self._lexicon or Lexicon(self._tokenizer, self._vocab_size)
            return self._lexicon

    def matcher(
        self,
        constraint: StructuredOutputsParams | None,
        calls: str | None,
        channels: Channels | None,
        drops_space: bool,
    ) -> "AnyOf":
        """For the grammar of the calls or the constraint, which in Harmony is on the final message alone.

        Each request compiles its own: copies of a matcher share one lexer, with its limits and its errors.
        """
        from loadstone.engine.grammar.matcher import AnyOf, Matcher

        grammars = [] if calls is None else [(self._grammar(StructuredOutputsParams(grammar=calls)), "")]
        if constraint is not None:
            lead = before_content(Rules(channels.ids, json_rule), channels) if channels else ""
            grammars.append((self._grammar(constraint), lead))
        return AnyOf([Matcher.compiled(self.lexicon(), grammar, drops_space, lead) for grammar, lead in grammars])

    def guide(
        self,
        matcher: "AnyOf",
        params: SamplingParams,
        reasoning: Reasoning | None,
        end_ids: frozenset[int],
        end_text: str | None,
        drops_space: bool,
    ) -> "Guide":
        from loadstone.engine.grammar.guide import Guide

        return Guide(self.lexicon(), matcher, params, reasoning, end_ids, end_text, drops_space)

    def _grammar(self, constraint: StructuredOutputsParams) -> str:
        grammar = grammar_of(replace(constraint), self._tokenizer)  # Checked again: it can be changed.
        require_small(grammar, "The constraint, written as a grammar,")
        if constraint.choice is None:
            require_few_optionals(grammar)
        return grammar
