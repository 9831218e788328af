"""The shape that Llama and its relatives share, and the one place that names their weights."""

from collections.abc import Callable
from dataclasses import replace

from loadstone.families.config import MAX_HEAD_SIZE, MAX_LAYERS, MAX_SIZE, Config
from loadstone.families.rotary import rotary
from loadstone.families.rotary_settings import RotarySettings, rotary_settings
from loadstone.families.scope import Caches, Scope, taking_turns, vocabulary_rows
from loadstone.model.spec import (
    Activation,
    Attention,
    Block,
    CacheSlot,
    Embedding,
    Experts,
    FeedForward,
    Head,
    Layer,
    Mixer,
    ModelSpec,
    Norm,
)


class Decoder:
    """Reads the settings that these families have in common, and makes the parts of their layers."""

    def __init__(
        self,
        config: Config,
        turning: RotarySettings | None = None,
        *,
        layer_norms: bool = False,
        caches: Caches | None = None,
    ) -> None:
        """`caches` are another's, in a model whose layers differ in their settings."""
        self.config, self._layer_norms, self.caches = config, layer_norms, caches or Caches()
        self.width, self.depth = config.size("hidden_size"), depth_of(config)
        self.epsilon = config.number("layer_norm_epsilon" if layer_norms else "rms_norm_eps")
        self.heads, self.kv_heads, self.head_size = _heads(config, self.width)
        self._turning = turning or rotary_settings(config)
        self.rotary, self._context, self._limit = rotary(config, self._turning, self.head_size)
        _require_plain_decoder(config, self.head_size)

    def scope(self, index: int) -> Scope:
        return Scope(self.config, f"model.layers.{index}.", f"blk.{index}.")

    def attention(
        self,
        index: int,
        *,
        window: int | None = None,
        input_biases: bool = False,
        output_bias: bool = False,
        head_norms: bool = False,
        gated: bool = False,
        slot: CacheSlot | None = None,
    ) -> Attention:
        """If it is `gated`, each query head's rows are followed by its gate's. A `slot` is another layer's."""
        at, size = self.scope(index), self.head_size
        inputs = [
            at.linear(f"self_attn.{role}_proj", f"attn_{role}", heads * size, self.width, input_biases)
            for role, heads in (("q", self.heads * (1 + gated)), ("k", self.kv_heads), ("v", self.kv_heads))
        ]
        if self.config.is_gguf and at.has(at.weight("", "attn_qkv.weight")):
            inputs = at.fused("", "attn_qkv", inputs, input_biases and at.has(at.weight("", "attn_qkv.bias")))
        query, key, value = inputs
        query, gate = taking_turns(query, 2, size) if gated else (query, None)
        return Attention(
            *(query, key, value),
            output=at.linear("self_attn.o_proj", "attn_output", self.width, self.heads * size, output_bias),
            head_size=size,
            scale=size**-0.5,
            cache=slot or self.caches.slot(self.kv_heads, size, window if window and window < self._limit else None),
            rotary=self.rotary,
            query_norm=at.rms_norm("self_attn.q_norm", "attn_q_norm", size, self.epsilon) if head_norms else None,
            key_norm=at.rms_norm("self_attn.k_norm", "attn_k_norm", size, self.epsilon) if head_norms else None,
            gate=gate,
            is_paired_anew=self._turning.is_paired_anew,
        )

    def feed_forward(self, index: int, *, biased: bool = False, activation: Activation | None = None) -> FeedForward:
        at, inner = self.scope(index), self.config.size("intermediate_size")
        return FeedForward(
            gate=at.linear("mlp.gate_proj", "ffn_gate", inner, self.width, biased),
            up=at.linear("mlp.up_proj", "ffn_up", inner, self.width, biased),
            down=at.linear("mlp.down_proj", "ffn_down", self.width, inner, biased),
            activation=activation or self.config.activation("hidden_act", "silu"),
        )

    def fused_feed_forward(self, index: int) -> FeedForward:
        """With the gate stored above what it gates."""
        at, apart = self.scope(index), self.feed_forward(index)
        gate, up = at.fused("mlp.gate_up_proj", "ffn_up", [apart.up] * 2)
        return replace(apart, gate=gate, up=up)

    def norm(self, index: int | None, hf: str, gguf: str) -> Norm:
        """Without an index, one that is no layer's."""
        at = Scope(self.config) if index is None else self.scope(index)
        return (at.layer_norm if self._layer_norms else at.rms_norm)(hf, gguf, self.width, self.epsilon)

    def layer(self, index: int, mixer: Mixer, *feeding: FeedForward | Experts, second_norm: str = "ffn_norm") -> Layer:
        """Several feed-forward bodies stand side by side. `second_norm` is GGUF's name for theirs."""
        norm = self.norm(index, "post_attention_layernorm", second_norm)
        blocks = (Block(body, norm, beside=place > 0) for place, body in enumerate(feeding))
        return Block(mixer, self.norm(index, "input_layernorm", "attn_norm")), *blocks

    def model(self, layer: Callable[[int], Layer]) -> ModelSpec:
        at, layers = Scope(self.config), tuple(map(layer, range(self.depth)))
        table = at.weight("model.embed_tokens.weight", "token_embd.weight", vocabulary_rows(self.config), self.width)
        table, head = at.table_and_head(table, self.config.flag("tie_word_embeddings"))
        return ModelSpec(
            embedding=Embedding(table),
            layers=layers,
            final_norm=self.norm(None, "model.norm", "output_norm"),
            head=Head(head),
            cache_groups=self.caches.groups,
            context_length=min(self._context, MAX_SIZE),
            context_limit=min(self._limit, MAX_SIZE),
        )


def depth_of(config: Config) -> int:
    """A GGUF also counts the layers that predict further tokens, which change no answer and are left unused."""
    blocks = config.size("num_hidden_layers", most=MAX_LAYERS)
    depth = max(1, blocks - config.count("nextn_predict_layers", 0)) if config.is_gguf else blocks
    config.leftovers += [f"blk.{index}." for index in range(depth, blocks)]
    return depth


def _heads(config: Config, width: int) -> tuple[int, int, int]:
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_size = config.size("head_dim", width // heads)
    if not config.describes_tensors:
        return heads, kv_heads, 2
    if heads % kv_heads:
        config.invalid(f"The {heads} attention heads cannot be shared evenly among {kv_heads} key-value heads.")
    if head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
        config.invalid(f"Each attention head has {head_size} values; it must be an even number up to {MAX_HEAD_SIZE}.")
        head_size = 2
    return heads, kv_heads, head_size


def _require_plain_decoder(config: Config, head_size: int) -> None:
    if not config.is_gguf:
        config.require("is_causal", True)
        return
    config.require("attention.causal", True)
    config.raw("layer_norm_epsilon")  # Written whenever config.json has one, and not used by RMS norms.
    if config.size("attention.value_length", head_size) != head_size and config.describes_tensors:
        config.require("attention.value_length", head_size)
    config.require("pooling_type", 0)
    config.raw("use_parallel_residual")  # Older converters wrote it for Qwen2, and llama.cpp does not read it there.
    config.require("tensor_data_layout", "Meta AI original pth")
