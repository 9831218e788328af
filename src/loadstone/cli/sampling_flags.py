"""The flags that fill SamplingParams, and what stands in for those that are not given."""

from collections.abc import Mapping
from typing import Any

from loadstone.cli.command import Flag, given_among
from loadstone.cli.values import number, whole_number
from loadstone.sampling.params import SamplingParams

SAMPLING_FLAGS = [
    Flag("--max-tokens", "N", "cut the answer here (default: when it ends, or the context is full)", whole_number),
    Flag("--temperature", "X", "0 always takes the most likely token", number),
    Flag("--top-p", "X", "keep the most likely tokens, up to this total probability", number),
    Flag("--top-k", "N", "keep this many of the most likely tokens", whole_number),
    Flag("--min-p", "X", "drop tokens below this share of the best one's probability", number),
    Flag("--repetition-penalty", "X", "above 1, discourage tokens of the prompt and the answer", number),
    Flag("--presence-penalty", "X", "above 0, discourage tokens that the answer has used", number),
    Flag("--frequency-penalty", "X", "the same, in proportion to their use", number),
    Flag("--typical-p", "X", "keep the tokens of the most usual surprise, up to this total probability", number),
    Flag("--nsigma", "X", "drop tokens this many standard deviations below the best one", number),
    Flag("--dry-multiplier", "X", "above 0, discourage tokens that would extend a repeated passage", number),
    Flag("--xtc-probability", "X", "how often to drop the most likely tokens but one", number),
    Flag("--stop", "TEXT", "end the answer before this text; may be given again", repeats=True),
]

# Small models ramble at the neutral temperature of 1.
_FOCUSED = {"temperature": 0.7, "min_p": 0.05}


def sampling_params(given: Mapping[str, Any], model_defaults: Mapping[str, Any]) -> SamplingParams:
    neutral = given.get("generation_config") == "vllm"
    focus = {} if neutral or "temperature" in model_defaults else _FOCUSED
    ours: dict[str, Any] = {"max_tokens": None, "seed": given.get("seed"), **focus}
    return SamplingParams(**{**ours, **model_defaults, **given_among(SAMPLING_FLAGS, given)})
