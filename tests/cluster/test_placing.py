"""Placements of a model of real size on nodes that do not exist."""

import itertools
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.backends import native
from loadstone.cluster.placement import nodes_of, posts_of
from loadstone.cluster.placing.dividing import divided, run_totals
from loadstone.engine.demand import PROCESS_BYTES
from loadstone.errors import CheckpointError, SettingsError
from loadstone.model.cutting import cut
from loadstone.model.share import Share
from loadstone.model.step import pages_for
from tests.cluster.stand_ins import GB, arranger, cluster, demand, model, offer, sketch

A, B, C, D = offer("a", is_local=True), offer("b"), offer("c"), offer("d")
SPLIT = {"prefill_workers": 1, "decode_workers": 1}


def placed(offers, **given):
    return arranger(**given).first(offers).placement


def seats(placement):
    return [[names for names, _ in lane] for lane in sketch(placement)]


@pytest.fixture
def topology(tmp_path):
    def write(text):
        (path := tmp_path / "topology.yml").write_text(text.replace("L", "model.layers."))
        return path

    return write


@settings(max_examples=60)
@given(st.integers(1, 7), st.integers(1, 4), st.randoms(use_true_random=False))
def test_no_cut_has_a_cheaper_dearest_stage(layers, stages, random):
    costs = [run_totals([random.choice([1, 2, 5, 9]) for _ in range(layers)]) for _ in range(stages)]
    costs = [np.where(cost > random.choice([4, 12, 99]), np.inf, cost) for cost in costs]

    def dearest(ends):
        return max(cost[run] for cost, run in zip(costs, itertools.pairwise(ends), strict=True))

    cuts = itertools.combinations(range(1, layers), stages - 1)
    best, runs = min((dearest((0, *each, layers)) for each in cuts), default=np.inf), divided(costs)
    assert (dearest((0, *(run.stop for run in runs))) if runs else np.inf) == best


def test_the_head_counts_where_there_is_decoding_to_do():
    # The head has as many weights as five layers.
    sizes = {"prefill_pipeline_parallel_size": 2, "decode_pipeline_parallel_size": 2}
    assert sketch(placed([A, B, C, D], **sizes)) == [[("a", 14), ("b", 14)], [("c", 17), ("d", 11)]]
    assert sketch(placed([offer("a", cores=2)], pipeline_parallel_size=2)) == [[("a", 16), ("a", 12)]]


def test_layers_go_by_speed_and_a_node_that_would_hold_all_up_gets_none():
    assert sketch(placed([offer("fast", speed=3), B, offer("snail", speed=0.01)])) == [[("b", 8), ("fast", 20)]]


def test_a_fast_node_gets_only_what_it_can_hold():
    [[slow, fast]] = sketch(placed([offer("fast", 0.7, speed=9), B], max_model_len=2048))
    assert fast[0] == "fast" and 2 < fast[1] < 12 and slow == ("b", 28 - fast[1])


@pytest.mark.parametrize(
    ("nodes", "given", "expected"),
    [
        (3, {}, [["a", "b", "c"]]),
        (3, {"pipeline_parallel_size": 2}, [["a", "b"]]),
        (1, {"tensor_parallel_size": 2}, [["a+a"]]),
        (4, {"tensor_parallel_size": 2}, [["a+b"]]),
        (2, {"tensor_parallel_size": 4}, [["a+a+b+b"]]),
        (3, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, [["a+a", "b+b"]]),
        (3, {"decode_tensor_parallel_size": 2}, [["a"], ["b+c"]]),
        (2, SPLIT | {"pipeline_parallel_size": 2}, [["a", "a"], ["b", "b"]]),
    ],
)
def test_workers_spread_out_and_ranks_stay_together_when_nodes_are_few(nodes, given, expected):
    assert seats(placed([A, B, C, D][:nodes], layers=12, **given)) == expected


def test_workers_share_their_nodes_cores_unless_told_their_threads():
    def threads(cores, **given):
        return [post.threads for post in posts_of(placed([offer("a", cores=cores)], pipeline_parallel_size=3, **given))]

    assert (threads(8), threads(2), threads(8, threads=5)) == ([2, 3, 3], [1, 1, 1], [5, 5, 5])
    assert threads(2, threads=5) == [2, 2, 2]


def test_ranks_alone_get_more_stages_only_if_they_need_them():
    small = [offer(name, 0.58) for name in "abcd"]
    assert seats(placed(small, tensor_parallel_size=2, max_model_len=64)) == [["a+b", "c+d"]]


def test_the_context_is_the_longest_that_fits_unless_it_was_chosen():
    offers = [offer("a", 1), offer("b", 1)]
    arranged = arranger().first(offers)
    assert 4096 < arranged.context < 32768 and "a needs" in arranged.shortage
    assert arranged.plan.available == 2 * GB and arranged.plan.needs.weights > GB
    assert arranger(max_model_len=arranged.context).first(offers).shortage is None
    with pytest.raises(SettingsError, match=f"Set max_model_len to {arranged.context} or less"):
        placed(offers, max_model_len=arranged.context + 1)


def test_the_caches_budget_is_for_all_workers_of_a_node():
    given = {"kv_cache_memory_bytes": 100 * native.page_bytes(model(28)[0].cache_groups[0]), "max_model_len": 64}
    assert [lane.pages for lane in placed([A], pipeline_parallel_size=2, **given)] == [(100,)]
    assert [lane.pages for lane in placed([A], **SPLIT, **given)] == [(50,), (50,)]
    assert [lane.pages for lane in placed([A, B], **SPLIT, **given)] == [(100,), (100,)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, r"a needs 5\d\d.\d MB of memory for weights.* but 500.0 MB is available(.|\n)*b needs"),
        ({"kv_cache_memory_bytes": 1000}, "but kv_cache_memory_bytes is 1000"),
    ],
)
def test_a_model_that_does_not_fit_says_what_is_needed_where(given, message):
    with pytest.raises(CheckpointError, match=message):
        placed([offer("a", 0.5), offer("b", 0.5)], **given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"pipeline_parallel_size": 29}, "pipeline_parallel_size of at most 28"),
        ({"decode_tensor_parallel_size": 13}, "tensor_parallel_size of at most 12"),
        ({"max_model_len": 40000}, "made for 32768 tokens"),
        ({"prefill_workers": 256, "pipeline_parallel_size": 4}, "1028 workers"),
    ],
)
def test_sizes_that_no_nodes_could_serve_are_refused_without_any(given, message):
    with pytest.raises(SettingsError, match=message):
        arranger(**given)


def test_a_topology_fixes_the_stages_of_every_copy_and_rank(topology):
    path = topology("B: {layers: [L0-3, L20-27]}\nelse: {host: 'c.local:1', layers: [L4-9]}\nspare: {layers: []}")
    assert sketch(placed([A, B, C, D], topology=path)) == [[("b", 4), ("c", 6), ("a", 10), ("b", 8)]]
    both = placed([A, B, C], topology=path, tensor_parallel_size=2, **SPLIT)
    assert seats(both) == [["b+b", "c+c", "a+a", "b+b"]] * 2


def test_a_topology_may_give_roles_or_only_machines(topology):
    path = topology("b: {role: prefill, layers: [L0-27]}\nc: {role: decode, layers: [L0-9]}")
    assert sketch(placed([A, B, C], topology=path, **SPLIT)) == [[("b", 28)], [("c", 10), ("a", 18)]]
    assert seats(placed([A, B, C, D], topology=topology("b: {layers: []}\nd: {layers: []}"))) == [["a", "b", "d"]]
    assert seats(placed([A, B], topology=topology(""))) == [["a"]]


@pytest.mark.parametrize(
    ("text", "offers", "given", "message"),
    [
        ("x: {layers: [L0]}\ny: {layers: [L1]}", [A, B], {}, r"x is not in the cluster, whose nodes are a .*\n  y is"),
        ("x: {host: 127.0.0.1, layers: [L0]}", [A, B], {}, "x is not in the cluster"),
        ("b: {layers: [L0]}", [B], {}, "not a node of this cluster"),
        ("b: {layers: [L0]}", [], {"pipeline_parallel_size": 3}, "It makes 2 stages"),
        ("b: {role: decode, layers: [L0]}", [], {}, "It gives a role to b"),
        ("b: {layers: [L0-26]}", [A, offer("b", 0.6)], {}, "b needs .*\n.*fewer layers in the topology"),
    ],
)
def test_a_topology_that_cannot_be_followed_is_refused_by_name(topology, text, offers, given, message):
    with pytest.raises((SettingsError, CheckpointError), match=message):
        placed(offers, topology=topology(text), **given)


def after_losing(names, offers, **given):
    made = arranger(**{"max_model_len": 2048} | given)
    before = made.first(offers).placement
    return before, made.moved(before, [each for each in offers if each.node.name not in names])


def test_a_spare_node_takes_over_and_nothing_else_moves():
    before, after = after_losing("a", [A, B, C], pipeline_parallel_size=2)
    assert seats(after) == [["c", "b"]] and after[0].stages[1] == before[0].stages[1]


@pytest.mark.parametrize(
    ("nodes", "given", "expected", "roles"),
    [
        (3, {}, [["a", "c"]], ["both"]),
        (2, {"tensor_parallel_size": 2}, [["a+a"]], ["both"]),
        (2, SPLIT, [["a"]], ["both"]),
        (3, {"decode_workers": 2}, [["a"], ["c"]], ["prefill", "decode"]),
        (4, SPLIT | {"pipeline_parallel_size": 2}, [["a"], ["c", "d"]], ["prefill", "decode"]),
    ],
)
def test_without_a_spare_the_others_close_up(nodes, given, expected, roles):
    _, after = after_losing("b", [A, B, C, D][:nodes], layers=12, **given)
    assert seats(after) == expected and [lane.role for lane in after] == roles


def test_ranks_are_given_up_last_and_the_context_never():
    assert seats(after_losing("b", [offer("a", 1.3), B], tensor_parallel_size=2)[1]) == [["a"]]
    assert after_losing("b", [offer("a", 1.3), B], max_model_len=32768)[1] is None


def test_only_more_nodes_or_the_topology_are_worth_a_move(topology):
    pair, pinned = arranger(pipeline_parallel_size=2), arranger(topology=topology("b: {layers: [L0-3]}"))
    on_spare = pair.moved(pair.first([A, B, C]).placement, [B, C])
    assert pair.improved(on_spare, [A, B, C]) is None
    assert seats(pair.improved(pair.moved(on_spare, [C]), [A, C])) == [["a", "c"]]
    asked = pinned.first([A, B]).placement
    assert sketch(alone := pinned.moved(asked, [A, C])) == [[("a", 28)]]
    assert pinned.improved(alone, [A, C]) is None and pinned.improved(asked, [A, B, C]) is None
    assert pinned.improved(alone, [A, B]) == asked


LAYERS = 6


@cache
def part_of(share):
    return cut(*model(LAYERS), share)


def require_sound(placement, offers, context, limits):
    """Every layer once, and on each node no more than it has, counted from the workers' real parts."""
    taken = defaultdict(int)
    assert {lane.role for lane in placement} in ({"both"}, {"prefill", "decode"})
    for lane in placement:
        assert [layer for stage in lane.stages for layer in stage[0].share.layers] == list(range(LAYERS))
        assert lane.pages[0] >= pages_for(context)
        for stage in lane.stages:
            shares = [(post.share.layers, post.share.rank, post.share.ranks) for post in stage]
            assert shares == [(stage[0].share.layers, rank, len(stage)) for rank in range(len(stage))]
            for post in stage:
                part = part_of(post.share)
                taken[post.node] += native.weight_bytes(part.tensors) + native.working_bytes(part.spec, limits)
                taken[post.node] += PROCESS_BYTES + lane.pages[0] * native.page_bytes(part.spec.cache_groups[0])
    memory = {each.node: each.memory for each in offers}
    assert all(count <= memory[node] for node, count in taken.items())


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_no_worker_needs_more_than_is_counted_for_it(ranks):
    # The ranks take turns at the larger share, so a rank's layers differ in shape.
    whole = demand(LAYERS)
    for rank, (first, end) in itertools.product(range(ranks), itertools.combinations(range(LAYERS + 1), 2)):
        part, needs = part_of(share := Share(range(first, end), rank, ranks)), whole.needs(share)
        assert needs.weights == native.weight_bytes(part.tensors)
        assert needs.working >= PROCESS_BYTES + native.working_bytes(part.spec, whole.limits)
        assert whole.taken(rank, ranks, 0)[0, first, end] == needs.weights + needs.working + 1


MACHINES = st.lists(
    st.tuples(st.sampled_from([0.4, 0.5, 0.8, 2, 8]), st.sampled_from([0.2, 1, 3])), min_size=1, max_size=5
)
SIZES = {
    "pipeline_parallel_size": st.integers(1, 3),
    "tensor_parallel_size": st.integers(1, 3),
    "prefill_workers": st.integers(1, 2),
    "decode_pipeline_parallel_size": st.integers(1, 3),
    "kv_cache_memory_bytes": st.just(30_000_000),
}


@settings(max_examples=30)
@given(MACHINES, st.fixed_dictionaries({}, optional=SIZES), st.randoms(use_true_random=False))
def test_any_placement_is_whole_and_fits_before_and_after_losses(machines, given, random):
    offers, made = [offer(f"n{n}", *machine) for n, machine in enumerate(machines)], arranger(LAYERS, **given)
    try:
        arranged = made.first(offers)
    except CheckpointError as error:
        assert error.problems and all(" needs " in problem.cause for problem in error.problems)
        assert sum(memory for memory, _ in machines) < 12 or "kv_cache_memory_bytes" in given
        return
    placement, left = arranged.placement, list(offers)
    for side in cluster(**given).sides:
        lanes = [lane for lane in placement if lane.role == side.role]
        assert len(lanes) == side.lanes
        assert all(len(lane.stages[0]) == side.ranks and side.stages in (None, len(lane.stages)) for lane in lanes)
    while placement:
        require_sound(last := placement, left, arranged.context, made.demand.limits)
        assert made.moved(placement, left) == placement
        left.remove(random.choice(left))
        placement = made.moved(placement, left)
    assert "kv_cache_memory_bytes" in given or all(each.memory < 2 * GB for each in left)
    if better := made.improved(last, offers):
        require_sound(better, offers, arranged.context, made.demand.limits)
        assert len(nodes_of(better)) > len(nodes_of(last)) and made.improved(better, offers) is None
