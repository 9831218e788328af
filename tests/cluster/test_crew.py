"""Workers give the answers of one process."""

import gc
import logging
import threading
from dataclasses import replace

import numpy as np
import pytest

from loadstone import CheckpointError, LoRARequest, StructuredOutputsParams
from loadstone.backends import native
from loadstone.cluster.driver import remote
from loadstone.cluster.lanes import WorkerLost
from loadstone.cluster.supply import delivery
from loadstone.cluster.worker import natively, pages, process, running
from loadstone.errors import SettingsError
from loadstone.model.cutting import cut
from tests import tiny
from tests.checkpoint.adapters import save_adapter
from tests.cluster.harness import ThreadHosts, node, wait_until
from tests.cluster.rig import PARAMS, Model, Rig, results

PROMPTS = [tiny.prompt(length) for length in (3, 40, 130, 64, 33)]
SCORING = replace(PARAMS, max_tokens=1, logprobs=None, prompt_logprobs=0)


@pytest.fixture(scope="module")
def model(tiny_folder):
    return Model(tiny_folder)


@pytest.fixture
def rig(model):
    with Rig(model) as rig:
        yield rig


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    kinds = {"target_modules": "all-linear"}, {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}
    folders = [tmp_path_factory.mktemp("adapter") for _ in kinds]
    for folder, options in zip(folders, kinds, strict=True):
        save_adapter(tiny.network("qwen2"), folder, "nowhere/never-opened", **options)
    return folders


@pytest.fixture
def loads(monkeypatch):
    """Grows whenever a worker reads its weights."""
    seen, real = [], natively.Weights
    monkeypatch.setattr(natively, "Weights", lambda *arguments: seen.append(None) or real(*arguments))
    return seen


def scores(llm, **options):
    scored = results(llm, PROMPTS, SCORING, **options)
    return np.array([it.logprob for prompt, _ in scored for place in prompt[1:] for it in place.values()])


def tokens(llm):
    found = results(llm, PROMPTS, replace(PARAMS, temperature=0, logprobs=0))
    pairs = [(token, row[token].logprob) for _, ((ids, rows),) in found for token, row in zip(ids, rows, strict=True)]
    return np.array(pairs)


def test_a_pipeline_gives_the_same_bits_with_every_kind_of_sampling(model, rig):
    kinds = [
        {"prompt_logprobs": 2, "n": 3, "repetition_penalty": 1.7, "frequency_penalty": 1.0},
        {"mirostat_mode": 2, "mirostat_tau": 3.0, "mirostat_eta": 0.9, "logprobs": None, "max_tokens": 12},
        {"structured_outputs": StructuredOutputsParams(regex="[a-f]{2}-[0-9]{2}"), "ignore_eos": False},
        {"allowed_token_ids": [65, 66, 67], "dry_multiplier": 5.0, "no_repeat_ngram_size": 3, "max_tokens": 20},
        {"logit_bias": {ord("a") - 33: 9.0, ord("b") - 33: 9.0}, "bad_words": ["ab"], "min_tokens": 4, "top_p": 0.9},
    ]
    params = [replace(PARAMS, **kind) for kind in kinds]
    assert results(rig.llm("a b"), PROMPTS, params) == results(model.plain, PROMPTS, params)
    assert [lane.depth for lane in rig.lanes()] == [2]


@pytest.mark.parametrize("stages", ["ab", "a bc", "abc ad"])
def test_ranks_agree_with_one_process(model, rig, stages):
    np.testing.assert_allclose(scores(rig.llm(stages)), scores(model.plain), atol=0.01)


@pytest.mark.parametrize(("prefill", "decode"), [(["a"], ["b c"]), (["a b", "c"], ["d", "a"])])
def test_split_prefill_gives_the_same_bits(model, rig, prefill, decode, monkeypatch):
    monkeypatch.setattr(pages, "_BYTES_AT_ONCE", 40_000)
    llm = rig.llm(*(rig.lane(it, "prefill") for it in prefill), *(rig.lane(it, "decode") for it in decode))
    assert results(llm, PROMPTS) == results(model.plain, PROMPTS)


@pytest.mark.parametrize(("prefill", "decode"), [("abc", "d a"), ("a bc", "bcd")])
def test_pages_pass_between_different_cuts(model, rig, prefill, decode):
    llm = rig.llm(rig.lane(prefill, "prefill"), rig.lane(decode, "decode"))
    np.testing.assert_allclose(tokens(llm), tokens(model.plain), atol=0.01)


@pytest.mark.parametrize(
    ("family", "stages", "cuts"),
    [
        ("t5", "a b c", [1, 3]),
        ("gpt_oss", "a b", None),
        ("gemma4_text", "a b c", [1, 3]),
        ("qwen3_5_text", "a b", [2]),
    ],
)
def test_encoders_windows_shared_keys_and_recurrent_states(family, stages, cuts, tmp_path):
    with Rig(model := Model(tiny.save_folder(tiny.network(family), tmp_path))) as rig:
        expected = results(model.plain, PROMPTS)
        assert results(rig.llm(rig.lane(stages, cuts=cuts)), PROMPTS) == expected
        assert results(rig.llm(rig.lane(stages, "prefill", cuts), rig.lane("c d", "decode")), PROMPTS) == expected
        apart = rig.llm(rig.lane("ab cd", "prefill"), rig.lane("ba", "decode"))
        np.testing.assert_allclose(tokens(apart), tokens(model.plain), atol=0.01)


def test_a_pull_holds_up_no_later_step(model, rig, monkeypatch):
    prefill, decode = (lane.executor for lane in rig.form(rig.lane("a", "prefill"), rig.lane("b c", "decode")))
    prefill.submit(model.step(40), []).result(60)
    may_send, export = threading.Event(), native.NativeModel.export_pages
    monkeypatch.setattr(native.NativeModel, "export_pages", lambda *given: may_send.wait() and export(*given))
    pulled = decode.pull(prefill, (((0, 5), (1, 6)),))
    assert decode.submit(model.step(), []).result(60) == []
    assert not pulled.done()
    may_send.set()
    assert pulled.result(60) is decode.pull(prefill, ((),)).result(60) is None


def test_workers_without_the_files_are_sent_weights_and_adapters(model, rig, adapters, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("stamp_of", "namesake"):
        monkeypatch.setattr(delivery, name, lambda path: None)
    choice = {"lora_request": LoRARequest("one", 1, adapters[0])}
    assert results(rig.llm("a b"), PROMPTS, **choice) == results(model.plain, PROMPTS, **choice)
    assert any(path.is_file() for path in tmp_path.rglob("*"))


def test_adapters_come_and_go_during_steps_and_outlast_a_formation(model, rig, adapters):
    llm, choices = rig.llm("a b"), [LoRARequest("it", number, adapters[number % 2]) for number in (2, 3)]
    long = replace(PARAMS, max_tokens=60)
    background = []
    (thread := threading.Thread(target=lambda: background.append(results(llm, PROMPTS[0], long)))).start()
    expected = results(model.plain, PROMPTS[:3], lora_request=[*choices, None])
    assert results(llm, PROMPTS[:3], lora_request=[*choices, None]) == expected
    thread.join()
    assert background == [results(model.plain, PROMPTS[0], long)]

    rig.form("c", "ab")
    np.testing.assert_allclose(*(scores(it, lora_request=choices[1]) for it in (llm, model.plain)), atol=0.01)

    def held():
        return [set(each.object._shift._runner._model._adapters) for each in rig.hosts.running()]

    assert held() == [{1, 2}] * 3
    tiny.settle(llm)
    llm._adapters = None
    wait_until(lambda: gc.collect(1) >= 0 and held() == [set()] * 3)


def test_an_adapter_that_one_worker_refuses_leaves_the_others_as_they_were(model, rig, adapters, monkeypatch):
    (lane,) = rig.form("a b")
    monkeypatch.setattr(running, "available_memory", [0, 1 << 40].pop)
    with pytest.raises(CheckpointError, match=r"the adapter on node [ab].*\n\n.*0 MB is available"):
        rig.crew.add_adapter(1, model.changes(adapters[0]))
    assert lane.executor.submit(model.step(), []).result(60) == []
    wait_until(lambda: not any(each.object._shift._runner._model._adapters for each in rig.hosts.running()))
    rig.form("a b")  # It would fail, were the adapter still wanted: the list above is used up.


def test_forming_again_keeps_unchanged_workers_with_their_weights(model, rig, loads):
    (old,) = rig.form("a bc")
    first, *_ = rig.hosts.running()
    assert results(rig.llm(rig.lane("a d", pages=17)), PROMPTS) == results(model.plain, PROMPTS)
    assert (len(loads), rig.hosts.running()[0], len(rig.hosts.running()), rig.losses) == (4, first, 2, [])
    assert isinstance(old.executor.submit(model.step(), []).exception(0), WorkerLost)


def test_progress_and_status(model, rig):
    told = []
    (lane,) = rig.form("a bc", progress=lambda *figures: told.append(figures))
    posts = [post for stage in rig.placement[0].stages for post in stage]
    sizes = [native.weight_bytes(cut(model.spec, model.audited.tensors, post.share).tensors) for post in posts]
    assert told[-1] == ("Loading", sum(sizes), sum(sizes))
    for future in [lane.executor.submit(model.step(), []) for _ in range(3)]:
        future.result(60)
    wait_until(lambda: [each.steps for each in rig.crew.status()] == [3, 3, 3])
    status = rig.crew.status()
    assert [(it.post, it.stage, it.weight_bytes) for it in status] == list(zip(posts, [0, 1, 1], sizes, strict=True))
    assert all(it.busy_seconds == pytest.approx(3 * it.step_seconds) and it.resident_bytes for it in status)


def test_another_version_is_refused_by_name(rig, loads, monkeypatch):
    monkeypatch.setattr(process, "version", lambda name: "0.0.1")
    with pytest.raises(SettingsError, match=r"node b failed. It has Loadstone 0.0.1, and the server has \d"):
        rig.form("b")
    assert (loads, rig.losses, rig.hosts.running()) == ([], [], [])


def test_other_weights_on_one_node_are_refused_before_any_worker_loads(model, loads, tmp_path):
    net = tiny.network("qwen2")
    net.model.layers[1].mlp.up_proj.weight[3, 3] += 1
    hosts = ThreadHosts("a", node("b", model=str(tiny.save_folder(net, tmp_path))))
    with Rig(model, hosts) as rig, pytest.raises(CheckpointError, match=r"(?s)on node b.*up_proj.*other values"):
        rig.form("a b")
    assert loads == []


@pytest.mark.parametrize(("error", "cause"), [(MemoryError, "refused memory"), (ConnectionAbortedError, "not be read")])
def test_a_lack_of_memory_or_a_lost_mount_names_the_node(rig, monkeypatch, error, cause):
    def refuse(*arguments):
        raise error

    monkeypatch.setattr(natively, "Weights", refuse)
    with pytest.raises(CheckpointError, match=f"(?s)on node c.*{cause}"):
        rig.form("c")


def test_unlike_instruction_sets_are_warned_of(rig, monkeypatch, caplog):
    rig.form("a b")
    assert not caplog.records
    introduce = remote.Worker.introduce
    monkeypatch.setattr(remote.Worker, "introduce", lambda self: (*introduce(self)[:3], "abacus"))
    rig.form("a c")
    assert [(each.levelno, "c: abacus" in each.getMessage()) for each in caplog.records] == [(logging.WARNING, True)]


def test_a_step_that_raises_is_no_loss(model, rig):
    """Or the engine would try it again for ever."""
    (lane,) = rig.form("a bc")
    error = lane.executor.submit(model.step(tokens=65), []).exception(60)
    assert type(error) is RuntimeError
    assert "larger than" in str(error)
    assert rig.losses == []
