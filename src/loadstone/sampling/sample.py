"""Answers what is asked of one row of logits."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from loadstone.errors import DeadEndError, GenerationError
from loadstone.sampling.adjust import adjusted
from loadstone.sampling.chain import STAGES
from loadstone.sampling.draw import Answer, Ask, Draw, Drawn, Failed, Rating, Score
from loadstone.sampling.params import GREEDY_BELOW
from loadstone.sampling.pool import Logits, Pool
from loadstone.sampling.twin import TWIN, RecipeAndChance

logger = logging.getLogger(__name__)

_ALMOST_ONE = 1 - 2**-48

NOT_FINITE = Failed(
    GenerationError,
    "The model's output holds NaN or infinity, so no token can be trusted. Its weights are probably damaged, "
    "or its keys and values overflow 16 bits. Download or convert the model again.",
)
ALL_BANNED = Failed(
    DeadEndError,
    "No token is left to choose: together, the grammar of a structured output or tool call, allowed_token_ids, "
    "custom_token_bans, bad_words, logit_bias and min_tokens rule out all. Loosen one.",
)


def answers(logits: Logits, asks: Sequence[Ask], crew: object = None) -> list[Answer]:
    """For a row of logits each."""
    return [
        Drawn(token, None) if token >= 0 else answer_or_fail(logits[row], asks[row])
        for row, token in enumerate(plain_tokens(logits, asks, crew))
    ]


def plain_tokens(logits: Logits, asks: Sequence[Ask], crew: object) -> list[int]:
    """-1 where the twin cannot answer alone, or after a guess. `crew` is the model's threads, which are idle now."""
    recipes: list[RecipeAndChance | tuple[()] | None] = []
    for ask in asks:
        if isinstance(ask, Score) or ask.permitted is not None or ask.guess is not None:
            recipes.append(None)
            continue
        recipe, least = ask.sampler.whole_recipe, ask.sampler.params.min_tokens
        if least and len(ask.history) - ask.prompt_length < least:
            recipe = None
        recipes.append((*recipe, ask.chance()) if recipe else recipe)
    return TWIN.choose(logits, recipes, crew)


def answer_or_fail(logits: Logits, ask: Ask) -> Answer:
    """Sampling changes nothing that requests share, so a fault in it need end only one."""
    try:
        return answer(logits, ask)
    except Exception as error:
        logger.exception("Sampling failed.")
        return Failed(GenerationError, f"Sampling failed after an internal error: {error!r}.")


def answer(logits: Logits, ask: Ask) -> Answer:
    if (best := TWIN.best(logits)) < 0:
        return NOT_FINITE
    if isinstance(ask, Score):
        return Drawn(ask.token_id, _ratings(logits, ask.token_id, ask.alternatives))

    params, chain, changed = ask.sampler.params, ask.sampler.chain, adjusted(logits, ask)
    if changed is not logits and (best := TWIN.best(changed)) < 0:
        return ALL_BANNED
    memory = None
    if params.temperature < GREEDY_BELOW:
        token = (pool := _pool_after(chain, changed, ask)).token(int(pool.logits.argmax())) if chain else best
    elif params.mirostat_mode:
        token, memory = _mirostat(_pool_after(chain, changed, ask), ask)
    else:
        token = _drawn(changed, ask)
    return Drawn(token, None if params.logprobs is None else _ratings(logits, token, params.logprobs), memory)


def _pool_after(names: Sequence[str], logits: Logits, draw: Draw) -> Pool:
    pool = Pool(logits)
    for name in names:
        STAGES[name].run(pool, draw)
    return pool


def _drawn(logits: Logits, draw: Draw) -> int:
    (names, recipe), skew = draw.sampler.shares, draw.sampler.params.skew
    chance = min(draw.chance() ** math.exp(-skew), _ALMOST_ONE) if skew else draw.chance()
    pool = _pool_after(names, logits, draw)
    if (place := TWIN.draw(pool.logits, pool.temperature, (*recipe, chance))) < 0:
        raise ArithmeticError("a sampler left no finite logit")
    return pool.token(place)


def _pick(pool: Pool, chance: float) -> int:
    bounds = np.cumsum(pool.weights, dtype=np.float64)
    return int(np.searchsorted(bounds, min(chance, _ALMOST_ONE) * bounds[-1], side="right"))


def _mirostat(pool: Pool, draw: Draw) -> tuple[int, float]:
    """The token, and the most bits of surprise that the next one may hold."""
    params, total = draw.sampler.params, pool.total()
    most = 2 * params.mirostat_tau if draw.memory is None else draw.memory
    pool.keep_from(total * 2 ** -max(most, 0))
    index = _pick(pool, draw.chance())
    surprise = math.log2(total / float(pool.weights[index]))
    return pool.token(index), most - params.mirostat_eta * (surprise - params.mirostat_tau)


def _ratings(logits: Logits, token: int, alternatives: int) -> tuple[Rating, ...]:
    """From the model's own logits, before any penalty or temperature. -1 alternatives means all."""
    highest = float(logits.max())
    normaliser = highest + math.log(np.exp(logits - highest).sum(dtype=np.float64))
    count = len(logits) if alternatives < 0 else min(alternatives, len(logits))
    top: list[int] = []
    if count:
        contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        top = contenders[np.argsort(-logits[contenders], kind="stable")[:count]].tolist()
    ahead = np.count_nonzero(logits > logits[token]) + np.count_nonzero(logits[:token] == logits[token])
    ranks = {token: int(ahead) + 1} | {other: rank for rank, other in enumerate(top, 1)}
    return tuple(Rating(each, float(logits[each]) - normaliser, rank) for each, rank in ranks.items())
