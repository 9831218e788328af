"""Makes a request's guide, in the caller's thread."""

import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from loadstone.engine.grammar.faults import require_few_optionals, require_small
from loadstone.engine.grammar.lark import grammar_of
from loadstone.sampling.params import SamplingParams
from loadstone.text import Reasoning, Tokenizer

if TYPE_CHECKING:
    from loadstone.engine.grammar.guide import Guide
    from loadstone.engine.grammar.lexicon import Lexicon


class Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lexicon: Lexicon | None = None
        self._lock = threading.Lock()

    def guide(
        self,
        params: SamplingParams,
        reasoning: Reasoning | None,
        end_ids: frozenset[int],
        end_text: str | None,
        drops_space: bool,
    ) -> "Guide":
        """Each request compiles its own: copies of a matcher share one lexer, with its limits and its errors."""
        from loadstone.engine.grammar.guide import Guide
        from loadstone.engine.grammar.lexicon import Lexicon
        from loadstone.engine.grammar.matcher import Matcher

        assert params.structured_outputs is not None
        grammar = grammar_of(replace(params.structured_outputs), self._tokenizer)  # Checked again: it can be changed.
        require_small(grammar, "The constraint, written as a grammar,")
        if params.structured_outputs.choice is None:
            require_few_optionals(grammar)
        with self._lock:
            lexicon = self._lexicon = self._lexicon or Lexicon(self._tokenizer, self._vocab_size)
        matcher = Matcher.compiled(lexicon, grammar, drops_space)
        return Guide(lexicon, matcher, params, reasoning, end_ids, end_text, drops_space)
