"""Pages that are traded with the native back end, and between devices."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from loadstone.backends.native import Machine, NativeModel
from loadstone.backends.torch import cache
from loadstone.backends.torch.plain import attention as plain
from loadstone.backends.torch.triton import attention as triton
from loadstone.model.regions import Region
from loadstone.model.spec import CacheGroup, CacheSlot
from loadstone.model.step import Piece, Step
from tests.backends.conftest import Bench
from tests.backends.test_attention import attention
from tests.gpu.attending import Scene, poisoned_pages
from tests.model.parts import LIMITS, Model

pytestmark = pytest.mark.parametrize("cache_type", ["float16", "int8"])

WHOLE = Region(0, range(1), range(2))


@pytest.mark.parametrize("kernels", [plain, triton], ids=["plain", "triton"])
@pytest.mark.parametrize("size", [24, 40, 128])
def test_either_back_end_goes_on_from_the_others_pages(place, rng, tmp_path, cache_type, size, kernels):
    scene = Scene(2, CacheGroup(1, 2, size, dtype=cache_type), size**-0.5).draw(rng, 45)
    sequence, bench = scene.sequences[0], Bench(tmp_path, Machine().instruction_set)
    out = attention(bench, sequence.queries, sequence.keys, sequence.values, dtype=cache_type)
    native_pages = bench._recorder._caches[0].reshape(32, 3, -1)[:, 1]  # It uses the middle layer of three.
    bench.run(out, range(44), pages=sequence.table)
    pages = poisoned_pages([scene.group], 2, place)
    pages.write(WHOLE, [0, 1], native_pages[:2])
    wanted = bench.run(out, range(44, 45), start=44, pages=sequence.table)
    tolerance = 1e-3 if cache_type == "int8" else 1e-5

    layer, last = pages.layer(CacheSlot(0, 0)), [(0, range(44, 45))]
    scene.remember(kernels, layer, last)
    np.testing.assert_allclose(scene.attend(kernels, layer, last, torch.float32), wanted, atol=tolerance)

    pages = poisoned_pages([scene.group], 2, place)
    scene.remember(kernels, pages.layer(CacheSlot(0, 0)), [(0, range(44))])
    native_pages[:2] = pages.read(WHOLE, [0, 1]).reshape(2, -1)
    np.testing.assert_allclose(bench.run(out, range(44, 45), start=44, pages=sequence.table), wanted, atol=tolerance)


def test_a_models_pages_come_back_as_they_went_in_any_regions(place, tiny_folder, cache_type):
    model = Model.at(tiny_folder)
    spec = model.spec.with_cache_type(cache_type)
    source, target = (NativeModel(spec, model.tensors, Machine(1), 4, LIMITS) for _ in range(2))
    source.run(Step((Piece(tuple(range(40)), 0, ((2, 0),), 1),)))
    (group,) = spec.cache_groups
    layers, heads = range(group.layers), range(group.kv_heads)
    pages = poisoned_pages([group], 5, place)
    with mock.patch.object(cache, "_BYTES_AT_ONCE", 1):
        for region in (Region(0, layers[:1], heads), Region(0, layers[1:], heads)):
            pages.write(region, [4, 1], source.export_pages(region, [2, 0]))
    for region in (Region(0, layers, heads[:1]), Region(0, layers, heads[1:])):
        np.testing.assert_array_equal(values := pages.read(region, (4, 1)), source.export_pages(region, [2, 0]))
        target.import_pages(region, [1, 3], values)
    got, wanted = (
        each.run(Step((Piece((7,), 40, (table,), 1),))) for each, table in [(target, (1, 3)), (source, (2, 0))]
    )
    np.testing.assert_array_equal(got, wanted)


def test_a_move_between_devices_changes_only_its_region(place, cache_type):
    group = CacheGroup(3, 4, 24, dtype=cache_type)
    source = poisoned_pages([group], 3, place)
    for layer in range(3):
        for part in filter(torch.is_tensor, source.layer(CacheSlot(0, layer)).parts):
            part.copy_(torch.randint(-100, 100, part.shape, generator=torch.Generator().manual_seed(layer)))
    held = Region(0, range(1, 3), range(2, 4))
    target = poisoned_pages([replace(group, layers=2, kv_heads=2)], 4, place, (held,))
    before, region = target.clone(), Region(0, range(2, 3), range(3, 4))

    values = source.read_on_device(region, [2, 0])
    assert values.shape == (target.bytes_on_device(region, 2),) == (2 * cache.page_bytes(group) // 12,)
    target.write_on_device(region, [1, 3], values)

    for wanted, given in zip(before.layer(CacheSlot(0, 1)).parts, source.layer(CacheSlot(0, 2)).parts, strict=True):
        if given is not None:
            assert not torch.equal(wanted[[1, 3], 1], given[[2, 0], 3]), "a clone has memory of its own"
            wanted[[1, 3], 1] = given[[2, 0], 3]
    for slot in (CacheSlot(0, 0), CacheSlot(0, 1)):
        torch.testing.assert_close(target.layer(slot).parts, before.layer(slot).parts, rtol=0, atol=0, equal_nan=True)


def test_pages_that_are_not_held_are_refused(place, cache_type):
    pages = poisoned_pages([CacheGroup(1, 2, 16, dtype=cache_type), CacheGroup(0, 2, 16)], 2, place)
    assert pages.read(Region(1, range(0), range(2)), [0]).size == 0
    for read, write in [(pages.read, pages.write), (pages.read_on_device, pages.write_on_device)]:
        values = read(WHOLE, [0])
        for region in (replace(WHOLE, group=2), replace(WHOLE, layers=range(2)), replace(WHOLE, kv_heads=range(1, 3))):
            with pytest.raises(ValueError, match="not held"):
                read(region, [0])
        for numbers, wrong in [([-1], values), ([2], values), ([0, 1], values), ([0], values > 0)]:
            with pytest.raises(ValueError):
                write(WHOLE, numbers, wrong)
