"""Tiny random models made by transformers, saved as users' checkpoints are, and transformers' answers on them."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from loadstone import SamplingParams
from tests.tiny_gguf import save_gguf as save_gguf
from tests.tiny_text import CONTROL, END, TEMPLATE, TOKENS

VOCAB_SIZE = 300  # More rows than tokens, and not a whole number of panels.
SIZES = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
COMMON_ENCODINGS = ["F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}
_DECODER_ONLY = {"intermediate_size": None, "num_key_value_heads": None}
_HYBRID = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 32,
}
_SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 24,
    "final_logit_softcapping": 4.0,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "use_double_wide_mlp": True,
}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "mistral": {"sliding_window": 24},
    "mixtral": {"num_local_experts": 4},
    "phi3": {"pad_token_id": 0},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen2_moe": _SHARED_EXPERT,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARED_EXPERT | {"intermediate_size": None},
    "gemma4_text": _GEMMA4,
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 24,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
    },
    "smollm3": {"pad_token_id": 0, "num_hidden_layers": 4},
    "olmo2": {},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
    "starcoder2": {"sliding_window": 24},
    "glm4": {"head_dim": 32, "pad_token_id": 0},
    "gpt_neox": {"num_key_value_heads": None},
    "gpt2": _DECODER_ONLY,
    "opt": _DECODER_ONLY | {"ffn_dim": 160},
    "t5": dict.fromkeys(SIZES)
    | {"d_model": 96, "d_ff": 160, "d_kv": 32, "num_heads": 4, "num_layers": 2, "decoder_start_token_id": 0},
}
"""What each family needs beside SIZES, of which None drops one."""
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "num_position_embeddings": 4}
WRAPPERS = {
    "gemma3": {"vision_config": _TOWER | {"image_size": 16}, "mm_tokens_per_image": 1},
    "gemma4": {
        "vision_config": _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4},
        "audio_config": _TOWER | {"output_proj_dims": 16, "subsampling_conv_channels": [128, 2]},
    },
    "qwen3_5": {"vision_config": _QWEN_TOWER | {"out_hidden_size": 96}},
    "qwen3_5_moe": {"vision_config": _QWEN_TOWER | {"out_hidden_size": 96}},
}
"""The towers of each multimodal family. Its text model has its name and "_text"."""
GEMMA4_WITH_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}
"""Settings for `network`, after the pattern of 26B-A4B."""


def network(family="llama", **settings):
    """A model in which every weight, bias and norm matters."""
    torch.manual_seed(7)
    text = f"{family}_text" if family in WRAPPERS else family
    sizes = {name: value for name, value in (SIZES | FAMILIES[text]).items() if value is not None}
    ids = {"vocab_size": VOCAB_SIZE, "eos_token_id": END, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(text, **sizes | ids | settings)
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    if family in WRAPPERS:
        config = transformers.AutoConfig.for_model(family, text_config=config, **WRAPPERS[family])
        auto = transformers.AutoModelForImageTextToText
    net = auto.from_config(config).float().eval().requires_grad_(False)
    if family == "t5" and settings.get("tie_word_embeddings") is False:
        net.lm_head.weight = torch.nn.Parameter(net.lm_head.weight.clone(), requires_grad=False)
    return randomised(net)


def counts_from_one(family, name):
    """Whether one is added to this weight before it is used."""
    is_norm = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    return is_norm and family.startswith(("gemma2", "gemma3", "qwen3_5"))


def randomised(net):
    for name, weight in net.named_parameters():
        if "relative_attention_bias" in name:
            weight.normal_(0, 1)
        elif name.endswith("A_log"):  # Some heads forget at once, and others hardly at all.
            weight.copy_(torch.linspace(-5, 1, len(weight)))
        elif weight.ndim > 1:
            damping = 4 if name.endswith(".q.weight") else 1  # T5 does not scale its scores.
            weight.normal_(0, 1.3 / weight.shape[-1] ** 0.5 / damping)
        else:
            weight.normal_(0.0 if name.endswith("bias") or counts_from_one(net.config.model_type, name) else 1.0, 0.3)
        if name.endswith("q_norm.weight") and net.config.model_type.startswith("gemma4"):
            weight /= len(weight) ** 0.5  # It does not scale its scores either.
    for name, buffer in net.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)
    return net


def save_folder(net, folder, **options):
    net.save_pretrained(folder, **options)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(TOKENS)}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=TOKENS[END])
    fast.chat_template = TEMPLATE
    fast.save_pretrained(folder)
    return folder


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_tensors(folder, changes):
    """A value of None removes the tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: value.clone() for name, value in tensors.items() if value is not None}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def save_pickle(net, folder, **options):
    """A plain state dict, which has tied weights under each of their names, and experts stacked."""
    (save_folder(net, folder) / "model.safetensors").unlink()
    torch.save(net.state_dict(), folder / "pytorch_model.bin", **options)
    return folder


def prompt(length, seed=0):
    return {"prompt_token_ids": np.random.default_rng([length, seed]).integers(0, 256, length).tolist()}


def settle(llm):
    """The dispatcher, once the engine has nothing left to do."""
    if thread := llm._engine._thread:
        thread.join()
    return llm._engine.dispatcher


def reference_logprobs(net, token_ids):
    """Row i is the distribution of the token after token i."""
    with torch.no_grad():
        return net(torch.tensor([token_ids])).logits[0].float().log_softmax(-1).numpy()


def answer_logprobs(net, prompt_ids, answer_ids):
    """Row i is the distribution of the answer's token i."""
    if not net.config.is_encoder_decoder:
        return reference_logprobs(net, prompt_ids + answer_ids[:-1])[len(prompt_ids) - 1 :]
    so_far = torch.tensor([[net.config.decoder_start_token_id, *answer_ids[:-1]]])
    with torch.no_grad():
        return net(torch.tensor([prompt_ids]), decoder_input_ids=so_far).logits[0].float().log_softmax(-1).numpy()


def worst_error(llm, net, length=70):
    return max(errors(llm, net, length))


def errors(llm, net, length=70):
    """For each position of a prompt and of its continuation, the largest difference from transformers."""
    if net.config.is_encoder_decoder:  # Its prompt has no scores, so it gives a long answer in their place.
        result = llm.generate(prompt(length), SamplingParams(seed=1, max_tokens=length, ignore_eos=True, logprobs=20))[
            0
        ]
        scored = result.outputs[0].logprobs
        expected = answer_logprobs(net, result.prompt_token_ids, result.outputs[0].token_ids)
    else:
        params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=20, prompt_logprobs=20)
        result = llm.generate(prompt(length), params)[0]
        scored = result.prompt_logprobs[1:] + result.outputs[0].logprobs
        expected = reference_logprobs(net, result.prompt_token_ids + result.outputs[0].token_ids[:-1])
    positions = zip(scored, expected, strict=True)
    return [max(abs(entry.logprob - row[token]) for token, entry in got.items()) for got, row in positions]
