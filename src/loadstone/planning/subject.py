"""The model that is planned for. Its headers are enough, and so is its config.json."""

from collections.abc import Mapping
from dataclasses import replace

from loadstone.backends import native
from loadstone.checkpoint import Tensor, open_checkpoint, printable
from loadstone.checkpoint.encodings import BLOCKS
from loadstone.checkpoint.folder import Folder
from loadstone.checkpoint.location import expanded
from loadstone.checkpoint.names import CONFIG, holds_tensors
from loadstone.checkpoint.quantising.mixes import MIXES, SMALL_BLOCKS
from loadstone.cluster.placing.probe import blank
from loadstone.engine.cache_types import cache_type
from loadstone.engine.demand import Demand
from loadstone.engine.settings import EngineSettings
from loadstone.errors import CheckpointError, SettingsError
from loadstone.families import describe
from loadstone.model.audit import audit
from loadstone.model.binding import bind
from loadstone.model.spec import Weight

_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_QUANTISING = ("quantization_config", "compression_config")
_EXAMPLES = "such as BF16, Q8_0, Q4_K, or INT4_G128_F16 for GPTQ and AWQ"


def open_subject(settings: EngineSettings, encoding: str | None = None) -> Demand:
    """With an `encoding`, the model is taken as if all of its matrices were stored so."""
    if encoding is not None and encoding.upper() not in native.ENCODINGS:
        mix = MIXES.get(encoding.upper())
        hint = f" {encoding.upper()} is a mix of types, of which the main one is {mix.encoding}." if mix else ""
        raise SettingsError(f"--weights is {printable(encoding)!r}, but must be a type of weights, {_EXAMPLES}.{hint}")
    path = expanded(str(settings.model))
    has_weights = not (path / CONFIG).is_file() or any(map(holds_tensors, Folder(path).files))
    checkpoint = open_checkpoint(
        settings.model,
        revision=settings.revision,
        download_dir=settings.download_dir,
        overrides=settings.hf_overrides,
        weights=has_weights,
        headers_only=True,
    )
    if not has_weights:
        encoding = encoding or _declared(checkpoint.settings)
        plain = {key: value for key, value in checkpoint.settings.items() if key not in _QUANTISING}
        checkpoint = replace(checkpoint, settings=plain)
    model = describe(checkpoint)
    name = f"{checkpoint.name} ({model.family})"
    if problems := [*model.problems, *(audit(model.spec, model.checkpoint, native.ENCODINGS) if has_weights else ())]:
        raise CheckpointError(name, problems)
    tensors: Mapping[Weight, Tensor]
    if encoding:
        tensors = {weight: blank(weight, _fitting(weight, encoding.upper())) for weight in model.spec.weights}
    else:
        tensors = bind(model.spec, model.checkpoint)
    return Demand(name, model.spec.with_cache_type(cache_type(settings.kv_cache_dtype)), tensors, settings)


def _fitting(weight: Weight, encoding: str) -> str:
    """Rows that are not whole blocks get the type that `convert` would give them."""
    options = (encoding, SMALL_BLOCKS.get(encoding, encoding), "F16")
    return next(option for option in options if weight.shape[-1] % BLOCKS[option].values == 0)


def _declared(config: Mapping[str, object]) -> str:
    """A multimodal model may say it only among its text model's settings."""
    holders = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
    declared = next((str(each[key]) for each in holders for key in ("dtype", "torch_dtype") if each.get(key)), "")
    if declared not in _FLOATS or any(each.get(key) for each in holders for key in _QUANTISING):
        raise SettingsError(
            f"The folder has no weights, and its {CONFIG} does not say that they are floats of some type. "
            f"Give their type with --weights, {_EXAMPLES}."
        )
    return _FLOATS[declared]
