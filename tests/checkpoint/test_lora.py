import json
import warnings

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file

from loadstone import LLM, CheckpointError
from loadstone.checkpoint.lora.settings import read_settings
from loadstone.checkpoint.lora.targets import Targets
from tests import tiny
from tests.checkpoint.adapters import choosing, save_adapter
from tests.checkpoint.quantised.test_models import GPTQ, IN_ORDER, ROUNDED, save

TIED = {"tie_word_embeddings": True}
DORA = {"target_modules": ["o_proj"], "use_dora": True}
ATTENTION = "base_model.model.model.layers.0.self_attn"
PATTERNS = {
    "target_modules": ["q_proj", "down_proj"],
    "rank_pattern": {"layers.1.self_attn.q_proj": 1, r"^model.*0\.mlp.down_proj": 33, "down_proj": 6},
    "alpha_pattern": {"down_proj": 3},
    "use_rslora": True,
}


@pytest.mark.parametrize(
    ("family", "base", "options"),
    [
        ("llama", {}, PATTERNS),
        ("llama", {}, {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["v_proj"], "fan_in_fan_out": True}),
        ("llama", {}, {"init_lora_weights": "mica", "layers_to_transform": 1}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "norm"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("qwen2", {}, {"bias": "all"}),
        ("qwen2", {}, {"bias": "lora_only", "lora_bias": True}),
        ("qwen2", {}, {"use_dora": True}),
        ("phi3", {}, {"target_modules": "all-linear"}),
        ("qwen3", {}, {"modules_to_save": ["q_norm", "up_proj"]}),
        ("gemma2", {}, {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["input_layernorm"]}),
        ("mixtral", {}, {"target_modules": ["q_proj", "o_proj"]}),
        ("opt", {}, {"target_modules": ["fc1", "out_proj", "k_proj"], "bias": "all"}),
        ("gpt2", {}, {"target_modules": r".*(c_attn|c_proj|wpe|wte)"}),
        ("gpt2", {}, {"target_modules": "all-linear", "use_dora": True}),
        ("t5", {}, {"target_modules": "all-linear"}),
        ("t5", {}, {"target_modules": ["embed_tokens", "q"]}),
        ("t5", {}, {"target_modules": ["shared", "lm_head"]}),
    ],
    ids=str,
)
def test_an_adapter_answers_as_in_peft(tmp_path, family, base, options):
    net = tiny.network(family, **base)
    tiny.save_folder(net, tmp_path / "base")
    adapted = save_adapter(net, tmp_path / "adapter", tmp_path / "base", **options)
    assert tiny.worst_error(LLM(tmp_path / "adapter"), adapted) < 0.02
    beside = LLM(tmp_path / "base", enable_lora=True)
    assert tiny.worst_error(choosing(beside, tmp_path / "adapter"), adapted) < 0.02
    assert tiny.worst_error(beside, adapted) > 0.05


@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens", "lm_head"]}],
    ids=str,
)
@pytest.mark.parametrize("base", [{}, TIED], ids=["untied", "tied"])
def test_tokens_that_were_added_in_training(tmp_path, base, options):
    net = tiny.network(**base)
    tiny.save_folder(net, tmp_path / "base")
    net.resize_token_embeddings(tiny.VOCAB_SIZE + 40, mean_resizing=False)
    adapted = save_adapter(net, tmp_path / "adapter", tmp_path / "base", save_embedding_layers=True, **options)
    assert tiny.worst_error(LLM(tmp_path / "adapter"), adapted) < 0.02


def test_a_quantised_base(tmp_path):
    net = save(tiny.network("phi3", **tiny.WIDE), tmp_path / "base", GPTQ, IN_ORDER)
    save_adapter(net, tmp_path / "adapter", tmp_path / "base", target_modules="all-linear")
    assert tiny.worst_error(LLM(tmp_path / "adapter"), net) < ROUNDED
    beside = LLM(tmp_path / "base", enable_lora=True)
    assert tiny.worst_error(choosing(beside, tmp_path / "adapter"), net) < ROUNDED
    assert tiny.worst_error(beside, net) > 3 * ROUNDED
    save_adapter(tiny.network("phi3", **tiny.WIDE), tmp_path / "dora", tmp_path / "base", **DORA)
    assert "use_dora" in causes(tmp_path / "dora")


def test_the_text_model_inside_a_multimodal_one(tmp_path):
    text = tiny.network("gemma3_text").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    net = tiny.randomised(transformers.Gemma3ForConditionalGeneration(config).eval().requires_grad_(False))
    tiny.save_folder(net, tmp_path / "base")
    options = {"target_modules": r".*(vision.*q_proj|language_model.*v_proj)", "alpha_pattern": {"^model.lang.*": 20}}
    save_adapter(net, tmp_path / "adapter", tmp_path / "base", **options)
    assert tiny.worst_error(LLM(tmp_path / "adapter"), net) < 0.02
    assert tiny.worst_error(choosing(LLM(tmp_path / "base", enable_lora=True), tmp_path / "adapter"), net) < 0.02
    edit_tensors(tmp_path / "adapter", {name: None for name in names(tmp_path / "adapter") if ".layers.1." in name})
    assert "language_model.layers.1.self_attn.v_proj.lora_A" in causes(tmp_path / "adapter")


def test_experts_and_a_gguf_base_are_refused(tmp_path):
    net = tiny.network("mixtral")
    base, as_gguf = tiny.save_folder(net, tmp_path / "base"), tiny.save_gguf(net, tmp_path / "base.gguf")
    save_adapter(net, tmp_path / "experts", base, target_modules="all-linear")
    assert "experts" in causes(tmp_path / "experts")
    save_adapter(tiny.network("mixtral"), tmp_path / "adapter", as_gguf, target_modules=["q_proj"])
    assert "is a GGUF" in causes(tmp_path / "adapter")


@pytest.fixture
def adapter(tiny_folder, tmp_path):
    save_adapter(tiny.network(), tmp_path, tiny_folder)
    return tmp_path


def causes(folder):
    with pytest.raises(CheckpointError) as caught:
        LLM(folder)
    return "\n".join(problem.cause for problem in caught.value.problems)


def names(folder):
    return list(load_file(folder / "adapter_model.safetensors"))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "adapter_model.safetensors") | changes
    save_file({name: value.clone() for name, value in tensors.items() if value is not None}, folder / "edited")
    (folder / "edited").replace(folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        *(({"init_lora_weights": start}, start) for start in ("pissa_niter_4", "OLoRA", "loftq", "corda", "lora_ga")),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"target_parameters": ["mlp.experts.down_proj"], "target_modules": None}, "target_parameters"),
        ({"use_something_new": True}, "use_something_new"),
        ({"r": 0}, "r must be"),
        ({"lora_alpha": "16"}, "lora_alpha must be"),
        ({"target_modules": None}, "target_modules must be"),
        ({"r": 8}, "shape [8, 96]"),
        ({"target_modules": ["q_proj"]}, "v_proj.lora_A.weight"),
        ({"target_modules": ["q_proj", "v_proj", "o_proj"]}, "o_proj.lora_A.weight"),
        ({"layers_to_transform": [0]}, "layers.1.self_attn"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"lora_bias": True}, "lora_B.bias"),
        ({"target_modules": "((a{999}){999}){999}"}, "past the limits"),
        ({"rank_pattern": {"(?R)": 2}}, "not a regular expression"),
        ({"target_modules": "(q_proj"}, "not a regular expression"),
        ({"target_modules": r"(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)\10\9\8\7\6\5\4\3\2\1(?<=!)"}, "takes too long"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_honoured_is_refused(adapter, changes, words):
    tiny.edit_json(adapter / "adapter_config.json", **changes)
    assert words in causes(adapter)


def test_every_faulty_tensor_and_setting_is_named_at_once(adapter):
    tiny.edit_json(adapter / "adapter_config.json", use_qalora=True)
    changes = {
        f"{ATTENTION}.q_proj.lora_B.weight": None,
        f"{ATTENTION}.v_proj.lora_A.weight": torch.zeros(4, 96, dtype=torch.int8),
        f"{ATTENTION}.v_proj.lora_B.weight": torch.zeros(33, 4),
        f"{ATTENTION}.k_proj.lora_E": torch.zeros(4, 1),
        f"{ATTENTION}.o_proj.bias": torch.zeros(96),
        "base_model.model.score.weight": torch.zeros(2, 96),
    }
    edit_tensors(adapter, changes)
    found = causes(adapter)
    assert "use_qalora" in found
    assert [name for name in changes if name.removeprefix("base_model.model.") not in found] == []


def test_an_adapter_without_tensors_is_not_taken_for_its_base(adapter):
    tiny.edit_json(adapter / "adapter_config.json", target_modules=["no_such_module"])
    edit_tensors(adapter, dict.fromkeys(names(adapter)))
    assert causes(adapter)


def test_no_default_of_the_installed_peft_is_refused():
    config = json.loads(json.dumps(peft.LoraConfig(target_modules="all-linear").to_dict()))
    assert read_settings(config)[1] == []


PARTS = st.sampled_from(["model", "layers", "h", "0", "1", "11", "mlp", "q", "q_proj"])
NAMES = st.lists(PARTS, min_size=1, max_size=3).map("".join) | st.lists(PARTS, min_size=1, max_size=3).map(".".join)
CHOICES = {
    "exclude_modules": st.lists(NAMES, max_size=2) | st.just(r".*\.1\..*"),
    "modules_to_save": st.lists(PARTS, max_size=1),
    "layers_to_transform": st.lists(st.sampled_from([0, 1, 11])) | st.just(0),
    "rank_pattern": st.dictionaries(PARTS | st.sampled_from([r"1\..*", "^model.*q"]), st.integers(1, 7)),
}


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.fixed_dictionaries({"target_modules": st.lists(PARTS | NAMES, min_size=1)}, optional=CHOICES),
    st.sampled_from([None, "h", ["layers", "mlp"]]),
    st.lists(PARTS, min_size=1, max_size=6).map(".".join),
)
def test_modules_are_chosen_as_in_peft(options, stacks, module):
    options |= {"layers_pattern": stacks} if "layers_to_transform" in options else {}
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**options)
    targets = Targets(read_settings({"peft_type": "LORA", **options})[0], 1)
    assert targets.is_adapted(module) == bool(check_target_module_exists(config, module))
    assert targets.rank(module) == config.rank_pattern.get(get_pattern_key(config.rank_pattern, module), 8)
