"""A kernel that is wrong, or does not compile, on the card at hand gives way to its twin."""

from dataclasses import fields, replace
from unittest import mock

import pytest

from loadstone.backends.torch.checking import Examiner
from loadstone.backends.torch.kernels import Kernels, kernels_of
from loadstone.backends.torch.recurrent import Parts
from tests import tiny
from tests.gpu.engines import EXACT, load

PLAIN = kernels_of("plain")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    net = tiny.network("qwen3_5_moe_text")
    return net, tiny.save_folder(net, tmp_path_factory.mktemp("model"))


def load_with(folder, settings=None, **kernels):
    with mock.patch("loadstone.backends.torch.weights.kernels_of", return_value=replace(PLAIN, **kernels)):
        return load(folder, "triton", **settings or {})


def replaced(caplog):
    return [record.args[0] for record in caplog.records if record.name.endswith("checking")]


@pytest.mark.parametrize("family", ["t5", "gemma2", "opt"])
@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"kv_cache_dtype": "int8", "gpu_layers": 1}], ids=str)
def test_sound_kernels_are_kept(tmp_path, family, settings, caplog):
    attend = mock.Mock(wraps=PLAIN.attend)
    load_with(tiny.save_folder(tiny.network(family), tmp_path), settings | {"enforce_eager": True}, attend=attend)
    assert attend.called and not replaced(caplog)


def test_matrices_of_one_size_are_checked_in_each_encoding(tmp_path, caplog):
    net = tiny.network("llama", **tiny.WIDE)
    path = tiny.save_gguf(net, tmp_path / "m.gguf", lambda name: "IQ4_NL" if "blk.1." in name else "Q4_0")

    def faulty(x, matrix, *others):
        return PLAIN.multiply(x, matrix, *others) * (1 if matrix.levels is None else 2)

    load_with(path, multiply=faulty)
    assert replaced(caplog) == ["multiply"]


def test_a_shared_experts_score_near_zero_raises_no_alarm(model, caplog):
    weights = load(model[1], dtype="float16")._engine.lanes[0].executor._model._weights
    matrix = next(each.matrix for group in weights.products.values() for each in group if each.matrix.rows == 1)
    row, examiner = matrix.data.float(), Examiner(kernels_of("triton"), weights.device)
    x = row.roll(1)
    examiner.kernels.multiply(x - row * (x @ row.T / (row @ row.T) - 1e-4), matrix)
    assert not replaced(caplog)


@pytest.mark.parametrize("name", [field.name for field in fields(Kernels)])
def test_one_wrong_row_in_one_size_of_step(model, name, caplog):
    def faulty(first, *others):
        if name == "remember":
            return PLAIN.remember(first, others[0].roll(1, 1) if len(first) == 4 else others[0], *others[1:])
        result = getattr(PLAIN, name)(first, *others)
        if len(result) == 4:
            result[3] *= 1.1
        return result

    llm = load_with(model[1], **{name: faulty})
    assert replaced(caplog) == [name]
    assert tiny.worst_error(llm, model[0], length=4) < EXACT


@pytest.mark.parametrize("part", Parts._fields)
def test_right_readings_do_not_excuse_a_wrong_page(model, part, caplog):
    def faulty(*arguments):
        readings = PLAIN.recur(*arguments)
        getattr(arguments[-2].parts, part).mul_(1.1)
        return readings

    load_with(model[1], {"max_num_seqs": 1}, recur=faulty)
    assert replaced(caplog) == ["recur"]


def test_a_kernel_that_raises(model, caplog):
    llm = load_with(model[1], attend=mock.Mock(side_effect=RuntimeError("at 3:4\nout of resource: shared memory")))
    assert "'attend' is replaced by plain torch, which is slower: out of resource: shared memory" in caplog.text
    assert tiny.worst_error(llm, model[0], length=40) < EXACT
