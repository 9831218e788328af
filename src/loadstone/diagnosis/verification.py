"""Runs a model here and in transformers, one after the other, and compares the two."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from loadstone.backends import native
from loadstone.checkpoint import Checkpoint, open_checkpoint
from loadstone.diagnosis.model_comparison import compare_passes
from loadstone.diagnosis.outcome import Outcome
from loadstone.diagnosis.passes import Inputs
from loadstone.diagnosis.samples import PROSE
from loadstone.diagnosis.stored import parameter_count, precision_of, used_tensors
from loadstone.diagnosis.stored_split import split_as_stored
from loadstone.diagnosis.text_comparison import compare_template, compare_tokens
from loadstone.diagnosis.tracing import trace
from loadstone.engine.cache_types import cache_type
from loadstone.engine.capacity import size
from loadstone.engine.holding import device_for
from loadstone.engine.in_process import demand_of, plan_memory
from loadstone.engine.inspection import Audited, Findings, open_and_audit
from loadstone.engine.settings import EngineSettings
from loadstone.errors import LoadstoneError, SettingsError
from loadstone.model.spec import Experts
from loadstone.progress import Progress
from loadstone.text import Tokenizer

if TYPE_CHECKING:
    from loadstone.backends.torch.device import Device

USUAL_TOKENS = 256
_MOST_POSITIONS_COMPARED = 256
_GGUF_TOKENS = "transformers misreads some GGUFs' tokenizers, so try the original folder as --reference"
_OWN_SPLIT = "transformers was told to split words as {} says"
_GGUF_SETTINGS = "transformers drops some of a GGUF's settings, so try the original folder as --reference"


def verify(settings: EngineSettings, other: str | None, tokens: int | None, progress: Progress) -> Iterator[Outcome]:
    """`other` names what transformers loads in place of the model. `tokens` is the length of the text."""
    device = device_for(settings)
    settings.log_those_without_effect(on_torch=device is not None)
    if cache_type(settings.kv_cache_dtype) != "float16":
        raise SettingsError("verify's tolerances are for the 16-bit cache. Leave --kv-cache-dtype out.")
    machine, found = native.Machine(settings.threads), Findings()
    model = open_and_audit(settings, progress, found)
    plan = plan_memory(model, settings)
    inputs = _inputs(model, tokens, plan.capacity.max_model_len)
    if (needed := 4 * parameter_count(model.spec)) > plan.available:
        raise LoadstoneError(
            f"transformers needs {size(needed)} for this model in float32, but {size(plan.available)} is available. "
            "Verify it on a machine with more memory."
        )
    assert found.checkpoint and found.description and found.tokenizer_checkpoint
    theirs, their_text = found.checkpoint, found.tokenizer_checkpoint
    if other is not None:
        theirs = their_text = open_checkpoint(other, download_dir=settings.download_dir, progress=progress)
    overridden = other is None and _has_overrides(theirs, settings)

    from loadstone.diagnosis import reference, rounding  # These import torch, which takes seconds.

    is_gguf = found.tokenizer_checkpoint.layout == "gguf"
    yield from _compare_text(model.tokenizer, is_gguf, reference.load_tokenizer(their_text), their_text, settings)

    device = device and _whole_on(device, model, settings)
    ours = trace(model, inputs, device or machine, progress)
    peer = reference.Reference(theirs, overridden=overridden, vocab_size=model.spec.vocab_size)
    expected, precision = peer.run(inputs), precision_of(model.tensors.values())
    stored = precision_of(used_tensors(model.spec, found.description.checkpoint))
    has_same_weights = other is None and bool(stored.activation_block) == bool(precision.activation_block)
    weight_bits = None if has_same_weights else precision.weight_bits
    block = None if device else precision.activation_block
    narrow = device.dtype if device and device.dtype.itemsize < 4 else None
    if block:
        rounding.round_activations(peer.network, block)
    if weight_bits:
        rounding.round_weights(peer.network, weight_bits)
    if narrow:
        rounding.round_products(peer.network, narrow)
    rounded = peer.run(inputs) if block or weight_bits or narrow else None
    has_experts = any(isinstance(body, Experts) for body in model.spec.bodies)
    logprobs, *layers = compare_passes(ours, expected, rounded, has_experts=has_experts)
    yield _with_remark(logprobs, _GGUF_SETTINGS) if theirs.layout == "gguf" else logprobs
    yield from layers


def _whole_on(device: "Device", model: Audited, settings: EngineSettings) -> "Device":
    from loadstone.engine.on_device import foresee

    fitted, division, _ = foresee(demand_of(model, settings), device)
    if division.described:
        raise SettingsError(
            f"verify runs a model on one back end, but the CPU would run {division.described}. "
            "Verify a smaller model of its family on this device, and this one with --device cpu."
        )
    return fitted


def _compare_text(
    ours: Tokenizer, is_gguf: bool, theirs: Any, their_files: Checkpoint, settings: EngineSettings
) -> list[Outcome]:
    def compared() -> list[Outcome]:
        return [compare_tokens(ours, theirs, is_gguf=is_gguf), compare_template(ours, theirs, settings.chat_template)]

    tokens, template = compared()
    if is_gguf and "DIFFER" in (tokens.verdict, template.verdict) and (file := split_as_stored(theirs, their_files)):
        tokens, template = compared()
        tokens = replace(tokens, detail=f"{tokens.detail}. {_OWN_SPLIT.format(file)}")
    return [_with_remark(tokens, _GGUF_TOKENS) if their_files.layout == "gguf" else tokens, template]


def _with_remark(outcome: Outcome, remark: str) -> Outcome:
    return replace(outcome, detail=f"{outcome.detail}. {remark}") if outcome.verdict == "DIFFER" else outcome


def _inputs(model: Audited, tokens: int | None, context: int) -> Inputs:
    length = min(USUAL_TOKENS, context) if tokens is None else tokens
    if not 2 <= length <= context:
        raise SettingsError(f"--tokens is {length}, but the model's context is {context}. Set it from 2 to that.")
    start = model.tokenizer.encode(PROSE)
    if not start or max(start) >= model.spec.vocab_size:
        raise LoadstoneError("The tokenizer does not fit the model's vocabulary. Name its own with --tokenizer.")
    ids = tuple(islice(cycle(start), length))
    kept = min(length, _MOST_POSITIONS_COMPARED)
    encoder = model.spec.encoder
    return Inputs((encoder.start_token, *ids[:-1]), ids, kept) if encoder else Inputs(ids, (), kept)


def _has_overrides(checkpoint: Checkpoint, settings: EngineSettings) -> bool:
    if settings.hf_overrides and checkpoint.layout == "gguf":
        raise SettingsError("transformers cannot apply --hf-overrides to a GGUF. Name a folder with --reference.")
    return bool(settings.hf_overrides) and checkpoint.layout == "hf"
