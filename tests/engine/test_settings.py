import pickle
from dataclasses import replace

import numpy as np
import psutil
import pytest

from loadstone import LLM, LoadstoneError, SamplingParams
from loadstone.engine.capacity import Capacity, Needs, Window, plan_capacity
from loadstone.engine.defaults import model_defaults
from loadstone.engine.settings import EngineSettings
from tests import tiny
from tests.checkpoint.quantised.test_models import GPTQ, IN_ORDER, save

GB = 1 << 30


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_model_length": 5}, "Did you mean max_model_len"),
        ({"max_model_len": 1025}, "1024 or less"),
        ({"max_model_len": "2k"}, "whole number"),
        ({"max_model_len": 512, "kv_cache_memory_bytes": 20_000}, "64 or less"),
        ({"kv_cache_memory_bytes": 10}, "kv_cache_memory_bytes"),
        ({"kv_cache_memory_bytes": 1 << 60}, "kv_cache_memory_bytes"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size"),
        ({"quantization": "awq"}, "quantization"),
        ({"quantization": "gguf"}, "not quantised"),
        ({"threads": 0}, "threads"),
        ({"kv_cache_dtype": 8}, "kv_cache_dtype"),
        ({"memory_gb": 0}, "memory_gb"),
        ({"load_format": "dummy"}, "load_format"),
        ({"override_generation_config": {"do_sample": "no"}}, "do_sample"),
        ({"override_generation_config": {"num_beams": 4}}, "num_beams"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused(tiny_folder, settings, words):
    with pytest.raises(LoadstoneError, match=words):
        LLM(tiny_folder, **settings)


def test_vllms_settings_without_effect_are_reported(tiny_folder, caplog):
    given = {"dtype": "half", "trust_remote_code": True, "enforce_eager": True, "gpu_memory_utilization": 0.9}
    LLM(tiny_folder, **given, gpu_layers=9, cpu_offload_gb=80)
    named = sorted(message.split(" has no effect")[0] for message in caplog.messages)
    assert named == sorted([*given, "gpu_layers", "cpu_offload_gb"])
    caplog.clear()
    EngineSettings(model="m", **given, gpu_layers=9).log_those_without_effect(on_torch=True)
    EngineSettings(model="m", gpu_layers=0).log_those_without_effect()
    assert [message.split()[0] for message in caplog.messages] == ["trust_remote_code"]


def test_a_gpu_gets_larger_steps_only_where_their_size_is_not_given():
    def sizes(settings):
        larger = pickle.loads(pickle.dumps(replace(settings, threads=1))).for_gpu()
        return [(getattr(larger, name), larger.is_given(name)) for name in ("max_num_batched_tokens", "max_num_seqs")]

    usual = EngineSettings.from_keywords(model="m", max_num_seqs=None)
    assert sizes(usual) == [(4096, False), (256, False)]
    assert sizes(EngineSettings(model="m", max_num_batched_tokens=512)) == [(512, True), (256, False)]
    assert sizes(replace(usual, max_num_seqs=64)) == [(4096, False), (64, True)]


def test_no_gpu_memory_is_refused_only_for_a_gpu():
    settings = EngineSettings(model="m", gpu_memory_utilization=0)
    with pytest.raises(LoadstoneError, match="leaves the GPU no memory"):
        settings.for_gpu()


def test_vllms_defaults_none_and_numpy_values_are_taken_quietly(tiny_folder, caplog):
    usual = {"swap_space": 4, "disable_log_stats": True, "kv_cache_dtype": "auto", "tokenizer_mode": "auto"}
    odd = {"enforce_eager": None, "max_num_batched_tokens": np.int32(1 << 17), "max_num_seqs": np.uint8(200)}
    params = SamplingParams(temperature=0, max_tokens=np.uint8(5), structured_outputs=None)
    results = [LLM(tiny_folder, **given).generate("a", params.clone())[0].outputs for given in (usual, odd, {})]
    assert results[0] == results[1] == results[2]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("overrides", "temperature"), [({}, 0), ({"do_sample": True}, 0.6), ({"temperature": 0.3}, 0.3)]
)
def test_overriding_a_model_that_does_not_sample(overrides, temperature):
    settings = EngineSettings(model="m", override_generation_config=overrides)
    assert model_defaults({"do_sample": False, "temperature": 0.6}, settings).sampling == {"temperature": temperature}


def test_another_models_tokenizer(tiny_folder, tmp_path):
    tiny.save_folder(tiny.network(), tmp_path).joinpath("tokenizer.json").unlink()
    assert LLM(tmp_path, tokenizer=tiny_folder).get_tokenizer().encode("th") == [tiny.TOKENS.index("th")]


@pytest.mark.parametrize(
    ("context", "available", "expected"),
    [
        (1024, 100 * GB, Capacity(4096, 1024)),  # The usual 4 GiB.
        (1 << 18, 100 * GB, Capacity(8192, 1 << 18)),  # One whole context.
        (1 << 18, 7 * GB, Capacity(4096, 1 << 17)),  # What fits.
    ],
)
def test_the_size_of_the_cache(context, available, expected, caplog):
    needs = Needs(weights=GB, working=GB, page=1 << 20, context_length=context, context_limit=context)
    assert plan_capacity("m", needs, available, EngineSettings(model="m")) == expected
    assert bool(caplog.messages) == (expected.max_model_len < context)


@pytest.mark.parametrize(
    ("megabytes", "chosen", "context", "states"),
    [(97, None, 32, 1), (2240, None, 1280 * 32, 10), (2240, 1856 * 32, 1856 * 32, 4), (9000, None, 7464 * 32, 16)],
)
def test_a_context_that_was_not_chosen_leaves_room_for_recurrent_states(megabytes, chosen, context, states):
    recurrent = Window(96 << 20, most_pages=4, spacing=16)
    needs = Needs(GB, GB, 97 << 20, context_length=1 << 18, context_limit=1 << 18, windows=(recurrent,))
    settings = EngineSettings(model="m", kv_cache_memory_bytes=megabytes << 20, max_model_len=chosen)
    capacity = plan_capacity("m", needs, 100 * GB, settings)
    assert (capacity.max_model_len, capacity.pages_in_group(recurrent)) == (context, states)
    assert needs.cache(context, capacity.pages) <= megabytes << 20


def test_the_cache_takes_memory_only_as_it_is_used(tiny_folder):
    before = psutil.Process().memory_info()
    llm = LLM(tiny_folder, kv_cache_memory_bytes=GB)
    llm.generate("a", SamplingParams(max_tokens=40))
    assert psutil.Process().memory_info().rss - before.rss < GB / 10


@pytest.mark.parametrize(
    ("stored", "agreeing", "others"),
    [("gptq", ["gptq", "gptq_marlin", "GPTQ"], ["awq", "awq_marlin", "gguf"]), ("gguf", ["gguf"], ["gptq"])],
)
def test_quantization_must_agree_with_the_checkpoint(tmp_path, stored, agreeing, others):
    net = tiny.network(**tiny.WIDE)
    model = tiny.save_gguf(net, tmp_path / "m.gguf") if stored == "gguf" else tmp_path
    if stored == "gptq":
        save(net, tmp_path, GPTQ, IN_ORDER, ("o_proj",))
    for name in agreeing:
        assert LLM(model, quantization=name, load_format="pt").generate("a")
    for name in others:
        with pytest.raises(LoadstoneError, match=f"{name}, but .* stored as {stored}"):
            LLM(model, quantization=name)


def test_speculation_is_off_only_when_that_is_asked_for():
    assert EngineSettings.from_keywords(model="m").speculative_config == {"method": "ngram"}
    assert EngineSettings.from_keywords(model="m", speculative_config=None).speculative_config is None
