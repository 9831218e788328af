"""Placement on GPUs that do not exist. The model has 28 layers, and 0.9 GB of weights."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.backends import native
from loadstone.backends.torch import cache, memory
from loadstone.backends.torch.device import Device
from loadstone.cluster.devices.finding import device_sought
from loadstone.cluster.hosts import Chip
from loadstone.cluster.placement import posts_of
from loadstone.cluster.placing.placer import Offer
from loadstone.cluster.placing.probe import blank
from loadstone.cluster.placing.speeds import rated
from loadstone.cluster.settings import DeviceSettings
from loadstone.cluster.wire.wiring import wire
from loadstone.engine.arranging import Arranger
from loadstone.engine.demand import GPU_MARGIN, Demand
from loadstone.errors import CheckpointError, SettingsError
from loadstone.model.cutting import cut
from loadstone.model.share import Share
from loadstone.model.step import pages_for
from tests.cluster.harness import node
from tests.cluster.stand_ins import GB, cluster, demand, model, offer

LAYERS = 28
SPLIT = {"prefill_workers": 1, "decode_workers": 1}
SMALL = (GPU_MARGIN + 0.75 * GB) / 0.9 / GB
"""Holds the head and about half of the layers."""


def machine(name, *sizes, speed=1, dtype="bfloat16", **options):
    own = offer(name, **options)

    def gpu(index, size):
        chip = Chip(f"cuda:{index}", "Card", dtype, "NCCL 2.28", f"{name}{index}", int(size * GB))
        return Offer(replace(own.node, chip=chip), chip.memory, rated(1, speed * 900e9, speed * 50e12))

    return [own, *(gpu(*each) for each in enumerate(sizes))]


def arranger(**given):
    return Arranger(demand(LAYERS, **given), cluster(**given))


def seats(placement):
    return [[" + ".join(post.node.label for post in stage) for stage in lane.stages] for lane in placement]


def layers(placement):
    return [len(stage[0].share.layers) for stage in placement[0].stages]


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [
        ({"tensor_parallel_size": 2}, [["a cuda:0 + a cuda:1"]]),
        ({"pipeline_parallel_size": 2}, [["a cuda:0", "a cuda:1"]]),
        ({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, [["a cuda:0 + a cuda:1", "a cuda:2 + a cuda:3"]]),
        (SPLIT | {"decode_tensor_parallel_size": 2}, [["a cuda:2"], ["a cuda:0 + a cuda:1"]]),
    ],
)
def test_each_worker_on_one_machine_has_a_gpu_of_its_own(sizes, wanted):
    arranged = arranger(**sizes).first(machine("a", 24, 24, 24, 24, memory=1))
    assert seats(arranged.placement) == wanted and arranged.context == 32768


@pytest.mark.parametrize(
    "offers", [[offer("a", 1.8), offer("b", 1.8)], machine("a", 3.3, 3.3)], ids=["on CPUs", "on GPUs"]
)
def test_a_context_that_was_not_chosen_leaves_room_for_recurrent_states(offers):
    def first(context=None):
        hybrid = Demand("qwen", *model(8, is_recurrent=True), demand(1, max_model_len=context).settings)
        return Arranger(hybrid, cluster(pipeline_parallel_size=2)).first(offers)

    shortened = first()
    assert shortened.shortage and shortened.placement[0].pages[0] == 16
    longer = first(shortened.context + 4096)
    assert longer.context == shortened.context + 4096 and longer.placement[0].pages[0] < 16


def test_ranks_stay_on_one_machine_and_one_kind_and_avoid_a_busy_gpu():
    made = arranger(tensor_parallel_size=2)
    assert seats(made.first(machine("a", 24, speed=2) + machine("b", 24, 24)).placement) == [["b cuda:0 + b cuda:1"]]
    offers = machine("a", 24) + machine("b", 24, dtype="float16") + machine("c", 24)
    assert seats(made.first(offers).placement) == [["a cuda:0 + c cuda:0"]]
    offers = machine("a", 24, 24, 24)
    offers[1] = replace(offers[1], memory=5 * GB)
    assert seats(made.first(offers).placement) == [["a cuda:1 + a cuda:2"]]


def test_layers_follow_speed_and_then_memory():
    made = arranger(pipeline_parallel_size=2, max_model_len=1024)
    fast, slow = layers(made.first(machine("a", 24, speed=3) + machine("b", 24)).placement)
    assert fast >= 3 * slow
    assert layers(made.first(machine("a", SMALL, speed=3) + machine("b", 24)).placement)[0] < fast


def test_cpus_get_only_what_the_gpus_cannot_hold():
    others = [offer("b", speed=3), offer("c")]
    assert seats(arranger().first(machine("a", 24) + others).placement) == [["a cuda:0"]]
    arranged = arranger().first(machine("a", SMALL) + others)
    assert seats(arranged.placement) == [["b", "a cuda:0"]] and arranged.context == 4096
    on_cpu, on_gpu = layers(arranged.placement)
    [gpu], one_more = arranged.placement[0].stages[1], Share(range(on_cpu - 1, LAYERS))
    needs = demand(LAYERS).on(gpu.node.chip).needs(one_more)
    assert on_gpu > 5 and needs.weights + needs.working + needs.cache(4096) > 0.9 * SMALL * GB
    assert layers(arranger(pipeline_parallel_size=2).first(machine("a", 24) + others).placement) == [1, 27]
    assert seats(arranger(tensor_parallel_size=2).first(machine("a", SMALL - 0.4, SMALL - 0.4)).placement) == [
        ["a", "a cuda:0 + a cuda:1"]
    ]


def test_a_long_context_drives_layers_off_the_gpu_only_if_it_was_asked_for():
    offers = machine("a", SMALL + 0.9)
    arranged = arranger().first(offers)
    assert seats(arranged.placement) == [["a cuda:0"]] and 4096 < arranged.context < 32768
    assert "gpu_memory_utilization is 0.9" in arranged.shortage
    assert seats(arranger(max_model_len=32768).first(offers).placement) == [["a", "a cuda:0"]]


def test_cpu_offload_gb_is_a_ceiling():
    assert seats(arranger(cpu_offload_gb=80).first(machine("a", 24)).placement) == [["a cuda:0"]]
    with pytest.raises(CheckpointError, match=r"leave [\d.]+ MB of weights to CPUs, but cpu_offload_gb lets only 0\.1"):
        arranger(cpu_offload_gb=0.1).first(machine("a", SMALL))


def test_the_cache_follows_gpu_memory_utilization():
    def cache_bytes(share):
        [lane] = arranger(gpu_memory_utilization=share).first(machine("a", 20)).placement
        return lane.pages[0] * demand(LAYERS).whole().page

    assert cache_bytes(0.8) - cache_bytes(0.5) == pytest.approx(6 * GB, rel=0.001)


@pytest.mark.parametrize(
    "sizes", [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 3}, SPLIT | {"decode_workers": 2}]
)
def test_too_few_gpus_are_refused_with_the_numbers(sizes):
    with pytest.raises(SettingsError, match=r"make 3 workers.* 2 can be used: a cuda:0 \(Card\).*--device cpu"):
        arranger(**sizes).first(machine("a", 24, 24))


def test_a_gpu_that_two_nodes_see_counts_once_and_a_full_one_is_named():
    here = machine("a", 24, is_local=True)
    guest = [replace(each, node=replace(each.node, id="guest", name="guest", is_local=False)) for each in here]
    with pytest.raises(SettingsError, match="1 can be used: guest cuda:0"):
        arranger(tensor_parallel_size=2).first(here + guest)
    with pytest.raises(
        CheckpointError, match=r"a cuda:0 needs .* but 790\.\d MB is available: 1\.00 GB of its 1\.00 GB"
    ):
        arranger(device="cuda").first(machine("a", 1))
    assert seats(arranger().first(machine("a", 1) + machine("b")).placement) == [["a", "b"]]


def test_a_topology_names_devices_and_its_stages_may_share_one(tmp_path):
    def placed(text, offers, **sizes):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.yml").write_text(text)
        return arranger(topology=path, **sizes).first(offers).placement

    offers = machine("here", 24, is_local=True) + machine("b", 24, 24) + machine("c", 24) + machine("d")
    text = """
        b: {layers: [model.layers.2-3], device: "cuda:1"}
        c: {layers: [model.layers.4-5], device: cpu}
        d: {layers: [model.layers.6-7]}
    """
    assert seats(placed(text, offers)) == [["here cuda:0", "b cuda:1", "c", "d", "here cuda:0"]]
    whole = "b: {layers: [model.layers.0-27]}"
    assert seats(placed(whole, offers, tensor_parallel_size=2)) == [["b cuda:0 + b cuda:1"]]
    pairs = [
        [each.paired for each in wire(model(LAYERS)[0], placed(whole.replace("b", name), offers, **SPLIT))]
        for name in "bcd"
    ]
    assert pairs == [[{1}, {0}], [set(), set()], [set(), set()]]
    for text, sizes, fault in [
        (whole, {"tensor_parallel_size": 3}, "each of the 3 ranks .* b has 2"),
        ("d: {layers: [model.layers.1], device: cuda}", {}, "d is to use cuda, but the GPUs that it can use are none"),
        ("d: {layers: [], device: tpu}", {}, "The device of d must be auto, cpu"),
    ]:
        with pytest.raises(SettingsError, match=fault):
            placed(text, offers, **sizes)


def test_work_moves_to_another_gpu_before_a_cpu_and_returns_to_a_gpu():
    made, spare = arranger(tensor_parallel_size=2), [offer("cpu", memory=500)]
    first = made.first(machine("a", 24, 24) + machine("b", 16, 16) + spare).placement
    assert seats(made.moved(first, machine("b", 16, 16) + spare)) == [["b cuda:0 + b cuda:1"]]
    assert seats(made.moved(first, machine("c", 16) + spare)) == [["c cuda:0"]]
    assert seats(last := made.moved(first, spare)) == [["cpu + cpu"]]
    assert seats(made.improved(last, machine("c", 16) + spare)) == [["c cuda:0"]]


MACHINES = st.lists(
    st.tuples(st.lists(st.sampled_from([1, SMALL, 8]), max_size=3), st.sampled_from(["float16", "bfloat16"])),
    min_size=1,
    max_size=4,
)
SIZES = {"pipeline_parallel_size": st.just(2), "tensor_parallel_size": st.just(2), "decode_workers": st.just(1)}


@settings(max_examples=20)
@given(MACHINES, st.fixed_dictionaries({}, optional=SIZES))
def test_any_placement_fits_as_torch_counts_and_shares_no_gpu_before_and_after_losses(machines, sizes):
    left = [machine(f"n{n}", *gpus, dtype=dtype) for n, (gpus, dtype) in enumerate(machines)]
    made, device = arranger(max_model_len=2048, **sizes), Device(torch.device("cuda"), torch.float16)
    try:
        placement = made.first([it for each in left for it in each]).placement
    except (SettingsError, CheckpointError) as error:
        assert "can be used" in str(error) or " is available" in str(error)
        return
    while placement:
        assert set(Counter(post.node for post in posts_of(placement) if post.node.gpu).values()) <= {1}
        for lane in placement:
            assert [n for stage in lane.stages for n in stage[0].share.layers] == list(range(LAYERS))
            assert lane.pages[0] >= pages_for(2048)
            assert all(len({post.node.gpu and post.node.gpu.dtype for post in stage}) == 1 for stage in lane.stages)
            for post in (post for post in posts_of((lane,)) if post.node.gpu):
                part = cut(*model(LAYERS), post.share)
                taken = memory.weight_bytes(part.spec, part.tensors, device)
                taken += memory.working_bytes(part.spec, made.demand.limits, device)
                assert taken + lane.pages[0] * cache.page_bytes(part.spec.cache_groups[0]) <= 0.9 * post.node.gpu.memory
        left.pop(0)
        placement = made.moved(placement, [it for each in left for it in each])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_server_counts_weights_and_pages_without_torch_as_torch_does(dtype):
    spec, device = model(1)[0], Device(torch.device("cpu"), getattr(torch, dtype))
    for encoding in native.ENCODINGS:
        tensors = {weight: blank(weight, encoding) for weight in spec.weights}
        counted = Demand("qwen", spec, tensors, demand(1).settings).on(Chip("cpu", "", dtype, "Gloo")).whole()
        assert 0.93 < counted.weights / memory.weight_bytes(spec, tensors, device) < 1.05, encoding
    assert counted.page == cache.page_bytes(spec.cache_groups[0])


@pytest.mark.parametrize(
    ("options", "asked", "sought"),
    [
        ({"is_local": True}, "auto", "cpu"),  # Which has no card.
        ({"is_local": True}, "cuda:1", "cuda:1"),
        ({}, "cuda:1", "auto"),
        ({"device": "cuda:2"}, "auto", "cuda:2"),
        ({"device": "cuda:2"}, "cpu", "cpu"),
        ({"device": "cpu"}, "cuda", "cpu"),
        ({"free_gpus": 0}, "auto", "cpu"),
    ],
)
def test_where_a_node_looks_for_gpus(options, asked, sought):
    assert device_sought(node("a", **options), DeviceSettings(device=asked)) == sought
