"""Answers a step in which some rows follow guessed tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

from loadstone.sampling.draw import MISGUESSED, Answer, Ask, Draw, Drawn
from loadstone.sampling.pool import Logits
from loadstone.sampling.sample import answer_or_fail, plain_tokens


def answers_in_turn(logits: Logits, asks: Sequence[Ask], crew: object = None) -> list[Answer]:
    """A row after a wrong guess is not sampled, and one after a right guess inherits the sampler's memory."""
    found: list[Answer] = []
    for row, token in enumerate(plain_tokens(logits, asks, crew)):
        if token >= 0:
            found.append(Drawn(token, None))
        elif not isinstance(ask := asks[row], Draw) or ask.guess is None:
            found.append(answer_or_fail(logits[row], ask))
        elif confirms(before := found[-1], ask):
            draw = ask if before.memory is None else replace(ask, memory=before.memory)
            found.append(answer_or_fail(logits[row], draw))
        else:
            found.append(MISGUESSED)
    return found


def confirms(before: Answer, draw: Draw) -> TypeGuard[Drawn]:
    return isinstance(before, Drawn) and before.token_id == draw.guess
