"""How much each layer weighs in a lane that reads prompts, decodes, or does both."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loadstone.cluster.lanes import Role
from loadstone.cluster.placing.costs import USUAL_LOAD, Load, Work, layer_seconds
from loadstone.cluster.placing.speeds import Speeds
from loadstone.model.spec import ModelSpec
from loadstone.model.step import Piece, Step

_CHUNK = Piece((0,) * 256, 0, (), 1, encoded=256)
_PROMPT = Load.of(Step((_CHUNK,)))
_ENCODED_PROMPT = Load.of(Step((replace(_CHUNK, token_ids=(0,)),), (_CHUNK,)))
_DECODING = Load.of(Step(tuple(USUAL_LOAD.pieces)))


def role_seconds(spec: ModelSpec, works: Sequence[Work], speeds: Speeds, role: Role) -> list[float]:
    """The head weighs on decoding, and hardly on a prompt. With both roles, decoding counts double."""
    tokens = len(_DECODING.pieces)
    prompt = layer_seconds(works, speeds, _ENCODED_PROMPT if spec.encoder else _PROMPT)
    prefill = np.array(prompt) * tokens / len(_CHUNK.token_ids)
    decode = np.array(layer_seconds(works, speeds, _DECODING))
    decode[-1] += tokens * spec.vocab_size * (1 / speeds.greedy + 1 / speeds.sampled) / 2
    return list({"prefill": prefill, "decode": decode, "both": prefill / 2 + decode}[role])
