"""Checks a draft model against its target, and loads it into the engine's own process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from loadstone.backends import native
from loadstone.engine.allowance import budget_of
from loadstone.engine.cache_types import cache_type
from loadstone.engine.capacity import size, wanted_context
from loadstone.engine.holding import Beside, hold
from loadstone.engine.in_process import InProcess, needs_of
from loadstone.engine.inspection import Audited, open_and_audit
from loadstone.engine.settings import EngineSettings
from loadstone.engine.speculation.draft_model import DraftModel
from loadstone.engine.speculation.drafting import Drafting
from loadstone.engine.speculation.settings import Speculation
from loadstone.engine.stepping import new_scheduler
from loadstone.errors import CheckpointError, Problem, SettingsError
from loadstone.progress import Progress
from loadstone.resources import available_memory
from loadstone.text import Tokenizer

if TYPE_CHECKING:
    from loadstone.backends.torch.device import Device

logger = logging.getLogger(__name__)

_SHARE_OF_SPARE_MEMORY = 0.1
"""The target's cache takes most of the rest."""
_MOST_CACHE_BYTES = 1 << 30
_SHORTEST_CONTEXT = 2048
"""However short memory is: a target that is read from its file has the most to gain."""
_MOST_ADDED_TOKENS = 256
_FIX = "Use a smaller model of the same series as the draft, or leave it out: prompt lookup needs none."
_FLAGS_OF_THE_TARGET = ("--hf-overrides", "--tokenizer", "--chat-template")
_NOT_FOR_THE_DRAFT = (
    "Here that flag would change the target, so give it to `loadstone convert` and draft with the copy."
)


@dataclass(frozen=True)
class Draft:
    model: Audited
    settings: EngineSettings


@dataclass(frozen=True)
class FittedDraft(Draft):
    """Beside its target."""

    weight_bytes: int
    other_bytes: int
    """Its cache and working memory, which the system counts only once they are used."""
    relative_size: float
    target_vocab_size: int
    target_settings: EngineSettings
    """With what is left of memory_gb."""

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.other_bytes


def open_draft(
    speculation: Speculation, settings: EngineSettings, progress: Progress, headers_only: bool = False
) -> Draft:
    """Call it before the target is opened, whose download is the longer. No weights are read."""
    assert speculation.model is not None
    own = EngineSettings(
        model=speculation.model,
        revision=speculation.revision,
        quantization=speculation.quantization,
        max_model_len=speculation.max_model_len,
        download_dir=settings.download_dir,
        generation_config="vllm",
        backend=settings.backend,
        device=settings.device,
        dtype=settings.dtype,
        gpu_memory_utilization=settings.gpu_memory_utilization,
        enforce_eager=settings.enforce_eager,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        enable_prefix_caching=settings.enable_prefix_caching,
        kv_cache_dtype=cache_type(settings.kv_cache_dtype),  # A fault or warning of its name is not the draft's.
    )
    with _as_the_drafts_faults():
        return Draft(open_and_audit(own, progress, headers_only=headers_only), own)


def fit_draft(draft: Draft, target: Audited, settings: EngineSettings) -> FittedDraft:
    """A context that is shorter than the target's only ends the drafting sooner."""
    model, own, memory_gb = draft.model, draft.settings, settings.memory_gb
    if cause := _mismatch(model, target):
        raise _refusal(model.name, Problem(cause, _FIX))
    theirs, limit = needs_of(target, settings), model.spec.context_limit
    wanted = min(wanted_context(theirs, settings), limit, own.max_model_len or limit)
    needs, available = needs_of(model, replace(own, max_model_len=wanted)), budget_of(settings, available_memory())
    spare = available - needs.weights - needs.working - (0 if settings.cluster else theirs.weights + theirs.working)
    cache = min(int(spare * _SHARE_OF_SPARE_MEMORY), _MOST_CACHE_BYTES)
    cache = max(cache, needs.cache(min(wanted, _SHORTEST_CONTEXT)))
    if (taken := needs.weights + needs.working + cache) >= available:
        cause = f"It needs {size(taken)} of memory beside the target's, but {size(available)} is available to both."
        raise _refusal(model.name, Problem(cause, _FIX))
    if memory_gb and not settings.cluster:
        settings = replace(settings, memory_gb=memory_gb - taken / 1e9)
    context = needs.longest_context(cache, wanted)
    logger.info("The draft model takes up to %s, and guesses within a context of %d tokens.", size(taken), context)
    own = replace(own, max_model_len=context, kv_cache_memory_bytes=cache)
    relative_size = needs.weights / theirs.weights
    return FittedDraft(
        model, own, needs.weights, needs.working + cache, relative_size, target.spec.vocab_size, settings
    )


def load_draft(
    draft: FittedDraft, device: "Device | None", machine: native.Machine, progress: Progress
) -> tuple[Drafting, Beside]:
    with _as_the_drafts_faults():
        spec, holder = draft.model.spec, hold(draft.model, draft.settings, device, machine, {}, progress, Beside())
        draft.model.files.require_unchanged()
    (lane,) = holder.fleet.lanes()
    scheduler, context = partial(new_scheduler, spec, holder.settings, lane), holder.plan.capacity.max_model_len
    model = DraftModel(holder.logits, scheduler, context, spec.vocab_size, draft.target_vocab_size)
    is_native = isinstance(holder, InProcess)
    beside = Beside(draft.total_bytes, draft.other_bytes) if is_native else Beside(on_device=holder.plan.most_bytes)
    return Drafting(model, draft.relative_size), beside


@contextmanager
def _as_the_drafts_faults() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise _refusal(error.model, *error.problems) from None
    except SettingsError as error:
        raise SettingsError(f"For the draft model, {error}") from None


def _refusal(name: str, *problems: Problem) -> CheckpointError:
    def fix(usual: str) -> str:
        return f"{usual} {_NOT_FOR_THE_DRAFT}" if any(flag in usual for flag in _FLAGS_OF_THE_TARGET) else usual

    return CheckpointError(name, [Problem(f"In the draft model: {each.cause}", fix(each.fix)) for each in problems])


def _mismatch(draft: Audited, target: Audited) -> str | None:
    """Models of one series may differ in their control tokens and their padding, which only costs a few guesses."""
    if (draft.spec.encoder is None) != (target.spec.encoder is None):
        return "Only one of it and the target has an encoder."
    ours, theirs = _words(draft.tokenizer), _words(target.tokenizer)
    for token_id, (our, their) in enumerate(zip(ours, theirs, strict=False)):
        if our and their and our != their:
            return f"Its vocabulary is not the target's: token {token_id} is {our!r:.40} here and {their!r:.40} there."
    sizes = [sum(map(bool, words)) for words in (ours, theirs)]
    if abs(sizes[0] - sizes[1]) > _MOST_ADDED_TOKENS:
        return f"Its vocabulary is not the target's: it has {sizes[0]} ordinary tokens, and the target has {sizes[1]}."
    return None


def _words(tokenizer: Tokenizer) -> list[str]:
    """Control tokens are empty."""
    return tokenizer.batch_decode(([token_id] for token_id in range(len(tokenizer))), skip_special_tokens=True)
