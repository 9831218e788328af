import copy

import pytest
import transformers

from loadstone.checkpoint.overrides import override_config

LINEAR, OTHER = {"rope_type": "linear", "factor": 8.0}, {"rope_type": "linear", "factor": 2.0}
PLAIN = {"rope_type": "default"}


def by_layer_type(scaling=LINEAR, base=500.0, sliding_base=70.0):
    return {"full_attention": scaling | {"rope_theta": base}, "sliding_attention": PLAIN | {"rope_theta": sliding_base}}


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    "saved",
    [{"rope_parameters": by_layer_type()}, {"rope_scaling": LINEAR, "rope_theta": 500.0, "rope_local_base_freq": 70.0}],
    ids=["newer", "older"],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"hidden_size": 64}, by_layer_type()),
        ({"rope_theta": 90.0}, by_layer_type(base=90.0)),
        ({"rope_scaling": None}, by_layer_type(PLAIN)),
        ({"rope_scaling": OTHER}, by_layer_type(OTHER)),
        ({"rope_parameters": OTHER | {"rope_theta": 90.0}}, by_layer_type(OTHER, 90.0)),
        ({"rope_local_base_freq": 30.0}, by_layer_type(sliding_base=30.0)),
        ({"rope_parameters": {"full_attention": OTHER}}, by_layer_type(OTHER)),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 30.0}}}, by_layer_type(sliding_base=30.0)),
    ],
    ids=str,
)
def test_transformers_reads_a_rotary_override_as_meant(saved, overrides, expected, is_wrapped):
    config = copy.deepcopy({"text_config": saved} if is_wrapped else saved)
    merged = override_config(config, overrides)
    assert config == ({"text_config": saved} if is_wrapped else saved)
    read = transformers.Gemma3TextConfig(**copy.deepcopy(merged["text_config"] if is_wrapped else merged))
    assert read.rope_parameters == expected


def test_overrides_reach_a_wrapped_text_model():
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "head_dim": 8, "vocab_size": 9}}
    merged = override_config(config, {"model_type": "other", "sliding_window": 4, "text_config": {"head_dim": 16}})
    assert merged["text_config"] == {"model_type": "gemma3_text", "head_dim": 16, "vocab_size": 9, "sliding_window": 4}
