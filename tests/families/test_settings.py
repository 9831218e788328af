"""Settings that are broken, or that we do not implement, are refused by name."""

import contextlib
import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone import LLM, CheckpointError
from loadstone.backends.native import ENCODINGS, Machine, NativeModel
from loadstone.checkpoint import open_checkpoint
from loadstone.families import describe
from loadstone.model.audit import audit
from loadstone.model.binding import bind
from loadstone.model.step import Piece, Step, StepLimits
from tests import tiny


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"model_type": "zebra"}, ["zebra", "llama, qwen2, "]),
        ({"model_type": None}, ["no model_type"]),
        ({"hidden_act": "mish"}, ["hidden_act", "mish"]),
        ({"is_causal": False}, ["is_causal"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"rope_scaling": {"type": "su", "factor": 2}}, ["su", "yarn"]),
        ({"rope_scaling": {"type": "linear"}}, ["factor", "missing"]),
        ({"rope_scaling": "yarn"}, ["rope_scaling", "object"]),
        ({"layer_types": ["full_attention", "sliding_attention"]}, ["sliding_window", "switched off"]),
        ({"layer_types": ["full_attention", "linear_attention"]}, ["layer_types", "linear_attention"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["hqq"]),
        ({"num_key_value_heads": 4}, ["6 attention heads", "4 key-value heads"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers", "1024"]),
        ({"head_dim": 15}, ["15", "even"]),
        ({"hidden_size": "96", "rms_norm_eps": -1}, ["2 problems", "hidden_size", "rms_norm_eps"]),
        ({"tie_word_embeddings": "false"}, ["tie_word_embeddings", "true or false"]),
    ],
    ids=str,
)
def test_in_a_folder(tiny_folder, overrides, words):
    with pytest.raises(CheckpointError) as refusal:
        LLM(tiny_folder, hf_overrides=overrides)
    assert [word for word in words if word not in str(refusal.value)] == []


@pytest.mark.parametrize(
    ("metadata", "word"),
    [
        ({"attn_logit_softcapping": 30.0}, "llama.attn_logit_softcapping"),
        ({"attention.causal": False}, "llama.attention.causal"),
        ({"attention.value_length": 8}, "llama.attention.value_length"),
        ({"rope.dimension_count": 8}, "llama.rope.dimension_count"),
        ({"rope.scaling.type": "longrope"}, "rope_factors_long.weight"),
        ({"expert_count": 8}, "expert_used_count is missing"),
        ({"attention.head_count": [6, 6]}, "llama.attention.head_count"),
        ({"attention.layer_norm_rms_epsilon": None}, "layer_norm_rms_epsilon is missing"),
    ],
    ids=str,
)
def test_in_a_gguf(tmp_path, metadata, word):
    with pytest.raises(CheckpointError, match=word):
        LLM(tiny.save_gguf(tiny.network(), tmp_path / "m.gguf", metadata=metadata))


def test_the_suggested_override_lets_an_unknown_gguf_setting_through(tmp_path):
    net = tiny.network()
    path = tiny.save_gguf(net, tmp_path / "m.gguf", metadata={"attention.clamp_kqv": 4096})
    assert tiny.worst_error(LLM(path, hf_overrides={"llama.attention.clamp_kqv": None}), net) < 0.01


def test_an_override_that_nothing_reads_is_reported(tiny_folder, caplog):
    LLM(tiny_folder, hf_overrides={"rope_thetta": 5})
    assert "rope_thetta" in caplog.text


def test_a_rotary_setting_that_nothing_reads_is_reported(tiny_folder, caplog):
    LLM(tiny_folder, hf_overrides={"rope_scaling": {"rope_type": "yarn", "factor": 4, "attn_factor": 0.87}})
    assert len(caplog.messages) == 1 and "attn_factor" in caplog.text


def test_linear_scaling_allows_a_longer_context_when_asked(tiny_folder):
    linear = {"rope_scaling": {"type": "linear", "factor": 2}}
    assert LLM(tiny_folder, hf_overrides=linear, max_model_len=2048).generate(tiny.prompt(1500))[0].finished
    with pytest.raises(ValueError, match="1024 tokens"):
        LLM(tiny_folder, hf_overrides=linear).generate(tiny.prompt(1500))
    with pytest.raises(ValueError, match="2048 or less"):
        LLM(tiny_folder, hf_overrides=linear, max_model_len=2049)


SCALARS = st.none() | st.booleans() | st.integers(-2, 600) | st.integers() | st.floats() | st.text(max_size=4)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)
ROTARY_KEYS = ["factor", "rope_theta", "original_max_position_embeddings", "beta_fast", "mscale", "low_freq_factor"]
ROTARY = st.fixed_dictionaries(
    {"rope_type": st.sampled_from(["linear", "yarn", "llama3"])}, optional=dict.fromkeys(ROTARY_KEYS, VALUES)
)


@given(data=st.data())
def test_no_config_gives_anything_but_a_model_or_a_refusal(tiny_folder, data):
    keys = [*json.loads((tiny_folder / "config.json").read_text()), "head_dim", "rope_theta"]
    changes = st.dictionaries(st.sampled_from(keys), VALUES, max_size=2) | st.fixed_dictionaries(
        {"rope_scaling": ROTARY}
    )
    with contextlib.suppress(CheckpointError):
        assert LLM(tiny_folder, hf_overrides=data.draw(changes)).get_tokenizer().eos_token_id == tiny.END


@pytest.mark.parametrize(
    ("family", "settings"), [*((each, {}) for each in tiny.FAMILIES), ("gemma4_text", tiny.GEMMA4_WITH_EXPERTS)]
)
def test_no_familys_settings_give_anything_but_a_model_or_a_refusal(tmp_path, family, settings):
    net = tiny.network(family, **settings)
    paths = [tiny.save_folder(net, tmp_path)] + [
        tiny.save_gguf(net, tmp_path / "m.gguf") for _ in range(family != "opt")
    ]
    for checkpoint in map(open_checkpoint, paths):
        keys, ran = sorted(describe(checkpoint).keys_read), []
        for key, value in itertools.product(
            keys, [None, True, 0, 1, 3, -1, 1e308, 1e-320, 2**70, "x", [], [[1], {}], {"a": 1}]
        ):
            with contextlib.suppress(CheckpointError):
                model = describe(replace(checkpoint, settings={**checkpoint.settings, key: value}))
                if not (model.problems or model.spec in ran or audit(model.spec, model.checkpoint, ENCODINGS)):
                    ran.append(model.spec)
                    native = NativeModel(
                        model.spec, bind(model.spec, model.checkpoint), Machine(1), 1, StepLimits(1, 1, 1)
                    )
                    piece = Piece((5,), 0, ((0,),) * len(model.spec.cache_groups), 1, encoded=1)
                    assert native.run(Step((piece,), (replace(piece, outputs=0),))).shape == (1, tiny.VOCAB_SIZE)
