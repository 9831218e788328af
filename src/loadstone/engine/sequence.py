"""One answer in the making, as the scheduler sees it."""

import numpy as np

from loadstone.engine.requests import Request
from loadstone.sampling.draw import Ask, Draw, Score, TokenIds


class Sequence:
    def __init__(self, request: Request, choice: int) -> None:
        self.request, self.choice = request, choice
        self.prompt_length = self.length = len(request.prompt.token_ids)
        self._hold(np.array(request.prompt.token_ids, np.int64))

        self.sampler_memory: float | None = None
        self.guide = request.guide and request.guide.copy()
        """Moves only when a token is accepted, so a step can be asked for again."""

        self.scheduled_time: float | None = None
        """When it first joined a step, on `time.time()`'s clock."""
        self.computed = 0
        """How many tokens have their state in the cache."""
        self.cached_prompt_tokens: int | None = None
        """How many the prefix cache supplied at first."""
        scores_prompt = choice == 0 and request.params.prompt_logprobs is not None
        self.next_output = 0 if scores_prompt else self.length - 1
        """The first position whose logits are still needed. From there on, every position's are."""
        self.unanswered = 0
        """How many positions before that one are in steps that have not finished."""
        self.losses = 0
        """How often workers were lost while they held its state, since it last gained a token."""

        self.encoder_tokens: TokenIds = self._tokens[:0]
        self.awaits_encoder = False
        self.is_long = False
        """Whether its state is computed with the rotary frequencies for long sequences."""

        self.page_tables: list[list[int]] = []
        self.paged = 0
        """While it has page tables, they all reach at least this many tokens."""
        self.page_keys: list[bytes] = []
        self.snapshots: tuple[int, ...] = ()
        """The pages of its recurrent state that are worth keeping for later sequences."""

    @property
    def tokens(self) -> TokenIds:
        """The prompt and the answer so far. Appending never changes what an earlier view shows."""
        return self._tokens[: self.length]

    @property
    def awaits_its_last(self) -> bool:
        """Whether its next token is the last that it may have."""
        return self.length + 1 - self.prompt_length == self.request.max_tokens

    def ids(self, start: int, end: int) -> tuple[int, ...]:
        return tuple(self._numbers[start:end])

    def give_prompt_to_encoder(self, start_token: int) -> None:
        """From here on, `tokens` are the decoder's."""
        self.encoder_tokens = self._tokens
        self._hold(np.array([start_token], np.int64))
        self.prompt_length = self.length = 1
        self.next_output = 0

    def forget_state(self) -> None:
        """Its cache is gone, and no answer to an open step will come."""
        self.losses += bool(self.page_tables)
        self.next_output -= self.unanswered
        self.page_tables, self.computed, self.unanswered, self.awaits_encoder = [], 0, 0, False

    def append(self, token_id: int) -> None:
        if self.length == len(self._numbers):
            self._hold(np.resize(self._tokens, 2 * self.length))
        self._numbers[self.length] = token_id
        self.length += 1
        self.losses = 0

    def ask_at(self, position: int) -> Ask:
        if position + 1 < self.prompt_length:
            return Score(int(self._tokens[position + 1]), self.request.params.prompt_logprobs or 0)
        permitted = self.guide.permitted if self.guide else None
        history = self._tokens[: self.length]
        return Draw(self.request.sampler, self.choice, history, self.prompt_length, permitted, self.sampler_memory)

    def _hold(self, tokens: TokenIds) -> None:
        self._tokens, self._numbers = tokens, tokens.data  # The same memory, which gives and takes single ints sooner.
