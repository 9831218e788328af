"""StarCoder2: Llama with layer norms, biases, and a feed-forward block without a gate."""

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.windows import window_size
from loadstone.model.spec import FeedForward, Layer, ModelSpec


def starcoder2(config: Config) -> ModelSpec:
    sizes = {"vocab_size": 49152, "hidden_size": 3072, "intermediate_size": 12288, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 24, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    config.default_to(**sizes, layer_norm_epsilon=1e-5, use_bias=True, tie_word_embeddings=True)
    config.default_in_gguf(sliding_window=4096)  # Every published model has it, and GGUF's converter leaves it out.
    config.spell(layer_norm_epsilon="norm_epsilon")
    config.raw("rms_norm_eps")  # GGUF's converter writes norm_epsilon under both names.
    decoder = Decoder(config, layer_norms=True)
    window, biased = window_size(config), config.flag("use_bias", config.is_gguf)
    inner, activation = config.size("intermediate_size"), config.activation("hidden_act", "gelu_pytorch_tanh")

    def layer(index: int) -> Layer:
        at = decoder.scope(index)
        attention = decoder.attention(index, window=window, input_biases=biased, output_bias=biased)
        up = at.linear("mlp.c_fc", "ffn_up", inner, decoder.width, biased)
        down = at.linear("mlp.c_proj", "ffn_down", decoder.width, inner, biased)
        return decoder.layer(index, attention, FeedForward(None, up, down, activation))

    return decoder.model(layer)
