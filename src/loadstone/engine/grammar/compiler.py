"""Makes a request's guide, in the caller's thread."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from loadstone.engine.grammar.faults import require_few_optionals, require_small
from loadstone.engine.grammar.lark import grammar_of
from loadstone.sampling.params import SamplingParams
from loadstone.sampling.structured import StructuredOutputsParams
from loadstone.text import Reasoning, Tokenizer

if TYPE_CHECKING:
    from loadstone.engine.grammar.guide import Guide
    from loadstone.engine.grammar.lexicon import Lexicon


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

    def guide(
        self,
        constraints: Sequence[StructuredOutputsParams],
        params: SamplingParams,
        reasoning: Reasoning | None,
        end_ids: frozenset[int],
        end_text: str | None,
        drops_space: bool,
    ) -> "Guide":
        """To any one of the constraints.

        Each request compiles its own: copies of a matcher share one lexer, with its limits and its errors.
        """
        from loadstone.engine.grammar.guide import Guide
        from loadstone.engine.grammar.matcher import AnyOf, Matcher

        grammars, lexicon = list(map(self._grammar, constraints)), self.lexicon()
        matcher = AnyOf([Matcher.compiled(lexicon, grammar, drops_space) for grammar in grammars])
        return Guide(lexicon, matcher, params, reasoning, end_ids, end_text, drops_space)

    def _grammar(self, constraint: StructuredOutputsParams) -> str:
        grammar = grammar_of(replace(constraint), self._tokenizer)  # Checked again: it can be changed.
        require_small(grammar, "The constraint, written as a grammar,")
        if constraint.choice is None:
            require_few_optionals(grammar)
        return grammar
