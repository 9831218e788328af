"""Everything that can be set when a model is loaded. `LLM` and the commands both fill in this one object."""

import difflib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from loadstone.backends.choice import device_named
from loadstone.checks import plain
from loadstone.cluster.settings import ClusterSettings, Side
from loadstone.engine.setting_rules import RULES, faults_in
from loadstone.errors import SettingsError

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]

_NONE_IS_MEANT = ("model", "speculative_config")  # For any other keyword, None stands for the default.


class _Default:
    """Marks a number that the user did not give. Unlike a record of keywords, it stays true through `replace`."""


class _DefaultInt(_Default, int): ...


class _DefaultFloat(_Default, float): ...


STEPS_ON_A_GPU = {"max_num_seqs": _DefaultInt(256), "max_num_batched_tokens": _DefaultInt(4096)}


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """docs/settings.md describes each field."""

    model: Location
    tokenizer: Location | None = None
    revision: str | None = None
    download_dir: Location | None = None
    hf_overrides: Mapping[str, Any] | None = None
    chat_template: str | None = None
    trust_control_tokens: bool = False
    reasoning_parser: str = "auto"

    enable_lora: bool = False
    lora_modules: Mapping[str, Location] | None = None
    """Adapters by name, of which each request may choose one."""
    max_loras: int | None = None
    max_lora_rank: int | None = None

    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] | None = None
    seed: int | None = None
    max_logprobs: int = 20

    max_model_len: int | None = None
    max_num_seqs: int = _DefaultInt(64)
    max_num_batched_tokens: int = _DefaultInt(512)
    enable_prefix_caching: bool = True
    kv_cache_memory_bytes: int | None = None
    memory_gb: float | None = None
    threads: int | None = None
    speculative_config: Mapping[str, Any] | None = field(default_factory=lambda: {"method": "ngram"})
    """With vLLM's keys. None turns speculation off."""
    quantization: str | None = None
    deepspeed_fp_bits: int | None = None
    kv_cache_dtype: str = "auto"

    backend: str = "auto"
    device: str = "auto"
    dtype: str = "auto"
    gpu_memory_utilization: float = _DefaultFloat(0.9)
    gpu_layers: int | None = None
    cpu_offload_gb: float | None = None
    enforce_eager: bool = False

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    prefill_workers: int | None = None
    decode_workers: int | None = None
    prefill_tensor_parallel_size: int | None = None
    prefill_pipeline_parallel_size: int | None = None
    decode_tensor_parallel_size: int | None = None
    decode_pipeline_parallel_size: int | None = None
    topology: Location | None = None
    ray_address: str | None = None
    cluster_key: str | None = field(default=None, repr=False)
    cluster_address: str | None = None
    min_workers: int | None = None
    discovery_timeout: float | None = None

    # vLLM's, so that its users' scripts run. None of them is ignored without a word.
    trust_remote_code: bool = False
    swap_space: float = 4
    disable_log_stats: bool = True
    enable_chunked_prefill: bool = True
    load_format: str = "auto"
    tokenizer_mode: str = "auto"

    def __post_init__(self) -> None:
        for name in RULES:
            object.__setattr__(self, name, plain(getattr(self, name)))
        if faults := faults_in(vars(self)):
            raise SettingsError("\n".join(faults))
        object.__setattr__(self, "device", device_named(self.device))

    @classmethod
    def from_keywords(cls, **given: Any) -> "EngineSettings":
        known = [setting.name for setting in fields(cls)]
        for name in given.keys() - set(known):
            near = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            fix = f"Did you mean {near[0]}?" if near else f"Leave it out. The settings are: {', '.join(known)}."
            raise SettingsError(f"There is no setting named {name}. {fix}")
        return cls(**{name: value for name, value in given.items() if value is not None or name in _NONE_IS_MEANT})

    @property
    def cluster(self) -> ClusterSettings | None:
        """None if the model runs in this process."""
        sides = self._sides()
        if sides == (Side("both"),) and not (self.topology or self.ray_address or self.cluster_key):
            return None
        return ClusterSettings(
            sides=sides,
            topology=self.topology,
            threads=self.threads,
            ray_address=self.ray_address,
            key=self.cluster_key,
            address=self.cluster_address,
            min_workers=self.min_workers,
            discovery_timeout=self.discovery_timeout,
        )

    def _sides(self) -> tuple[Side, ...]:
        prefill = (self.prefill_workers, self.prefill_pipeline_parallel_size, self.prefill_tensor_parallel_size)
        decode = (self.decode_workers, self.decode_pipeline_parallel_size, self.decode_tensor_parallel_size)
        stages, ranks = self.pipeline_parallel_size, self.tensor_parallel_size
        if not any(prefill + decode):
            return (Side("both", 1, stages if stages > 1 else None, ranks),)
        return (
            Side("prefill", prefill[0] or 1, prefill[1] or stages, prefill[2] or ranks),
            Side("decode", decode[0] or 1, decode[1] or stages, decode[2] or ranks),
        )

    def is_given(self, name: str) -> bool:
        """Where the default is not marked, a value that equals it counts as not given."""
        value, default = getattr(self, name), getattr(EngineSettings(model=self.model), name)
        return not isinstance(value, _Default) if isinstance(default, _Default) else bool(value != default)

    def for_gpu(self) -> "EngineSettings":
        """With the larger steps that a GPU wants, where the user did not choose their size."""
        if self.gpu_memory_utilization == 0:
            raise SettingsError(
                "gpu_memory_utilization is 0, which leaves the GPU no memory. Give a share such as 0.9, or device=cpu."
            )
        larger: dict[str, Any] = {name: size for name, size in STEPS_ON_A_GPU.items() if not self.is_given(name)}
        return replace(self, **larger)

    def log_those_without_effect(self, on_torch: bool = False) -> None:
        for name, reason in (WITHOUT_EFFECT if on_torch else _ONLY_ON_TORCH | WITHOUT_EFFECT).items():
            if self.is_given(name) and (name, self.gpu_layers) != ("gpu_layers", 0):
                logger.warning("%s has no effect: %s.", name, reason)


_ON_THE_CPU = "the model runs on the CPU"
_ONLY_ON_TORCH = {
    "dtype": "on the CPU sums are 32-bit, and quantization and kv_cache_dtype choose the types of weights and cache",
    **dict.fromkeys(("gpu_memory_utilization", "gpu_layers", "cpu_offload_gb", "enforce_eager"), _ON_THE_CPU),
}
WITHOUT_EFFECT = {
    "trust_remote_code": "code in a checkpoint is never run",
    "swap_space": "a sequence that loses its place in the cache is computed again",
    "disable_log_stats": "no statistics are logged",
    "enable_chunked_prefill": "long prompts are always read in chunks, with the same results",
    "load_format": "the format is known from the files",
}
