"""Models in parts against the same models whole, which other tests compare with transformers."""

import itertools
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.backends import native
from loadstone.backends.native.weights import Weights
from loadstone.checkpoint import open_adapter_alone
from loadstone.checkpoint.views import computed
from loadstone.errors import CheckpointError, SettingsError
from loadstone.model.cutting import cut
from loadstone.model.ranks import most_ranks
from loadstone.model.regions import Region, routes
from loadstone.model.share import Share, layer_count
from loadstone.model.spec import Experts, Gather, Linear, Norm, Source, Sum, Weight, parts_of
from loadstone.model.step import Piece, Step
from tests import blocks, tiny
from tests.checkpoint.adapters import save_adapter
from tests.checkpoint.quantised import exports
from tests.checkpoint.quantised.test_models import GPTQ, save
from tests.model.parts import FLOATS, LIMITS, LONE, PAGES, ROUNDED, Model, assert_close, logits, piece, step

_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
_PLAIN = ("qwen2", "mixtral", "gemma3_text", "gemma4_text", "qwen3_5_text", "gpt2", "t5")
VARIANTS = {family: (family, {}) for family in _PLAIN} | {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_hidden_layers": 4}),
    "phi3": ("phi3", {"original_max_position_embeddings": 40, "rope_parameters": _LONG}),
    "narrow_opt": ("opt", {"word_embed_proj_dim": 64, "do_layer_norm_before": False}),
    "flan": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3}),
}


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    @cache
    def model(name):
        family, options = VARIANTS[name]
        tiny.network(family, **options).save_pretrained(folder := tmp_path_factory.mktemp(name))
        return Model.at(folder)

    return model


def assert_cuts_hold(model, tolerance, ranks=(2, 3), changes=None):
    def answer(loaded):
        if changes:
            loaded.add_adapter(1, changes)
        return logits(loaded, model.spec, adapter=int(bool(changes)))

    expected, groups = answer(whole := model.whole()), len(model.spec.cache_groups)
    np.testing.assert_array_equal(answer(model.spread(range(1, layer_count(model.spec)))), expected)
    for count in ranks:
        with model.spread(ranks=count) as spread:
            assert_close(answer(spread), expected, tolerance)
            if tolerance == ROUNDED:
                lone = Step(tuple(Piece((23 * page,), 0, ((page,),) * groups, 1) for page in range(PAGES)))
                assert np.median(abs(spread.run(lone) - whole.run(lone)).max(axis=1)) < LONE * expected.std()


def joinings(model, ranks):
    """How the last product of each block is joined."""
    bodies = model.parts(ranks=ranks)[0][0].spec.bodies
    closing = (getattr(body, "output", None) or body.down for body in bodies if not isinstance(body, Experts))
    return [type(linear.joining) for linear in closing]


@pytest.mark.parametrize("name", VARIANTS)
def test_blocks_of_floats_end_in_a_sum(variant, name):
    ranks = min(3, most_ranks(variant(name).spec))
    assert_cuts_hold(variant(name), FLOATS, (ranks,))
    assert set(joinings(variant(name), ranks)) == {Sum}


@pytest.mark.parametrize("name", ["mixtral", "t5"])
def test_stages_and_chunks_change_no_bit_among_as_many_ranks(variant, name):
    spec = variant(name).spec
    with variant(name).spread(ranks=3) as one, variant(name).spread([1], 3) as other:
        other.run(step(spec, piece(spec, 0, 0, 37, 0)))
        got = other.run(step(spec, piece(spec, 0, 37, 40, 3)))
        np.testing.assert_array_equal(got, one.run(step(spec, piece(spec, 0, 0, 40, 3))))


@st.composite
def layouts(draw, spec):
    cuts = sorted(draw(st.sets(st.integers(1, layer_count(spec) - 1), max_size=2)))
    return cuts, [
        draw(st.sampled_from([1, 1, 2, min(3, most_ranks(spec)), most_ranks(spec)])) for _ in range(len(cuts) + 1)
    ]


@settings(max_examples=12)
@given(st.sampled_from(list(VARIANTS)), st.data())
def test_a_sequence_moves_between_any_two_cuts(variant, name, data):
    spec, whole = variant(name).spec, variant(name).whole()
    prompt, after = step(spec, piece(spec, 0, 0, 40)), step(spec, piece(spec, 0, 40, 43, outputs=3))
    whole.run(prompt)
    first, second = data.draw(layouts(spec)), data.draw(layouts(spec))
    with variant(name).spread(*first) as source, variant(name).spread(*second) as target:
        source.run(prompt)
        target.pull(source, [1, 0], [8, 7])
        got = target.run(step(spec, piece(spec, 0, 40, 43, outputs=3, first_page=7)))
    assert_close(got, whole.run(after), FLOATS if max(first[1] + second[1]) > 1 else 0)


def test_pages_that_a_part_does_not_hold_are_refused(variant):
    model = variant("llama")
    with model.spread([1], 2) as spread:
        part, loaded = spread.workers[3]
        own = Region(0, range(1, 4), range(1, 2))
        values = loaded.export_pages(own, [0])
        for region in (replace(own, group=1), replace(own, layers=range(3)), replace(own, kv_heads=range(1))):
            with pytest.raises(ValueError, match="not held"):
                loaded.import_pages(region, [0], values)
        for pages, wrong in [([-1], values), ([PAGES], values), ([0, 1], values), ([0], values.view(np.float16))]:
            with pytest.raises(ValueError):
                loaded.import_pages(own, pages, wrong)
    with pytest.raises(ValueError, match="one whole model"):
        routes(model.spec, [part.share], Share(range(4)))


def test_weights_that_are_recorded_again_need_no_file(tmp_path):
    tiny.network("t5").save_pretrained(tmp_path)
    model = Model.at(tmp_path)
    weights = Weights(model.tensors, native.Machine(1))
    expected = logits(Model(model.spec, weights).whole(), model.spec)
    (tmp_path / "model.safetensors").unlink()
    np.testing.assert_array_equal(logits(Model(model.spec, weights).whole(), model.spec), expected)


def test_a_stage_refuses_states_that_do_not_fit_its_step(variant):
    model = variant("llama")
    _, last = model.spread([1]).workers[1]
    for taken in ({}, {"hidden": np.zeros((1, 96), np.float32)}):
        with pytest.raises(ValueError, match=r"hidden states of shape \(3, 96\)"):
            last.run_stage(step(model.spec, piece(model.spec, 0, 0, 3)), taken)


@pytest.mark.parametrize(
    ("share", "message"),
    [
        (Share(range(4), 0, 7), "7 tensor-parallel ranks.*at most 6"),
        (Share(range(3, 5)), "layers 3 to 4.*model's 4"),
        (Share(range(2, 2)), "one or more"),
        (Share(range(4), 2, 2), "no rank 2"),
    ],
)
def test_a_share_that_the_model_lacks_is_refused(variant, share, message):
    with pytest.raises(SettingsError, match=message):
        cut(variant("llama").spec, variant("llama").tensors, share)


def test_a_stage_holds_its_own_layers_and_a_tied_table_at_each_end(variant):
    model = variant("llama")
    first, middle, last = (stage[0] for stage in model.parts([1, 2]))
    table = model.spec.embedding.table
    assert set(first.tensors) == {table, *parts_of(model.spec.layers[0], Weight)}
    assert set(middle.tensors) == set(parts_of(model.spec.layers[1], Weight))
    assert set(last.tensors) == {table, *parts_of((model.spec.layers[2:], model.spec.final_norm), Weight)}
    assert [each.spec.cache_groups[0].layers for each in (first, middle, last)] == [1, 1, 2]
    assert native.working_bytes(middle.spec, LIMITS) < native.working_bytes(last.spec, LIMITS)


def test_groups_keep_their_numbers_where_a_stage_has_none_of_their_layers(variant):
    def layers(name, cuts):
        return [[group.layers for group in stage[0].spec.cache_groups] for stage in variant(name).parts(cuts)]

    assert layers("gemma3_text", [1]) == [[1, 0], [0, 1]]
    assert layers("flan", [1, 3]) == [[0, 1], [1, 1], [2, 2]]  # The encoder needs one to work in.


def test_ranks_hold_each_value_of_a_matrix_once(variant):
    def values(part):
        return sum(tensor.nbytes for tensor in part.tensors.values() if len(tensor.shape) == 2)

    shares = list(map(values, variant("llama").parts(ranks=2)[0]))
    assert sum(shares) == values(variant("llama"))
    assert max(shares) < 0.6 * sum(shares)


def test_norms_over_all_heads(variant):
    model, rng = variant("qwen2"), np.random.default_rng(4)
    sizes = {"query_norm": 96, "key_norm": 32}
    weights = {name: Weight(Source(name), Source(name), (size,)) for name, size in sizes.items()}
    norms = {name: Norm(weight, 1e-6) for name, weight in weights.items()}
    layers = tuple((replace(mixer, body=replace(mixer.body, **norms)), rest) for mixer, rest in model.spec.layers)
    tensors = {each: computed("norm", each.shape, rng.uniform(0.5, 1.5, each.shape).copy) for each in weights.values()}
    assert_cuts_hold(Model(replace(model.spec, layers=layers), model.tensors | tensors), FLOATS, (2, 5))


def test_a_gguf_with_every_type(tmp_path):
    net = tiny.network("qwen3", num_hidden_layers=4, head_dim=128, **tiny.WIDE)
    encodings = itertools.cycle(blocks.GGUF_DECODABLE[::-1])
    model = Model.at(tiny.save_gguf(net, tmp_path / "model.gguf", lambda _: next(encodings)))
    assert_cuts_hold(model, ROUNDED)
    assert (set(joinings(model, 2)), set(joinings(model, 3))) == ({Sum}, {Sum, Gather})


SHUFFLED = partial(exports.gptq, group=64, shuffled=True)


@pytest.mark.parametrize(
    ("family", "options", "export", "joining"),
    [
        ("llama", GPTQ, SHUFFLED, Gather),
        ("phi3", GPTQ | {"desc_act": False}, partial(exports.gptq, group=64), Sum),
        ("qwen2", {"quant_method": "awq"}, exports.awq, Sum),
        ("qwen3_moe", {"quant_method": "fp8"}, partial(exports.float8, block=(128, 128)), Sum),
        (
            "gemma2",
            exports.compressed(num_bits=4, strategy="group", group_size=128),
            partial(exports.packed, symmetric=True),
            Gather,
        ),
    ],
)
def test_quantised_folders(tmp_path, family, options, export, joining):
    torch.manual_seed(5)
    save(tiny.network(family, vocab_size=304, **tiny.WIDE), tmp_path, options, export, ("_proj", "embed_tokens"))
    assert_cuts_hold(Model.at(tmp_path), ROUNDED)
    assert joinings(Model.at(tmp_path), 2)[0] is joining


def test_an_activation_order_that_the_settings_deny_is_never_cut(tmp_path):
    save(tiny.network(**tiny.WIDE), tmp_path, GPTQ | {"desc_act": False}, SHUFFLED, ("o_proj",))
    part = Model.at(tmp_path).parts(ranks=2)[0][1]
    with pytest.raises(CheckpointError, match=r"(?s)o_proj.*activation order.*desc_act"):
        Weights(part.tensors, native.Machine(1))


@pytest.mark.parametrize("shuffled", [False, True])
def test_experts_with_biases_are_cut_by_columns_or_else_shared_out_whole(tmp_path, shuffled):
    def export(shape):
        tensors, values = exports.gptq(shape, group=32, shuffled=shuffled)
        return tensors | {"bias": torch.randn(shape[0])}, values

    net = tiny.network("mixtral", num_local_experts=3, intermediate_size=256)
    save(net, tmp_path, GPTQ | {"group_size": 32, "desc_act": shuffled}, export, ("w1", "w2", "w3"))
    model = Model.at(tmp_path)
    assert_cuts_hold(model, ROUNDED, (2, 4))
    held = [len(part.spec.bodies[1].experts) for part in model.parts(ranks=4)[0]]
    assert held == ([1, 1, 1, 0] if shuffled else [3] * 4)


def test_a_cut_that_only_gathers_changes_no_bit(tmp_path):
    net = tiny.network(**tiny.WIDE | {"intermediate_size": 256})
    model = Model.at(tiny.save_gguf(net, tmp_path / "model.gguf", lambda _: "Q4_K"))
    assert set(joinings(model, 2)) == {Gather}
    assert_cuts_hold(model, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": "all-linear", "bias": "all", "use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("qwen2", {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens", "norm", "down_proj", "k_proj"]}),
        ("qwen3_5_text", {"target_modules": "all-linear"}),
        ("gemma4_text", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": r".*(c_attn|c_proj|c_fc|wpe|wte)"}),
        ("t5", {"target_modules": r"encoder\.embed_tokens|.*\.(k|o|wi)"}),
    ],
    ids=str,
)
def test_adapters_per_request_and_as_the_model(variant, tmp_path, name, options):
    model, (family, sizes) = variant(name), VARIANTS[name]
    base = next(iter(model.adapter_base.stored.values())).path.parent
    save_adapter(tiny.network(family, **sizes), tmp_path, base, False, **options)
    changes, problems = model.adapter_base.fit(open_adapter_alone(tmp_path))
    assert changes and not problems
    assert_cuts_hold(model, FLOATS, (min(3, most_ranks(model.spec)),), changes)
    assert_cuts_hold(Model.at(tmp_path), FLOATS, (2,))


def test_an_adapter_over_matrices_that_are_gathered(tmp_path):
    net = tiny.network(**tiny.WIDE)
    model = Model.at(tiny.save_gguf(net, tmp_path / "base.gguf", lambda _: "Q4_K"))
    save_adapter(net, tmp_path / "adapter", "", target_modules="all-linear")
    changes, _ = model.adapter_base.fit(open_adapter_alone(tmp_path / "adapter"))
    assert any(isinstance(site, Linear) for site in changes)
    assert joinings(model, 2)[:2] == [Gather, Sum]
    assert_cuts_hold(model, ROUNDED, (2,), changes)
