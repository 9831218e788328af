"""Every family in every format gives transformers' log-probabilities. These are the cells of docs/models.md."""

import re
from pathlib import Path

import pytest
import transformers

from loadstone import LLM
from loadstone.families.registry import FAMILIES
from tests import tiny

EXACT, QUANTISED = 0.02, 0.25


def as_safetensors(net, folder):
    return tiny.save_folder(net, folder, max_shard_size="150KB")


def as_gguf(net, folder):
    return tiny.save_gguf(net, folder / "model.gguf")


def as_quantised_gguf(net, folder):
    return tiny.save_gguf(net, folder / "model.gguf", lambda name: "Q8_0" if "attn" in name else "Q5_0")


COLUMNS = {
    "safetensors": (as_safetensors, EXACT),
    "PyTorch": (tiny.save_pickle, EXACT),
    "GGUF": (as_gguf, EXACT),
    "quantised GGUF": (as_quantised_gguf, QUANTISED),
}


def marked_cells():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    table = re.search(r"^\| family .*?\n\n", page, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    heading, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table)
    return [
        (row[1].split("`")[1], column)
        for row in rows
        for column, cell in zip(heading, row, strict=True)
        if cell == "yes"
    ]


@pytest.mark.parametrize(("family", "column"), marked_cells())
def test_each_marked_cell(tmp_path, family, column):
    save, tolerance = COLUMNS[column]
    # 8-bit activations can tip a near tie between experts, which in a random model changes everything.
    sizes = tiny.FAMILIES[family] if tolerance == QUANTISED else {}
    all_experts = sizes.get("num_experts") or sizes.get("num_local_experts")
    if tolerance == QUANTISED and "linear_key_head_dim" in sizes:
        tolerance *= 3  # The norm of a small reading magnifies the rounding, in llama.cpp as much as here.
    net = tiny.network(family, **({"num_experts_per_tok": all_experts} if all_experts else {}))
    assert tiny.worst_error(LLM(save(net, tmp_path)), net) < tolerance


def test_every_family_is_in_the_table():
    assert {family for family, _ in marked_cells()} | tiny.WRAPPERS.keys() == {family.model_type for family in FAMILIES}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_setting_that_equals_transformers_default_may_be_left_out(tmp_path, family):
    usual = transformers.AutoConfig.for_model(family).to_dict()
    given = {key: usual[key] for key in tiny.FAMILIES[family].keys() & {"head_dim", "query_pre_attn_scalar", "d_kv"}}
    given |= {key: usual[key] for key in usual if key.endswith(("softcapping", "per_tok", "topk_prob"))}
    net = tiny.network(family, **given | ({"num_experts": 8} if "num_experts" in tiny.FAMILIES[family] else {}))
    same = [key for key, value in net.config.to_dict().items() if key != "model_type" and usual.get(key, ...) == value]
    tiny.edit_json(tiny.save_folder(net, tmp_path) / "config.json", drop=same)
    assert tiny.worst_error(LLM(tmp_path), net) < EXACT
