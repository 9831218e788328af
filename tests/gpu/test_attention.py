"""Both flavours against float64, over keys and values that are rounded as the cache's format says."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from loadstone.backends.torch.plain import attention as plain
from loadstone.backends.torch.triton import attention as triton
from loadstone.model.spec import CacheGroup, CacheSlot
from tests.backends.test_attention_int8 import as_stored
from tests.gpu.attending import Scene, poisoned_pages, reach_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy, on meeting NaN.

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 6e-3}
both_caches = pytest.mark.parametrize("cache_type", ["float16", "int8"])


def results(scene, spans, place, dtype):
    """Of a step with these spans, after one that stored all that comes before them."""
    for kernels in (plain, triton):
        cache = scene.new_cache(place)
        if scene.group.of_encoder:
            scene.remember(kernels, cache, [(n, range(len(scene.sequences[n].keys))) for n, _ in spans])
        else:
            if earlier := [(n, range(span.start)) for n, span in spans if span.start]:
                scene.remember(plain, cache, earlier)
            scene.remember(kernels, cache, spans)
        yield scene.attend(kernels, cache, spans, dtype)


def check(scene, spans, place, dtype, tolerance=0):
    coded = scene.group.dtype == "int8"
    wanted = scene.expected(spans, as_stored if coded else lambda x, _: x.astype(np.float16).astype(np.float64))
    tolerance = max(tolerance, TOLERANCES[dtype], 4e-3 * coded)  # A code may be rounded the other way.
    for got in results(scene, spans, place, dtype):
        assert (np.abs(got - wanted) <= tolerance * np.abs(wanted).max(1, keepdims=True)).all()


def check_shape(place, dtype, rng, heads, group):
    scene = Scene(heads, group, group.head_size**-0.5).draw(rng, 45, 70)
    check(scene, [(0, range(36, 45)), (1, range(69, 70))], place, dtype)


@both_caches
def test_each_precision(place, dtype, rng, cache_type):
    check_shape(place, dtype, rng, 7, CacheGroup(1, 1, 128, dtype=cache_type))


@pytest.mark.parametrize(
    ("heads", "group"),
    [
        (2, CacheGroup(1, 2, 80)),
        (20, CacheGroup(1, 1, 24)),
        (2, CacheGroup(1, 1, 256)),
        (1, CacheGroup(1, 1, 512)),
        (3, CacheGroup(1, 1, 90, dtype="int8")),
    ],
)
def test_heads_of_any_shape(place, rng, heads, group):
    check_shape(place, torch.float16, rng, heads, group)


@pytest.mark.parametrize("seed", range(12))
def test_mixed_steps(place, seed):
    rng = np.random.default_rng(seed)
    window, of_encoder = [(None, False), (int(rng.choice([1, 20, 64, 130])), False), (None, True)][seed % 3]
    group = CacheGroup(1, 2, 16, window, of_encoder, "int8" if seed % 4 == 3 else "float16")
    scene = Scene(4, group, soft_cap=1.5 if seed % 5 == 1 else None)
    scene.biases = rng.normal(0, 1, (4, 41)) if seed in (2, 4, 11) else None
    scene.sinks = np.array([2.0, -300, 300, 4]) if seed in (0, 1, 3) else None
    counts = rng.permutation([1, rng.integers(1, 4), rng.integers(9, 20), rng.integers(20, 80)]).tolist()
    starts = rng.choice([0, 31, 32, 63, 100, 150], 4).tolist()
    scene.draw(rng, *(start + count + int(rng.integers(3)) for start, count in zip(starts, counts, strict=True)))
    spans = [(n, range(start, start + count)) for n, (start, count) in enumerate(zip(starts, counts, strict=True))]
    check(scene, spans, place, torch.float32 if seed in (0, 4, 7) else torch.float16)


@pytest.mark.parametrize("window", [None, 200])
def test_a_prompt_of_several_tiles(place, rng, window):
    scene = Scene(1, CacheGroup(1, 1, 16, window)).draw(rng, 430)
    with mock.patch.object(plain, "_FLOATS_AT_ONCE", 10_000):
        check(scene, [(0, range(5, 430))], place, torch.float16)


def test_more_runs_than_are_searched_at_once(place, rng):
    scene = Scene(1, CacheGroup(1, 1, 16)).draw(rng, 140, *[9] * 128, 135)
    check(scene, [(n, range(len(each.keys))) for n, each in enumerate(scene.sequences)], place, torch.float16)


@pytest.mark.parametrize(("processors", "window", "others"), [(132, None, 1), (132, 333, 1), (1, None, 3)])
def test_contexts_in_splits(place, rng, processors, window, others):
    """Where one split for each row would fill the GPU, a long row still takes more."""
    scene = Scene(2, CacheGroup(1, 1, 16, window), scale=1.0).draw(rng, 1300, 3)
    with mock.patch.object(triton, "_processors", lambda _: processors):
        check(scene, [(0, range(1299, 1300)), (1, range(others))], place, torch.float16)


@pytest.mark.parametrize("window", [None, 40])
def test_a_graphs_longest_changes_nothing(place, rng, window):
    scene, spans = Scene(2, CacheGroup(1, 1, 16, window)).draw(rng, 70, 2), [(0, range(69, 70)), (1, range(1, 2))]
    cache = scene.new_cache(place)
    scene.remember(plain, cache, [(0, range(40)), (1, range(2))])
    scene.remember(plain, cache, [(0, range(40, 70))])
    for kernels in (plain, triton):
        tight, loose = (scene.attend(kernels, cache, spans, torch.float32, longest) for longest in (70, 5000))
        np.testing.assert_allclose(loose, tight, atol=1e-6, equal_nan=False)


@both_caches
@pytest.mark.parametrize(("part", "value"), [("keys", -np.inf), ("values", np.inf), ("values", np.nan)])
def test_what_the_cache_cannot_hold_spoils_just_the_rows_that_see_it(place, rng, cache_type, part, value):
    scene = Scene(1, CacheGroup(1, 1, 16, window=5, dtype=cache_type), soft_cap=5.0).draw(rng, 14, 14)
    for sequence in scene.sequences:
        getattr(sequence, part)[3, 0, 7] = value
    for got in results(scene, [(0, range(14)), (1, range(7, 9))], place, torch.float16):
        positions = np.array([*range(14), 7, 8])
        assert np.isnan(got[(positions >= 3) & (positions < 8)]).all()
        assert np.isfinite(got[(positions < 3) | (positions >= 8)]).all()


@pytest.mark.parametrize("part", ["keys", "values"])
def test_a_number_beyond_float16_is_not_taken_for_its_largest(place, rng, part):
    scene = Scene(1, CacheGroup(1, 1, 16), soft_cap=5.0).draw(rng, 2)
    getattr(scene.sequences[0], part)[0, 0, 0] = 7e4
    assert all(np.isnan(got).all() for got in results(scene, [(0, range(1, 2))], place, torch.float16))


@pytest.mark.parametrize("factor", [1e-12, 1e9])
def test_queries_beyond_float16(place, dtype, rng, factor):
    scene = Scene(2, CacheGroup(1, 1, 16), scale=0.25 / factor).draw(rng, 40, 40)
    for sequence in scene.sequences:
        sequence.queries *= factor
    check(scene, [(0, range(30, 40)), (1, range(39, 40))], place, dtype)


@pytest.mark.parametrize(("cache_type", "biases"), [("float16", (300, 400)), ("int8", (4, 30_000))])
def test_scores_in_the_tens_of_thousands(place, dtype, rng, cache_type, biases):
    """As in Qwen2's first layer, whose biases add much the same to every score."""
    scene = Scene(2, CacheGroup(1, 1, 32, dtype=cache_type), scale=0.25).draw(rng, 40, 40)
    for sequence in scene.sequences:
        sequence.queries[..., 3], sequence.keys[..., 3] = biases
    check(scene, [(0, range(30, 40)), (1, range(39, 40))], place, dtype, tolerance=0.02)


@pytest.mark.parametrize("factor", [0, 1e-20, 1e20])
def test_coded_values_of_any_size_beside_others(place, rng, factor):
    scene = Scene(1, CacheGroup(1, 1, 16, dtype="int8")).draw(rng, 40)
    scene.sequences[0].values[:35] *= factor
    check(scene, [(0, range(28, 40))], place, torch.float16)


@both_caches
def test_a_step_without_rows(place, cache_type):
    cache = poisoned_pages([CacheGroup(1, 2, 24, dtype=cache_type)], 1, place).layer(CacheSlot(0, 0))
    nothing, reach = torch.empty(0, 48, device=place), reach_of([], place)
    for kernels in (plain, triton):
        kernels.remember(nothing, nothing, cache, reach)
        assert kernels.attend(nothing, cache, reach, 1.0, None, None, None, torch.float16).shape == (0, 48)


class Largest(TorchDispatchMode):
    """Of the tensors that are made."""

    bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if not (function.is_view or function._schema.is_mutable):
            self.bytes = max(self.bytes, result.nbytes)
        return result


@both_caches
@pytest.mark.parametrize("count", [1, 16])
def test_plain_reads_no_values_on_the_host_and_bounds_its_temporaries(cache_type, count):
    """The meta device has no values to read."""
    cache = poisoned_pages([CacheGroup(1, 2, 128, dtype=cache_type)], 4096, "meta").layer(CacheSlot(0, 0))
    reach = reach_of([(131_072 - count, count, range(4096), None)], "meta")
    queries, keys, biases = (torch.empty(shape, device="meta") for shape in [(count, 1024), (count, 256), (8, 9)])
    with Largest() as largest:
        plain.remember(keys, keys, cache, reach)
        plain.attend(queries, cache, reach, 1.0, None, 30.0, biases, torch.float16)
    assert 0 < largest.bytes <= 32 << 20
