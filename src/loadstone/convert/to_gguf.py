"""Plans a GGUF file."""

import logging
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from loadstone.checkpoint import Tensor
from loadstone.checkpoint.encodings import GGUF_TYPES
from loadstone.checkpoint.generation import GGUF_SAMPLING, GGUF_SAMPLING_RENAMED
from loadstone.checkpoint.messages import listing
from loadstone.checkpoint.quantising.mixes import MIXES, Proportions, is_kept_whole, mixed_encodings
from loadstone.convert.errors import Unconvertible, unconvertible
from loadstone.convert.gguf_file import gguf_header, write_gguf
from loadstone.convert.gguf_settings import gguf_settings
from loadstone.convert.gguf_tokenizer import tokenizer_metadata
from loadstone.convert.matching import is_zero, same_values
from loadstone.convert.original import Original
from loadstone.convert.sizes import sizes
from loadstone.convert.stream import Plan, Planned
from loadstone.convert.translation import family_of, sketch, translated
from loadstone.model.spec import FeedForward, parts_of

logger = logging.getLogger(__name__)

_QUANTISATION_VERSION = 2
# Keys that describe the old file, not the model.
_OF_THE_FILE = ("split.", "general.alignment", "tokenizer.ggml.", "tokenizer.chat_template")
# Ollama's own names, the towers and further layers that are left out, and a scale that goes into the weights.
_NOT_LLAMA_CPPS = re.compile(
    r"gemma3\.(rope\.(global|local)|vision|mm)\..*|gemma[23]\.query_pre_attn_scalar"
    r"|qwen35(moe)?\.(vision.*|image_token_id|(rope\.)?mrope_.*|ssm\.v_head_reordered)"
    r"|[^.]+\.nextn_predict_layers"
)
# The old ones may count layers that are left out, be in Ollama's form, or leave a window unsaid.
_WRITTEN_ANEW = re.compile(
    r"qwen35(moe)?\.(attention\.(recurrent_layers|head_count_kv)|rope\.dimension_sections)"
    r"|starcoder2\.attention\.sliding_window"
)
_SAMPLING = {name: key for key, name in GGUF_SAMPLING_RENAMED.items()} | {k: k for k in ("top_k", "top_p", "min_p")}
_ANY_BIAS = r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.bias"
_OPTIONAL_BIASES = {"llama": _ANY_BIAS, "granite": _ANY_BIAS, "glm4": r"blk\.\d+\.attn_[qkv]\.bias"}
_NEED_A_HEAD = ("gpt-oss", "gptneox", "olmo2", "qwen2moe")
_OLD_NAMES = ("ffn_up.0.weight", ".ssm_dt")
"""llama.cpp reads neither experts that are stored one by one, nor Ollama's name for a bias."""
_MXFP4_FILE = 38
_PACKED = {name for name, block in GGUF_TYPES.values() if block.values > 1}


def plan_gguf(original: Original, mix: str | None) -> Plan:
    settings, made = _kept_settings(original, mix) if original.checkpoint.layout == "gguf" else _new_settings(original)
    settings |= _sampling(original.defaults.sampling)
    tensors = _tensors(original, settings, made)
    if mix:
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        encodings = mixed_encodings(mix, shapes, Proportions.of_gguf(settings))
    else:
        encodings = {name: _exact_encoding(tensor) for name, tensor in tensors.items()}
    planned = [Planned(tensor, encodings[name]) for name, tensor in tensors.items()]

    metadata = settings | tokenizer_metadata(original, settings["general.architecture"], _model_name(original))
    if mix or "general.file_type" not in metadata:
        commonest = max(planned, key=lambda each: each.nbytes).encoding
        file_type = MIXES.get(mix or commonest, MIXES["F32"]).file_type
        metadata["general.file_type"] = _MXFP4_FILE if "MXFP4" in encodings.values() else file_type
    metadata["general.quantization_version"] = _QUANTISATION_VERSION
    _warn_of_llama_cpps_ways(original, settings, tensors)
    header = gguf_header(metadata, planned)
    return Plan(planned, len(header), partial(write_gguf, header, planned))


def _tensors(original: Original, settings: Mapping[str, Any], made: dict[str, Tensor]) -> dict[str, Tensor]:
    architecture = settings["general.architecture"]
    output = sketch(original, "gguf", settings, _telling_tensors(original, architecture) | made)
    return translated(original, output, f"GGUF's {architecture}, as llama.cpp reads it,")


def _warn_of_llama_cpps_ways(original: Original, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    spec = original.spec
    if spec.encoder and spec.head.scale != 1 and "enc.blk.0.ffn_gate.weight" not in tensors:
        logger.warning(
            "llama.cpp leaves out the scale of the original T5's head. Its greedy text is right, "
            "but it samples as if the temperature were %.0f times lower. Loadstone applies the scale.",
            1 / spec.head.scale,
        )
    if settings.get("gpt-oss.rope.scaling.yarn_truncate") is False:
        logger.warning(
            "llama.cpp rounds the ends of YaRN's ramp, as it does for every gpt-oss, "
            "so its probabilities differ a little from the original's. Loadstone's do not."
        )
    if window := settings.get("starcoder2.attention.sliding_window"):
        logger.warning(
            "llama.cpp ignores StarCoder2's sliding window, so beyond %d tokens its answers differ from the "
            "original's. Run it with -c %d or less. Loadstone applies the window.",
            window,
            window,
        )
    if length := spec.long_after:
        logger.warning(
            "llama.cpp picks LongRoPE's factors by the size of its context, not by the length of the text. "
            "For the original's answers to texts of up to %d tokens, run it with -c %d.",
            length,
            length,
        )


def _kept_settings(original: Original, mix: str | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Loadstone obeys more keys than llama.cpp does, and fills in those that Ollama's Gemma 3 leaves out."""
    dropped = (*_OF_THE_FILE, "quantize.") if mix else _OF_THE_FILE
    kept = {
        key: value
        for key, value in original.checkpoint.settings.items()
        if value is not None and not key.startswith(dropped) and not _NOT_LLAMA_CPPS.fullmatch(key)
    }
    obeyed: dict[str, Any] = {}
    try:
        obeyed, _ = gguf_settings(original, family_of(original))
        _tensors(original, obeyed, {})
    except Unconvertible as refusal:
        for problem in refusal.problems:
            logger.warning("%s The setting is kept, for Loadstone alone.", problem.cause)
    kept = (obeyed if original.family == "gemma3" else {}) | kept
    kept |= {key: value for key, value in obeyed.items() if _WRITTEN_ANEW.fullmatch(key)}
    return kept | {f"{original.family}.block_count": sizes(original.spec)["num_hidden_layers"]}, {}


def _new_settings(original: Original) -> tuple[dict[str, Any], dict[str, Tensor]]:
    family = family_of(original)
    if family.gguf_architecture is None:
        raise unconvertible(
            f"GGUF has no form for the {family.model_type} family, as llama.cpp does not run it.",
            "Convert it to safetensors instead: give a folder as the output.",
        )
    return gguf_settings(original, family)


def _sampling(defaults: Mapping[str, Any]) -> dict[str, Any]:
    if lost := defaults.keys() - _SAMPLING.keys():
        logger.warning("GGUF has no place for the model's default for %s.", listing(sorted(lost)))
    return {GGUF_SAMPLING + key: defaults[name] for name, key in _SAMPLING.items() if name in defaults}


def _telling_tensors(original: Original, architecture: str) -> dict[str, Tensor]:
    """GGUF says by a tensor's presence that there is a bias, a gate or a separate head."""
    spec, values = original.spec, original.values
    table, head = values[spec.embedding.table], values[spec.head.linear.weight]
    tensors = {weight.gguf.name: tensor for weight, tensor in values.items()} | {"token_embd.weight": table}
    if original.checkpoint.layout == "gguf":
        return {name: tensor for name, tensor in tensors.items() if not name.endswith(_OLD_NAMES)}
    tensors.pop("output.weight", None)
    if architecture == "gemma4":  # As in its published files.
        tensors = {name.replace("ffn_gate_exps", "ffn_gate_up_exps"): tensor for name, tensor in tensors.items()}
    # T5 1.1 is known by a head of its own, and Gemma 2 cannot have one.
    is_gated_t5 = spec.encoder is not None and next(parts_of(spec, FeedForward)).gate is not None
    if is_gated_t5 or architecture in _NEED_A_HEAD or (architecture != "gemma2" and not same_values(head, table)):
        tensors["output.weight"] = head

    def may_add(name: str) -> bool:
        return bool(re.fullmatch(_OPTIONAL_BIASES.get(architecture, ""), name)) and not is_zero(tensors[name])

    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".bias") or may_add(name)}


def _exact_encoding(tensor: Tensor) -> str:
    is_own = tensor.encoding in ("F16", "BF16", *_PACKED) and tensor.column_order() is None
    return tensor.encoding if is_own and not is_kept_whole(tensor.name, tensor.shape) else "F32"


def _model_name(original: Original) -> str:
    """The folder's name, or a hub model's."""
    given, folder = original.checkpoint.name, original.checkpoint.path
    return given.rpartition("/")[2] if folder.parent.name == "snapshots" else folder.resolve().name
