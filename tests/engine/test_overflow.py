"""Models larger than their memory, whose weights are partly read from the file for each token."""

import contextlib
import functools
import itertools
import os
import shutil
from unittest import mock

import pytest

from loadstone import LLM, CheckpointError, SamplingParams
from loadstone.backends import native
from loadstone.diagnosis.checking import check, load_and_report
from loadstone.engine.budget import plan_within
from loadstone.engine.in_process import demand_of
from loadstone.engine.inspection import open_and_audit
from loadstone.engine.loading import load
from loadstone.engine.settings import EngineSettings
from loadstone.errors import GenerationError, SettingsError
from loadstone.progress import no_progress
from tests import tiny
from tests.checkpoint.adapters import choosing, save_adapter

DEEP = tiny.WIDE | {"num_hidden_layers": 8, "tie_word_embeddings": False}
SMALL = {"max_model_len": 96, "max_num_batched_tokens": 32, "threads": 2}
PARAMS = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=5)


def answers(llm, **options):
    results = llm.generate([tiny.prompt(length) for length in (70, 3, 33)], PARAMS, **options)
    return [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in results]


def budget(model, share, **settings):
    """In GB, with room for that share of the weights."""
    chosen = EngineSettings(model=model, **SMALL | settings)
    needs = demand_of(open_and_audit(chosen, no_progress), chosen).whole()
    return (needs.weights * share + needs.working + needs.cache(chosen.max_model_len)) / 1e9


def memory_of(model, **settings):
    report = check(EngineSettings(model=model, **SMALL | settings), no_progress, deep=False)
    assert not report.problems
    return report.memory


@pytest.fixture(scope="module")
def deep_net():
    return tiny.network("qwen2", **DEEP)


@pytest.fixture(scope="module")
def deep(deep_net, tmp_path_factory):
    return tiny.save_folder(deep_net, tmp_path_factory.mktemp("deep"), max_shard_size="6MB")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    types = [*tiny.COMMON_ENCODINGS[3:], "IQ2_XS", "IQ4_NL", "Q5_1", "F16"]
    path, in_turn = tmp_path_factory.mktemp("mixed") / "m.gguf", itertools.cycle(types)
    return tiny.save_gguf(tiny.network(**DEEP), path, functools.cache(lambda name: next(in_turn)))


def assert_the_same(model, share, **settings):
    gigabytes = budget(model, share, **settings)
    memory = memory_of(model, memory_gb=gigabytes, **settings)
    assert memory.weights_in_file > 0
    assert memory.weights + memory.working + memory.cache <= gigabytes * 1e9
    assert answers(LLM(model, memory_gb=gigabytes, **SMALL | settings)) == answers(LLM(model, **SMALL | settings))
    return memory


@pytest.mark.parametrize("share", [0.99, 0.7, 0.3])
def test_shards_give_the_same_bits(deep, share):
    assert_the_same(deep, share)


@pytest.mark.parametrize("instruction_set", native.machine.INSTRUCTION_SETS)
def test_quantised_types_give_the_same_bits(mixed, instruction_set, monkeypatch):
    monkeypatch.setenv("LOADSTONE_KERNELS", instruction_set)
    assert_the_same(mixed, 0.25)  # So that some matrix of each type stays in the file.


def test_a_pickle_with_fused_matrices(tmp_path):
    assert_the_same(tiny.save_pickle(tiny.network("phi3", **DEEP), tmp_path), 0.5)


def test_an_untied_embedding_goes_first_and_costs_a_row(deep):
    memory = memory_of(deep, memory_gb=budget(deep, 0.99))
    assert memory.read_per_token == 4 * DEEP["hidden_size"]


def test_only_the_chosen_experts_are_read(tmp_path):
    net = tiny.network("qwen3_moe", **DEEP | {"num_experts": 12, "num_hidden_layers": 4})
    path = tiny.save_gguf(net, tmp_path / "m.gguf")
    memory = assert_the_same(path, 0.7)
    assert memory.read_per_token == pytest.approx(memory.weights_in_file * 3 / 12, rel=0.1)
    assert_the_same(path, 0.25)  # Attention as well.


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_text", {}),
        ("qwen3_5_moe_text", {"num_experts": 12}),
        ("gemma4_text", {}),
        ("gemma4_text", tiny.GEMMA4_WITH_EXPERTS),
        ("gpt_oss", {"num_hidden_layers": 6, "head_dim": 64}),
        ("gpt_neox", {"num_hidden_layers": 4}),
    ],
)
def test_recurrent_layers_shared_keys_and_blocks_side_by_side(tmp_path, family, settings):
    net = tiny.network(family, **tiny.WIDE | settings)
    assert_the_same(tiny.save_gguf(net, tmp_path / "m.gguf"), 0.7)
    folder = tiny.save_folder(net, tmp_path / "folder")
    if family != "gpt_oss":
        assert_the_same(folder, 0.8)
        return
    with pytest.raises(CheckpointError, match="`loadstone convert` makes one"):  # Its experts are transposed.
        LLM(folder, memory_gb=budget(folder, 0.8), **SMALL)


def test_an_encoder_goes_before_its_decoder(tmp_path):
    folder = tiny.save_folder(tiny.network("t5", d_model=256, d_ff=512, num_layers=6), tmp_path)
    assert assert_the_same(folder, 0.8).read_per_token == 0
    assert assert_the_same(folder, 0.3).read_per_token > 0


def test_the_default_budget_is_what_is_available(deep, monkeypatch, caplog):
    expected = answers(LLM(deep, **SMALL))
    monkeypatch.setattr("loadstone.engine.budget._LEAST_LEFT_FREE", 0)
    monkeypatch.setattr("loadstone.engine.in_process.available_memory", lambda: int(budget(deep, 0.6) * 1e9))
    assert answers(LLM(deep, **SMALL)) == expected
    assert "is read from it for each token" in caplog.text


def test_a_file_system_without_direct_reads(mixed, monkeypatch):
    def refuse(*arguments):
        raise OSError(22, "Invalid argument")

    monkeypatch.setattr(os, "preadv", refuse)
    assert_the_same(mixed, 0.6)


@pytest.mark.parametrize("change", ["written", "truncated"])
def test_a_file_that_changes_stops_the_engine(mixed, tmp_path, change, caplog):
    path = shutil.copy2(mixed, tmp_path / "m.gguf")
    llm = LLM(path, memory_gb=budget(path, 0.6), **SMALL)
    answers(llm)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"other") if change == "written" else file.truncate()
    with pytest.raises(GenerationError, match=r"^The engine has stopped: \S+m\.gguf has changed since the model was"):
        answers(llm)
    assert "m.gguf has changed" in caplog.text and "Traceback" not in caplog.text


def test_a_file_that_is_replaced_goes_on_being_read(mixed, tmp_path):
    path = shutil.copy(mixed, tmp_path / "m.gguf")
    llm = LLM(path, memory_gb=budget(path, 0.6), **SMALL)
    expected = answers(llm)
    (tmp_path / "new").write_bytes(b"other")
    (tmp_path / "new").replace(path)
    assert answers(llm) == expected


@pytest.mark.parametrize("settings", [{}, {"quantization": "q8_0"}, {"memory_gb": 0.012}])
def test_a_file_that_is_replaced_while_it_loads_is_refused(deep_net, tmp_path, settings):
    folder = tiny.save_folder(deep_net, tmp_path / "model")
    other = shutil.copy(folder / "model.safetensors", tmp_path / "other")

    def replace_once(label, done, total):
        if label == "Loading" and other.exists():
            other.replace(folder / "model.safetensors")

    with pytest.raises(CheckpointError, match=r"model\.safetensors has changed since it was opened"):
        load(EngineSettings(model=folder, **SMALL | settings), replace_once)


def test_a_draft_that_is_replaced_while_it_loads_is_refused(deep, deep_net, tmp_path):
    draft = tiny.save_folder(deep_net, tmp_path)

    def touch(label, done, total):
        if label == "Loading":
            os.utime(draft / "model.safetensors", (0, 0))

    with pytest.raises(CheckpointError, match=r"In the draft model: .* has changed since it was opened"):
        load(EngineSettings(model=deep, speculative_config={"model": str(draft)}), touch)


@pytest.mark.parametrize("is_named", [True, False], ids=["in lora_modules", "on first use"])
def test_an_adapter_that_is_replaced_while_it_loads_is_refused(tiny_folder, tmp_path, monkeypatch, is_named):
    for name, targets in (("old", ["q_proj"]), ("new", "all-linear")):
        save_adapter(tiny.network("qwen2"), tmp_path / name, tiny_folder, target_modules=targets)
    add_adapter, file = native.NativeModel.add_adapter, "adapter_model.safetensors"

    def replacing(*arguments):
        (tmp_path / "new" / file).replace(tmp_path / "old" / file)
        add_adapter(*arguments)

    monkeypatch.setattr(native.NativeModel, "add_adapter", replacing)
    settings = {"lora_modules": {"chosen": tmp_path / "old"}} if is_named else {"enable_lora": True}
    with pytest.raises(CheckpointError, match=f"{file} has changed since it was opened"):
        answers(choosing(LLM(tiny_folder, **settings), tmp_path / "old"))


def test_a_file_that_is_replaced_while_workers_are_awaited_is_refused(deep_net, tmp_path, monkeypatch):
    folder, spread = tiny.save_folder(deep_net, tmp_path), mock.Mock()

    def replacing(*_):
        os.utime(folder / "model.safetensors", (0, 0))
        return spread

    monkeypatch.setattr("loadstone.engine.spreading.Spread", replacing)
    with pytest.raises(CheckpointError, match="has changed since it was opened"):
        LLM(folder, pipeline_parallel_size=2)
    spread.fleet.close.assert_called_once()


@pytest.mark.parametrize("use_dora", [False, True])
def test_only_dora_needs_the_base_file_again(tmp_path, use_dora):
    base = tiny.save_folder(tiny.network("qwen2"), tmp_path / "base")
    net = save_adapter(tiny.network("qwen2"), tmp_path / "adapter", base, target_modules=["q_proj"], use_dora=use_dora)
    llm = LLM(base, enable_lora=True)
    shutil.copy(base / "model.safetensors", tmp_path / "other").replace(base / "model.safetensors")
    refused = pytest.raises(CheckpointError, match="has changed since it was opened")
    with refused if use_dora else contextlib.nullcontext():
        assert tiny.worst_error(choosing(llm, tmp_path / "adapter"), net) < 0.05


def test_adapters_give_the_same_bits(deep, tmp_path):
    save_adapter(tiny.network("qwen2", **DEEP), tmp_path, deep, target_modules="all-linear")
    assert_the_same(tmp_path, 0.6)
    named = {"lora_modules": {"chosen": tmp_path}}
    whole, short = (LLM(deep, memory_gb=gb, **SMALL | named) for gb in (None, budget(deep, 0.6, **named)))
    assert answers(choosing(short, tmp_path)) == answers(choosing(whole, tmp_path)) != answers(whole)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_for_itself(mixed):
    llm = LLM(mixed, memory_gb=budget(mixed, 0.6), **SMALL)
    expected = answers(llm)
    if (child := os.fork()) == 0:
        try:
            os._exit(answers(llm) != expected)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert answers(llm) == expected


def test_too_small_a_budget_is_refused_with_the_numbers(deep):
    with pytest.raises(CheckpointError, match=r"memory_gb allows 0\.5 MB\. That is with 1\d\.\d MB more left in"):
        LLM(deep, memory_gb=0.0005)


def test_a_cache_of_less_than_a_page_is_not_blamed_on_the_budget(deep):
    with pytest.raises(SettingsError, match="kv_cache_memory_bytes is 1, but a page"):
        LLM(deep, memory_gb=budget(deep, 0.99), kv_cache_memory_bytes=1, **SMALL)


def test_transposed_matrices_stay_in_memory(tmp_path):
    folder = tiny.save_folder(tiny.network("gpt2", num_hidden_layers=8), tmp_path)
    with pytest.raises(CheckpointError, match="cannot stay in the file"):
        LLM(folder, memory_gb=budget(folder, 0.3), **SMALL)


def test_workers_have_no_budget(deep):
    with pytest.raises(SettingsError, match="memory_gb is for a model in one process"):
        LLM(deep, memory_gb=1, pipeline_parallel_size=2)


def test_steps_shrink_as_check_says(deep):
    settings = EngineSettings(model=deep, memory_gb=budget(deep, 0.6), max_model_len=96)
    checked = check(settings, no_progress, deep=False)
    assert "a step has at most 32 tokens" in "".join(checked.notes)
    assert load_and_report(settings, no_progress)[1].memory == checked.memory
    assert answers(LLM(deep, memory_gb=settings.memory_gb, max_model_len=96)) == answers(LLM(deep, **SMALL))


@pytest.mark.parametrize("share", [0.6, 0.98, 1.01, 1.05, 1.2, 1.5])
def test_the_default_leaves_memory_free_even_if_the_model_just_fits(deep, monkeypatch, share):
    free, available = 4 << 20, int(budget(deep, share) * 1e9)
    monkeypatch.setattr("loadstone.engine.budget._LEAST_LEFT_FREE", free)
    settings = EngineSettings(model=deep, **SMALL)
    plan = plan_within(demand_of(open_and_audit(settings, no_progress), settings), available)
    cache = plan.needs.cache(plan.capacity.max_model_len, plan.capacity.pages)
    assert plan.needs.weights + plan.needs.working + cache <= available - free
