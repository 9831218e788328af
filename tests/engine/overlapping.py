"""A stand-in for a GPU's executor. It runs the native model, so its results can be compared bit for bit."""

import copy
from collections import deque
from dataclasses import replace

from loadstone.cluster.lanes import OutOfMemory
from loadstone.engine.engine import Engine
from loadstone.engine.executor import OneProcess
from loadstone.engine.speculation.speculator import Speculator
from loadstone.sampling.guesses import answers_in_turn


class StandIn:
    """Like a stream, it does its work in order, and as late as it may: when answers are waited for."""

    def __init__(self, local):
        self._local, self._queue, self._answers = local, deque(), []
        self.steps, self.ahead = [], 0
        """All that were started, and how many of them before the one ahead had been computed."""
        self.runs_short = lambda step, half: False

    def start(self, step):
        self._step = self._with_memory(step, "pass")
        self.steps.append(step)
        self.ahead += any(work == self._sample for work, _ in self._queue)
        self._queue.append((self._pass, step))
        return True

    def sample(self, asks):
        self._with_memory(self._step, "sampling")
        self._queue.append(job := (self._sample, asks))

        def answers():
            while any(each is job for each in self._queue):
                work, given = self._queue.popleft()
                work(given)
            return self._answers

        return answers

    def submit(self, step, asks):
        self.steps.append(self._with_memory(step, "pass"))
        future = self._local.submit(step, asks)
        self._with_memory(step, "sampling")
        return future

    def set_interrupted(self, interrupted):
        pass

    def _with_memory(self, step, half):
        if self.runs_short(step, half):
            raise OutOfMemory("Memory ran out on the stand-in.")
        return step

    def _pass(self, step):
        def known(token):
            return token if token >= 0 else getattr(self._answers[~token], "token_id", 0)

        pieces = tuple(replace(piece, token_ids=tuple(map(known, piece.token_ids))) for piece in step.pieces)
        self._logits = self._local.logits(replace(step, pieces=pieces))

    def _sample(self, asks):
        rows = [row for row, ask in enumerate(asks) if ask is not None]
        self._answers = answers_in_turn(self._logits[rows], [asks[row] for row in rows])


def on_stand_in(llm, overlaps=True):
    """Another LLM on the same weights, with an empty cache. The first must not be used while this one is."""
    engine, other = llm._engine, copy.copy(llm)
    stand_in = StandIn(engine.lanes[0].executor)
    fleet = OneProcess(replace(engine.lanes[0], executor=stand_in, overlap=stand_in if overlaps else None))
    names = "settings", "tokenizer", "requests", "sampling_defaults", "max_model_len"
    same = {name: getattr(engine, name) for name in names}
    speculator = engine.speculator and Speculator(engine.speculator.settings, engine.speculator._drafting)
    other._engine = Engine(fleet=fleet, new_scheduler=engine._new_scheduler, speculator=speculator, **same)
    return other, stand_in


def tokens_in(step):
    return sum(len(piece.token_ids) for piece in step.pieces)
