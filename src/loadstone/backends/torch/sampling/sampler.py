"""Answers a step's asks. Common ones are worked out on the device, and only the rows of others go to the host."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loadstone.backends.torch.device import Device
from loadstone.backends.torch.plain import sampling as plain
from loadstone.backends.torch.sampling import ratings
from loadstone.backends.torch.sampling.choosing import checked_choose, with_recipes
from loadstone.backends.torch.sampling.edits import edited, edits_of
from loadstone.backends.torch.sampling.transfers import Download, upload
from loadstone.sampling.cuts import Cuts
from loadstone.sampling.draw import MISGUESSED, Answer, Ask, Draw, Drawn, Score
from loadstone.sampling.guesses import answers_in_turn, confirms
from loadstone.sampling.sample import ALL_BANNED, NOT_FINITE

_LOGITS_AT_ONCE = 40 << 20
_BEST = Cuts()
_FAILURES = {-1: NOT_FINITE, -2: ALL_BANNED}


def working_bytes(rows: int, vocab_size: int) -> int:
    """The most that sampling holds beside the logits, but for some bytes for each token that a penalty looks at."""
    logits = rows * vocab_size
    in_parts = max(48 * min(logits, plain.LOGITS_AT_ONCE), 16 * min(logits, ratings.LOGITS_AT_ONCE))
    return max(12 * min(logits, _LOGITS_AT_ONCE), 4 * logits) + in_parts


class _Part(NamedTuple):
    """Some of a step's rows."""

    rows: list[int]
    asks: list[Ask]
    download: Download
    tokens: Tensor | None = None
    """None if the host is to sample them."""


class Sampled:
    """A step's answers, which may still be on their way."""

    def __init__(self, parts: list[_Part]) -> None:
        self._parts = parts
        self._answers: list[Answer] | None = None

    def tokens(self) -> Tensor | None:
        """Those of the answers, on the device and negative for a failure. None if the host has to choose any."""
        found = [part.tokens for part in self._parts if part.tokens is not None]
        return None if len(found) < len(self._parts) else found[0] if len(found) == 1 else torch.cat(found)

    def answers(self) -> list[Answer]:
        """This waits for the device."""
        if self._answers is None:
            found = {
                row: (ask, answer)
                for part in self._parts
                for row, ask, answer in zip(part.rows, part.asks, _answers_of(part), strict=True)
            }
            answers: list[Answer] = []
            for ask, answer in map(found.__getitem__, sorted(found)):
                is_wanted = isinstance(ask, Score) or ask.guess is None or confirms(answers[-1], ask)
                answers.append(answer if is_wanted else MISGUESSED)
            self._answers = answers
        return self._answers


class DeviceSampler:
    def __init__(self, device: Device) -> None:
        self._device, self._choose_for = device, cache(partial(checked_choose, device))

    def warm_up(self, vocab_size: int) -> None:
        """Otherwise the first step compiles the kernel and checks it."""
        self._choose_for(vocab_size)

    def answers(self, logits: Tensor, asks: Sequence[Ask]) -> list[Answer]:
        return self.start(logits, asks).answers()

    def start(self, logits: Tensor, asks: Sequence[Ask | None]) -> Sampled:
        """Only enqueues work, after which the logits may be overwritten. A row that is asked nothing has no answer."""
        here: dict[int, Ask] = {}
        on_host: dict[int, Ask] = {}
        for row, ask in enumerate(asks):
            if ask is not None:
                (here if _suits_the_device(ask) else on_host)[row] = ask
        rows, at_once = list(here), max(1, _LOGITS_AT_ONCE // logits.shape[1])
        parts = [
            self._on_device(logits, some, [here[row] for row in some])
            for some in (rows[first : first + at_once] for first in range(0, len(rows), at_once))
        ]
        if on_host:
            sent = upload({"rows": np.array(list(on_host), np.int32)}, self._device)
            download = Download({"logits": logits.index_select(0, sent["rows"])}, self._device)
            parts.append(_Part(list(on_host), list(on_host.values()), download))
        if not parts:  # It is waited for all the same, or a long prompt's steps would pile up on the device.
            nothing = torch.empty(0, dtype=torch.int32, device=logits.device)
            parts.append(_Part([], [], Download({"tokens": nothing}, self._device), nothing))
        return Sampled(parts)

    def _on_device(self, logits: Tensor, rows: list[int], asks: list[Ask]) -> _Part:
        width = logits.shape[1]
        cuts = [ask.sampler.cuts or _BEST if isinstance(ask, Draw) else _BEST for ask in asks]
        chances = [ask.chance() if isinstance(ask, Draw) and it.rate else 0 for ask, it in zip(asks, cuts, strict=True)]
        rated = {row: count for row, ask in enumerate(asks) if (count := _alternatives(ask)) is not None}
        arrays = dict(edits := edits_of(asks, width))
        if has_gaps := rows[-1] - rows[0] >= len(rows):
            arrays["rows"] = np.array(rows, np.int32)
        if rated:
            given = [ask.token_id if isinstance(ask := asks[row], Score) else -1 for row in rated]
            arrays["rated"] = np.array([list(rated), given], np.int32)
        recipes, sent = with_recipes(cuts, chances, arrays, width, self._device)

        logits = logits.index_select(0, sent["rows"]) if has_gaps else logits[rows[0] : rows[-1] + 1]
        tokens = self._choose_for(width)(edited(logits, sent) if edits else logits, recipes)
        if edits:  # A ban may hide a NaN.
            tokens = torch.where(logits.amax(1).isfinite(), tokens.masked_fill(tokens < 0, -2), -1)
        results = {"tokens": tokens}
        if rated:
            places, known = sent["rated"]
            chosen = torch.where(known < 0, tokens[places], known)
            results["ratings"] = ratings.rate(logits, places, chosen, max(rated.values()))
        return _Part(rows, asks, Download(results, self._device), tokens)


def _alternatives(ask: Ask) -> int | None:
    return ask.alternatives if isinstance(ask, Score) else ask.sampler.params.logprobs


def _suits_the_device(ask: Ask) -> bool:
    """The same for all of a request's draws, so a guessed row stays with the row before it."""
    has_cuts = isinstance(ask, Score) or ask.sampler.cuts is not None
    return has_cuts and 0 <= (_alternatives(ask) or 0) <= ratings.MOST_ALTERNATIVES


def _answers_of(part: _Part) -> list[Answer]:
    results = part.download.wait()
    if part.tokens is None:
        return answers_in_turn(results["logits"], part.asks)
    numbers = iter(results["ratings"].tolist() if "ratings" in results else ())
    answers: list[Answer] = []
    for ask, chosen in zip(part.asks, results["tokens"].tolist(), strict=True):
        token, count = ask.token_id if isinstance(ask, Score) else chosen, _alternatives(ask)
        own = [] if count is None else next(numbers)
        if chosen < 0:
            answers.append(_FAILURES[chosen])
        else:
            answers.append(Drawn(token, None if count is None else ratings.ratings_in(own, token, count)))
    return answers
