"""A checkpoint's settings as a family reads them: typed, under transformers' names, with every fault collected."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from loadstone.checkpoint import Checkpoint, printable
from loadstone.errors import Problem
from loadstone.model.spec import Activation

T = TypeVar("T")

MAX_SIZE = 1 << 24
MAX_LAYERS = 1024
MAX_HEAD_SIZE = 512

# GGUF's keys, each after "<architecture>.", for the settings that both layouts have.
_GGUF_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "head_dim": "attention.key_length",
    "hidden_size": "embedding_length",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "intermediate_size": "feed_forward_length",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "logits_scaling": "logit_scale",
    "max_position_embeddings": "context_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "no_rope_layers": "attention.rope_pattern",
    "num_attention_heads": "attention.head_count",
    "num_decoder_layers": "decoder_block_count",
    "num_experts_per_tok": "expert_used_count",
    "num_hidden_layers": "block_count",
    "num_key_value_heads": "attention.head_count_kv",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "num_local_experts": "expert_count",
    "relative_attention_num_buckets": "attention.relative_buckets_count",
    "residual_multiplier": "residual_scale",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "sliding_window": "attention.sliding_window",
}

# transformers accepts these in place of a family's own names for them.
_COMMON_NAMES = (
    *("head_dim", "hidden_size", "max_position_embeddings"),
    *("num_attention_heads", "num_hidden_layers", "num_local_experts"),
)

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"], "gelu_tanh"),
    "relu": "relu",
}


class Config:
    """Reading a bad value records a problem and gives a harmless stand-in, so that one pass finds all faults."""

    def __init__(self, checkpoint: Checkpoint, architecture: str) -> None:
        self.layout, self.is_gguf = checkpoint.layout, checkpoint.layout == "gguf"
        self.generation = checkpoint.generation
        self.tensors = checkpoint.tensors
        self.problems: list[Problem] = []
        self.describes_tensors = True
        """False once a fault makes comparing tensors pointless, as it would only bury the cause."""
        self.keys_read: set[str] = set()
        self.ties: dict[str, str] = {}
        """For each tensor that is not stored because it shares another's values, that other."""
        self.leftovers: list[str] = []
        """How the names start of tensors that these settings leave without a use."""
        self._settings = checkpoint.settings
        self._aliases: Mapping[str, str] = {}
        self._architecture = architecture
        self._defaults: Mapping[str, Any] = {}

    def default_to(self, **defaults: Any) -> None:
        """Set what transformers assumes where config.json is silent."""
        if not self.is_gguf:
            self._defaults = defaults

    def default_in_gguf(self, **defaults: Any) -> None:
        """Set what llama.cpp or Ollama assumes where the metadata is silent."""
        if self.is_gguf:
            self._defaults = defaults

    def spell(self, **aliases: str) -> None:
        """Give the names that this family's config.json has for settings."""
        self._aliases = aliases

    def unwrap(self, key: str, tied: bool = True) -> None:
        """Read the text model's settings from within those of a multimodal one, whose head is `tied` by default."""
        empty: dict[str, Any] = {}
        inner = self.checked(key, self.raw(key), empty, lambda value: isinstance(value, dict), "an object", empty)
        tied = self._settings.get("tie_word_embeddings", tied or inner.get("tie_word_embeddings", False))
        self._settings = {**inner, "tie_word_embeddings": tied}

    @contextlib.contextmanager
    def with_own(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """For a layer that has these in place of the model's."""
        usual = self._settings
        self._settings = {**usual, **{self.key(name): value for name, value in settings.items()}}
        try:
            yield
        finally:
            self._settings = usual

    def key(self, name: str) -> str:
        """The name as the checkpoint spells it."""
        if self.is_gguf:
            return f"{self._architecture}.{_GGUF_KEYS.get(name, name)}"
        return name if name in _COMMON_NAMES and name in self._settings else self._aliases.get(name, name)

    def raw(self, name: str) -> Any:
        self.keys_read.add(self.key(name))
        return self._settings.get(self.key(name), self._defaults.get(name))

    def gives(self, name: str) -> bool:
        return self._settings.get(self.key(name)) is not None

    def size(self, name: str, fallback: int | None = None, most: int = MAX_SIZE) -> int:
        def fits(value: Any) -> bool:
            return type(value) is int and 0 < value <= most

        return self.checked(self.key(name), self.raw(name), fallback, fits, f"a whole number from 1 to {most}", 2)

    def number(self, name: str, fallback: float | None = None) -> float:
        return self.positive(self.key(name), self.raw(name), fallback)

    def count(self, name: str, fallback: int | None = None) -> int:
        def fits(value: Any) -> bool:
            return type(value) is int and value >= 0

        return self.checked(self.key(name), self.raw(name), fallback, fits, "a whole number, 0 or more", 0)

    def each_layer(self, name: str, depth: int, kinds: tuple[Any, ...]) -> list[Any] | None:
        """A setting that gives one of `kinds` for each layer, or None if it is absent."""
        if (listed := self.raw(name)) is None or not self.describes_tensors:
            return None

        def fits(value: Any) -> bool:
            return isinstance(value, list) and len(value) == depth and all(kind in kinds for kind in value)

        wanted = f"a list that gives each of the {depth} layers as {' or '.join(map(str, kinds))}"
        return self.checked(self.key(name), listed, None, fits, wanted, [kinds[0]] * depth)

    def number_or_none(self, name: str) -> float | None:
        return None if self.raw(name) is None else self.number(name)

    def flag(self, name: str, fallback: bool = False) -> bool:
        return self.checked(self.key(name), self.raw(name), fallback, lambda v: type(v) is bool, "true or false", False)

    def activation(self, name: str, fallback: str) -> Activation:
        """GGUF does not record this, so there only an override can change it."""
        value = fallback if self.raw(name) is None else self.raw(name)
        if isinstance(value, str) and value in _ACTIVATIONS:
            return _ACTIVATIONS[value]
        self.refuse(
            f"The activation function ({name}) is {shown(value)}, which Loadstone does not implement.",
            f"Use a model that has one of these: {', '.join(_ACTIVATIONS)}.",
        )
        return "silu"

    def positive(self, key: str, value: Any, fallback: float | None = None) -> float:
        def fits(value: Any) -> bool:
            return type(value) in (int, float) and 1e-30 < value < 1e30

        return float(self.checked(key, value, fallback, fits, "a number above 0", 2.0))

    def checked(
        self, key: str, value: Any, fallback: T | None, fits: Callable[[Any], bool], kind: str, stand_in: T
    ) -> T:
        """`value` if it fits, or `fallback` if it is absent or null."""
        if value is None and fallback is not None:
            return fallback
        if value is not None and fits(value):
            fitting: T = value
            return fitting
        found = "is missing" if value is None else f"is {shown(value)}"
        self.invalid(f"The setting {key} {found}, and must be {kind}.")
        return stand_in

    def invalid(self, cause: str) -> None:
        self.describes_tensors = False
        self.refuse(cause, "Restore the model's original settings, or give the right value with --hf-overrides.")

    def require(self, name: str, *implemented: Any) -> None:
        """Refuse a setting that changes the arithmetic, unless it is absent or has one of these values."""
        if (value := self.raw(name)) is not None and value not in implemented:
            self.unimplemented(self.key(name), value)

    def unimplemented(self, key: str, value: Any) -> None:
        self.refuse(
            f"The setting {printable(key)} is {shown(value)}, which Loadstone does not implement.",
            "Ignoring it could give wrong answers. If you know that this model does not need it, "
            "set it to null with --hf-overrides.",
        )

    def refuse(self, cause: str, fix: str) -> None:
        if (problem := Problem(cause, fix)) not in self.problems:
            self.problems.append(problem)

    def pass_over(self, *starts: str) -> bool:
        """Let a GGUF have keys that start so. Returns whether it has any."""
        found = {key for key in self._settings if key.startswith(tuple(map(self.key, starts)))}
        self.keys_read |= found
        return bool(found)

    def refuse_unread(self) -> None:
        """Every key under a GGUF's architecture is there to be obeyed. config.json also holds much that is not."""
        for key, value in self._settings.items():
            if self.is_gguf and key.startswith(self.key("")) and key not in self.keys_read and value is not None:
                self.unimplemented(key, value)


def shown(value: Any) -> str:
    return printable(json.dumps(value, default=str))
