"""The limits of a step under some settings, and a scheduler that keeps to them."""

from loadstone.cluster.lanes import Lane
from loadstone.engine.cache import Cache
from loadstone.engine.pages import PagePool
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.settings import EngineSettings
from loadstone.model.spec import ModelSpec
from loadstone.model.step import StepLimits

# Scoring a prompt needs logits at every position, and they are large, so it goes this many at a time.
_FEWEST_OUTPUTS = 64


def step_limits(spec: ModelSpec, settings: EngineSettings) -> StepLimits:
    tokens, asked = settings.max_num_batched_tokens, settings.max_model_len or 0
    context = min(asked, spec.context_limit) if asked > 0 else spec.context_length
    outputs = min(tokens, max(settings.max_num_seqs, _FEWEST_OUTPUTS))
    return StepLimits(tokens, outputs, max(tokens, context) if spec.encoder else 0)


def new_scheduler(spec: ModelSpec, settings: EngineSettings, lane: Lane) -> Scheduler:
    limits, start_token = step_limits(spec, settings), spec.encoder.start_token if spec.encoder else None
    pages = Cache(spec.cache_groups, list(map(PagePool, lane.pages)), limits.tokens, settings.enable_prefix_caching)
    return Scheduler(pages, limits, settings.max_num_seqs, start_token, spec.long_after)
