"""What is asked of one row of logits, and the answer. These are all that crosses an executor's boundary."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import GenerationError
from loadstone.sampling.cuts import HOTTEST, Cuts, cuts_of
from loadstone.sampling.params import GREEDY_BELOW, SamplingParams
from loadstone.sampling.twin import Recipe, divided

TokenIds = NDArray[np.int64]

_CHANCES_AT_ONCE = 16  # After a pass has emptied the processor's caches, the first costs as much as all the others.


@dataclass(frozen=True)
class Sampler:
    """A request's settings, with everything that needs the model or its tokenizer worked out."""

    params: SamplingParams
    seed: int
    stop_ids: TokenIds
    """Held back until `min_tokens` have been made."""
    allowed_ids: TokenIds | None = None
    bias: tuple[TokenIds, NDArray[np.float32]] | None = None
    banned_sequences: tuple[tuple[bytes, int], ...] = ()
    """Each one's last token, after the others as the bytes of TokenIds, which compare fast however long they are."""
    banned_ids: TokenIds | None = None
    end_ids: tuple[int, ...] = ()
    dry_breakers: frozenset[int] = frozenset()
    chain: tuple[str, ...] = ()
    """The samplers that are switched on, in their order."""

    @cached_property
    def chances_ahead(self) -> dict[tuple[int, bytes], tuple[int, Sequence[float]]]:
        """By choice and purpose: a position, and the chances from there on."""
        return {}

    @cached_property
    def distinct_tokens(self) -> dict[int, tuple[int, TokenIds]]:
        """By choice: a position, and the different tokens before it."""
        return {}

    @cached_property
    def changes_logits(self) -> bool:
        """Whether bans or biases may apply at any position."""
        masks = self.allowed_ids is not None or self.banned_ids is not None
        return bool(masks or self.banned_sequences or self.bias or self.params.exponential_decay_length_penalty)

    @cached_property
    def shares(self) -> tuple[tuple[str, ...], Recipe]:
        """The samplers that run in numpy, and what the twin does after them."""
        return divided(self.chain, self.params)

    @cached_property
    def whole_recipe(self) -> Recipe | tuple[()] | None:
        """None unless the twin can do all, and empty if that is to find the best token."""
        params, (names, recipe) = self.params, self.shares
        if self.changes_logits or params.logprobs is not None:
            return None
        if params.temperature < GREEDY_BELOW:
            return None if self.chain else ()
        return None if names or params.mirostat_mode or params.skew else recipe

    @cached_property
    def cuts(self) -> Cuts | None:
        """What a device does after bans, biases and penalties. None if there is more to do than that."""
        params = self.params
        if self.shares[0] not in ((), ("penalties",)) or params.exponential_decay_length_penalty:
            return None
        if params.temperature < GREEDY_BELOW:
            return Cuts()
        is_unusual = params.mirostat_mode or params.skew or params.temperature > HOTTEST
        return None if is_unusual else cuts_of(self.chain, params)


# Nothing changes a Draw or a Drawn. But each token has its own, and a frozen one takes four times as long to make.
@dataclass(slots=True)
class Draw:
    """Choose the token that follows `history`."""

    sampler: Sampler
    choice: int
    """Which of the request's `n` answers this is."""
    history: TokenIds
    prompt_length: int
    permitted: NDArray[np.uint32] | None = None
    """What a grammar permits here: token i is bit i % 32 of word i // 32. The words cover every logit."""
    memory: float | None = None
    """That of the token drawn before."""
    guess: int | None = None
    """The last of `history`, if it is only guessed. The row before decides whether it is right."""

    def chance(self, purpose: bytes = b"") -> float:
        """Uniform in [0, 1), from the seed and the position alone, so batching and preemption cannot change it."""
        position, ahead = len(self.history), self.sampler.chances_ahead
        first, chances = ahead.get(stream := (self.choice, purpose), (0, ()))
        if not 0 <= position - first < len(chances):
            first, start = position, b"%d %d " % (self.sampler.seed, self.choice)
            chances = [
                int.from_bytes(blake2b(b"%b%d%b" % (start, each, purpose), digest_size=6).digest()) / 2**48
                for each in range(first, first + _CHANCES_AT_ONCE)
            ]
            ahead[stream] = first, chances
        return chances[position - first]


@dataclass(frozen=True, slots=True)
class Score:
    """Only rate a token that the prompt already has."""

    token_id: int
    alternatives: int


@dataclass(frozen=True, slots=True)
class Rating:
    token_id: int
    logprob: float
    rank: int


@dataclass(slots=True)
class Drawn:
    token_id: int
    ratings: tuple[Rating, ...] | None
    """The token's own, then those of the most likely others."""
    memory: float | None = None
    """What a sampler carries to the next token."""


@dataclass(frozen=True, slots=True)
class Failed:
    """No token could be chosen. This ends one request, and no other."""

    kind: type[GenerationError]
    reason: str


MISGUESSED = Failed(GenerationError, "This token would have followed a wrong guess.")

Ask = Draw | Score
Answer = Drawn | Failed
