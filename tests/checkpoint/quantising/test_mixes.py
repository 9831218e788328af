"""The expected types are those that llama.cpp's quantiser chose for models of these shapes."""

import pytest

from loadstone.checkpoint.quantising.mixes import Proportions, mixed_encodings

ROLES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_down")


def chosen(mix, layers, width=256, tied=False, experts=0, kv_heads=2):
    """The types for each role, layer by layer. A K type is given by its bits alone."""
    shapes = {f"blk.{i}.{role}.weight": (256, width) for i in range(layers) for role in ROLES}
    shapes |= {
        "token_embd.weight": (300, width),
        "output_norm.weight": (width,),
        "blk.0.ffn_gate_inp.weight": (8, width),
    }
    shapes |= {} if tied else {"output.weight": (300, width)}
    sizes = {"block_count": layers, "attention.head_count": 4, "attention.head_count_kv": kv_heads}
    metadata = {f"llama.{key}": value for key, value in (sizes | {"expert_count": experts}).items()}
    types = mixed_encodings(mix, shapes, Proportions.of_gguf(metadata | {"general.architecture": "llama"}))
    assert types["output_norm.weight"] == types["blk.0.ffn_gate_inp.weight"] == "F32"
    short = {name: kind[1] if kind.endswith("_K") else kind for name, kind in types.items()}
    by_role = {role: "".join(short[f"blk.{i}.{role}.weight"] for i in range(layers)) for role in ROLES}
    return by_role | {"table": short["token_embd.weight"], "head": short.get("output.weight")}


@pytest.mark.parametrize(
    ("mix", "values", "down", "output"),
    [
        ("Q6_K", "6" * 17, "6" * 17, "6"),
        ("Q5_K_M", "66556556556556666", "66556556556556666", "5"),
        ("Q5_K_S", "5" * 17, "5" * 17, "5"),
        ("Q4_K_M", "66446446446446666", "66446446446446666", "4"),
        ("Q4_K_S", "5555" + "4" * 13, "55" + "4" * 15, "4"),
        ("Q3_K_L", "5" * 17, "5" * 17, "5"),
        ("Q3_K_M", "55" + "4" * 15, "5" + "4" * 16, "4"),
        ("Q3_K_S", "3" * 17, "3" * 17, "3"),
        ("Q2_K", "3" * 17, "3" * 17, "3"),
    ],
)
def test_each_mix(mix, values, down, output):
    usual = {"attn_q": mix[1] * 17, "attn_k": mix[1] * 17, "table": mix[1], "head": "6"}
    assert chosen(mix, 17) == usual | {"attn_v": values, "ffn_down": down, "attn_output": output * 17}


@pytest.mark.parametrize(
    ("mix", "shape", "expected"),
    [
        ("Q4_K_M", {"tied": True}, {"table": "6"}),
        ("Q4_K_M", {"tied": True, "width": 96}, {"table": "Q8_0", "attn_q": "Q5_0Q5_0", "attn_v": "Q5_0Q8_0"}),
        ("Q3_K_L", {"width": 96}, {"attn_q": "Q4_0Q4_0", "attn_v": "Q5_1Q5_1"}),
        ("Q4_K_M", {"width": 100}, {"ffn_down": "F16F16"}),
        ("Q2_K", {"kv_heads": 1}, {"attn_v": "44"}),
        ("Q2_K", {"experts": 8}, {"attn_k": "Q8_0Q8_0", "attn_v": "Q8_0Q8_0", "attn_output": "55"}),
        ("Q3_K_L", {"experts": 8}, {"attn_output": "33"}),
        ("Q3_K_S", {"layers": 80}, {"attn_v": "5" * 80}),
    ],
)
def test_shapes_that_change_the_choice(mix, shape, expected):
    assert chosen(mix, **{"layers": 2} | shape).items() >= expected.items()


def test_the_tensors_of_recurrent_layers_shared_experts_and_layer_inputs():
    downs = {
        f"blk.{i}.ffn_down_{kind}.weight": "Q6_K" if i == 2 else "Q4_K" for i in range(3) for kind in ("exps", "shexp")
    }
    tables = dict.fromkeys(["token_embd.weight", "per_layer_token_embd.weight"], "Q6_K")
    whole = ["blk.0.ssm_conv1d.weight", "blk.0.ffn_up_exps.bias", "per_layer_model_proj.weight"]
    expected = downs | tables | dict.fromkeys(whole, "F32")
    assert mixed_encodings("Q4_K_M", dict.fromkeys(expected, (4, 256)), Proportions("gemma4", 3, 6, 2)) == expected
