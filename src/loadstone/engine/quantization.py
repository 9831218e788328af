"""What the `quantization` setting asks for: a mix to quantise floats to, or the way in which weights are stored."""

import logging
from collections import Counter
from collections.abc import Mapping

from loadstone.checkpoint import Checkpoint, Tensor, printable
from loadstone.checkpoint.encodings import FLOATS
from loadstone.checkpoint.quantising.mixes import MIXES, SHORT_NAMES
from loadstone.checkpoint.views import unadapted
from loadstone.engine.capacity import size
from loadstone.engine.settings import EngineSettings
from loadstone.errors import SettingsError
from loadstone.model.quantising import in_mix
from loadstone.model.spec import ModelSpec, Weight

logger = logging.getLogger(__name__)

_OWN = {name.lower(): name for name, mix in MIXES.items() if mix.encoding not in FLOATS} | {
    short.lower(): name for short, name in SHORT_NAMES.items()
}
_NEAREST = {2: "Q2_K", 3: "Q3_K_M", 4: "Q4_K_M", 5: "Q5_K_M", 6: "Q6_K", 7: "Q6_K"} | dict.fromkeys(
    range(8, 13), "Q8_0"
)
# What other engines quantise to as they load, by its bits. TGI's bitsandbytes has 8.
_WIDTHS = {f"fp{bits}": bits for bits in range(2, 9)} | {
    "deepspeedfp": 8,
    "eetq": 8,
    "bitsandbytes": 8,
    "bitsandbytes-nf4": 4,
    "bitsandbytes-fp4": 4,
}
# Names for weights that were quantised beforehand. Some are those of another engine's kernels.
_STORED = {name: (name,) for name in ("gguf", "gptq", "awq", "fp8", "fbgemm_fp8", "compressed-tensors")} | {
    "marlin": ("gptq",),
    "gptq_marlin": ("gptq",),
    "gptq_bitblas": ("gptq",),
    "awq_marlin": ("awq",),
    "moe_wna16": ("gptq", "awq"),
}


def mix_asked_for(settings: EngineSettings) -> str | None:
    """Refuses what no checkpoint could make right, so call it before any is downloaded."""
    asked = _asked(settings)
    if asked in _WIDTHS:
        bits = (asked == "deepspeedfp" and settings.deepspeed_fp_bits) or _WIDTHS[asked]
        if bits not in _NEAREST:
            raise SettingsError(f"deepspeed_fp_bits is {bits}, and no type is near that width. Set it from 2 to 12.")
        return _NEAREST[bits]
    if asked is not None and asked not in _OWN and asked not in _STORED:
        raise SettingsError(
            f"quantization is {printable(settings.quantization)!r}, which is no type that Loadstone can make or read. "
            f"Leave it out, or use one of: {', '.join(sorted(_OWN))}."
        )
    return _OWN.get(asked or "")


def require_stored_as_named(settings: EngineSettings, checkpoint: Checkpoint) -> None:
    asked = _asked(settings)
    if asked and not mix_asked_for(settings) and (stored := _stored_as(checkpoint)) not in _STORED[asked]:
        found = "not quantised" if stored is None else f"stored as {printable(stored)}"
        other = " To quantise them as they load, use a type such as q8_0 or q4_k." if stored is None else ""
        raise SettingsError(
            f"quantization is {asked}, but the weights of {settings.model} are {found}. Leave it out.{other}"
        )


def quantised_as_asked(
    settings: EngineSettings, checkpoint: Checkpoint, family: str, spec: ModelSpec, tensors: Mapping[Weight, Tensor]
) -> Mapping[Weight, Tensor]:
    asked, mix = _asked(settings), mix_asked_for(settings)
    if settings.deepspeed_fp_bits and asked != "deepspeedfp":
        logger.warning("deepspeed_fp_bits has no effect: quantization is not deepspeedfp.")
    if not (asked and mix):
        return tensors
    stored = _bytes_by_type(tensors)
    if packed := [encoding for encoding, _ in stored.most_common() if encoding not in FLOATS]:
        if _stored_as(checkpoint) not in _STORED.get(asked, ()):
            logger.warning(
                "quantization=%s has no effect: the weights are already quantised, and run as they are stored (%s).",
                *(asked, ", ".join(packed)),
            )
        return tensors

    tensors = in_mix(spec, tensors, mix, family, settings.threads)
    made = _bytes_by_type(tensors)
    if made.keys() <= set(FLOATS):
        logger.warning("quantization=%s has no effect: no matrix has rows that are a multiple of 32 long.", asked)
        return tensors
    if asked not in _OWN:
        width = f" with {settings.deepspeed_fp_bits or _WIDTHS[asked]} bits" if asked == "deepspeedfp" else ""
        logger.warning("quantization=%s%s runs as %s, the nearest width that Loadstone has.", asked, width, mix)
    shares = ", ".join(f"{encoding} {size(count)}" for encoding, count in made.most_common())
    logger.info("Quantising %s of matrices to %s as they load: %s.", size(stored.total()), mix, shares)
    return tensors


def _asked(settings: EngineSettings) -> str | None:
    """vLLM's command line takes "None" and "" for no value, and scripts pass them."""
    asked = (settings.quantization or "").strip().lower()
    return None if asked in ("", "none") else asked


def _bytes_by_type(tensors: Mapping[Weight, Tensor]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for matrix in dict.fromkeys(unadapted(tensor) for tensor in tensors.values() if len(tensor.shape) == 2):
        counts[matrix.encoding] += matrix.nbytes
    return counts


def _stored_as(checkpoint: Checkpoint) -> str | None:
    """The name that vLLM would give to the way in which the weights are stored."""
    if checkpoint.layout == "gguf":
        return "gguf"
    outer = checkpoint.settings
    for holder in (outer, outer.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, Mapping) and isinstance(config := holder.get(key), Mapping) and config:
                return str(config.get("quant_method")).lower()
    if any(name.endswith(".qweight") for name in checkpoint.tensors):  # Older ones keep their settings apart.
        return "gptq" if (checkpoint.files[0].parent / "quantize_config.json").is_file() else "awq"
    return None
