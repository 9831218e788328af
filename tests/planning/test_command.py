"""`loadstone plan`."""

import json
import logging
import shlex
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from loadstone.cli.engine_flags import engine_settings
from loadstone.cli.flags import parse
from loadstone.cli.plan import PLAN, main
from loadstone.cli.run import RUN
from loadstone.errors import LoadstoneError
from loadstone.load.settings import LoadSettings
from loadstone.load.workload import jobs
from loadstone.planning import survey
from loadstone.planning.description import read_machines
from tests.cli.harness import write_model
from tests.planning.models import LLAMA, RECURRENT, SLOW, T5, subject, write_config, write_machines

SMALL = ["--requests", "20", "--prompt-tokens", "16", "--output-tokens", "4"]
LARGE = LLAMA | {"num_hidden_layers": 14}


@pytest.fixture
def plan(tmp_path, capfd, caplog):
    caplog.set_level(logging.NOTSET, "loadstone")  # So that the level which the command sets is undone.

    def plan(machines, *flags, config=LLAMA, status=0):
        words = [write_config(tmp_path, config), "--machines", write_machines(tmp_path, *machines), *SMALL, *flags]
        assert main(list(map(str, words))) == status
        out = capfd.readouterr().out
        return json.loads(out) if "--json" in flags else out

    return plan


def test_only_ranks_make_one_answer_faster_and_the_command_says_so(plan):
    report = plan([{"count": 2}], "--target-tpot", "100", "--max-model-len", "1K", "--json")
    best, *others = report["placements"]
    assert (best["placement"], [each["goodput"] for each in others]) == ("2 ranks", [0, 0, 0])
    rates = [[trial["rate"] for trial in best["trials"] if (trial["attainment"] >= 0.9) == ok] for ok in (True, False)]
    assert best["goodput"] == max(rates[0]) >= min(rates[1]) / 1.05
    served = engine_settings(parse(RUN, shlex.split(report["command"])[2:]))
    assert (served.tensor_parallel_size, served.max_model_len, served.ray_address) == (2, 1024, "HOST:PORT")


def test_a_plan_for_a_machine_with_a_gpu_says_that_it_is_for_the_cpu(plan, monkeypatch):
    with_gpus = lambda path: [replace(machine, has_gpu=True) for machine in read_machines(path)]  # noqa: E731
    monkeypatch.setattr("loadstone.cli.plan.read_machines", with_gpus)
    report = plan([{}], "--target-tpot", "1000", "--json")
    assert "Only CPUs were simulated" in report["verdict"] and "--device cpu" in report["command"]


@pytest.mark.parametrize("off", ["--no-speculation", "--speculation=false", "--spec-tokens=0"])
def test_speculation_that_is_turned_off_stays_off_in_the_command(plan, off):
    command = plan([{}], off, "--json")["command"]
    assert engine_settings(parse(RUN, shlex.split(command)[2:])).speculative_config is None


def test_over_a_slow_network_the_faster_machine_is_best_alone(plan, tmp_path):
    machines = [SLOW, SLOW | {"name": "<quick>", "gflops": 40, "memory_gb_per_second": 2}]
    text = plan(machines, "--plot", tmp_path / "plan.svg")
    assert "One machine is best" in text and "Run this on <quick>." in text
    assert text.endswith(f"loadstone serve {tmp_path}\n") and text == plan(machines)
    assert any(
        (node.text or "").startswith("one process: ") for node in ElementTree.parse(tmp_path / "plan.svg").iter()
    )


def test_long_prompts_and_even_answers_call_for_split_prefill(plan):
    """Arithmetic is so slow here that even the smallest chunk holds up an answer."""
    load = ["--long-share", "0.3", "--long-prompt-tokens", "300", "--target-ttft", "90000", "--target-tpot", "160"]
    report = plan([{"count": 2, "gflops": 4, "network_latency_ms": 10}], *load, "--output-tokens", "8", "--json")
    assert "--prefill-workers 1 --decode-workers 1" in report["command"]


def test_each_kind_gets_the_chunk_at_which_answers_keep_their_pace(plan):
    """A step of 128 tokens takes 156 ms in one process, and the target is 200."""
    load = ["--prompt-tokens", "400", "--output-tokens", "12", "--json"]
    found = {each["placement"]: each for each in plan([{"count": 2, "gflops": 100}], *load)["placements"]}
    assert [found[name]["settings"]["max_num_batched_tokens"] for name in ("one process", "2 stages")] == [128, 128]


def test_a_model_too_large_for_one_machine(plan):
    text = plan([{"count": 2, "memory_gb": 0.8}], "--weights", "f32", "--target-tpot", "4000", config=LARGE)
    assert "One process is too few: It needs" in text and "-parallel-size 2" in text
    assert "loadstone serve MODEL_AS_F32 " in text


def test_targets_that_nothing_meets(plan, tmp_path):
    text = plan([{"count": 2}], "--target-tpot", "1", "--requests", "5", "--plot", tmp_path / "plan.svg", status=1)
    assert "No placement meets the targets" in text and "loadstone serve" not in text
    advised = text.partition("Raise --target-tpot to ")[2].partition(",")[0]
    assert "loadstone serve" in plan([{"count": 2}], "--target-tpot", advised)


def test_an_encoder_and_answers_of_one_token(plan):
    report = plan([{"cores": 2}], "--output-tokens", "1", "--json", config=T5)
    assert len(report["placements"]) == 4 and all(each["goodput"] > 0 for each in report["placements"])


def test_this_machine_is_measured_and_can_be_planned_for_again(tmp_path, capfd, caplog, monkeypatch):
    caplog.set_level(logging.NOTSET, "loadstone")
    monkeypatch.setattr(survey, "usable_cores", lambda: 1)
    words, saved = [str(write_model(tmp_path)), *SMALL, "--json", "--target-tpot", "9000"], str(tmp_path / "me.yml")
    reports = []
    for flag in ("--save-machines", "--machines"):
        assert main([*words, flag, saved, "--target-ttft", "90000"]) == 0
        reports.append(json.loads(capfd.readouterr().out))
    assert reports[0]["verdict"].startswith("One process is best")
    assert reports[0]["placements"][0]["goodput"] == pytest.approx(reports[1]["placements"][0]["goodput"], rel=0.05)


def test_a_key_is_not_printed(tmp_path, capfd, caplog, monkeypatch):
    caplog.set_level(logging.NOTSET, "loadstone")
    machines = write_machines(tmp_path, {"count": 2})
    monkeypatch.setattr("loadstone.cli.plan._measured", lambda demand: read_machines(machines))
    assert (
        main([str(write_config(tmp_path)), *SMALL, "--target-tpot", "100", "--cluster-key", "a-long-secret-key"]) == 0
    )
    assert capfd.readouterr().out.endswith(" --cluster-key KEY --min-workers 1\n")


@pytest.mark.parametrize(
    ("machine", "flags", "config", "said"),
    [
        ({"count": 2, "memory_gb": 0.1}, [], LLAMA, "(?s)No placement fits.*is available"),
        ({}, ["--prompt-tokens", "4000"], LLAMA, "needs a context of 5,005 tokens"),
        ({}, ["--max-model-len", "9000"], LLAMA, "made for 2048 tokens"),
        ({}, ["--requests", "1000000"], LLAMA, "too much to simulate"),
        ({}, ["--long-share", "0.1"], LLAMA, "go together"),
        ({}, ["--ray-address", "auto"], LLAMA, "is for real ones"),
        ({}, ["--weights", "Q9"], LLAMA, "must be a type of weights"),
        ({}, ["--weights", "q4_k_m"], LLAMA, "the main one is Q4_K"),
        ({}, ["--plot", "plan.png"], LLAMA, "must end in .svg"),
        ({}, [], LLAMA | {"quantization_config": {"quant_method": "awq"}}, "Give their type with --weights"),
        ({}, [], LLAMA | {"model_type": "other"}, "Loadstone runs these"),
    ],
)
def test_refusals(plan, machine, flags, config, said):
    with pytest.raises(LoadstoneError, match=said):
        plan([machine], *flags, config=config)


def test_a_multimodal_config_may_give_its_type_among_the_text_models_settings(tmp_path):
    tensors = subject(tmp_path, {"model_type": "qwen3_5", "text_config": RECURRENT}).tensors.values()
    assert {each.encoding for each in tensors if each.shape[1:]} == {"BF16"}


def test_rows_that_are_not_whole_blocks_get_a_smaller_block(tmp_path):
    tensors = subject(tmp_path, LLAMA | {"intermediate_size": 96}, "q4_k").tensors.values()
    assert {(each.shape[-1], each.encoding) for each in tensors if each.shape[1:]} == {(1024, "Q4_K"), (96, "Q5_0")}


def test_the_workload_is_that_of_bench_with_its_share_of_long_prompts():
    given = parse(PLAN, ["model", "--long-share", "0.25", "--long-prompt-tokens", "900", "--spread", "0"])
    del given["model"]
    lengths = [len(job.prompt.split()) for job in jobs(LoadSettings(url="", **given))]
    assert sorted(lengths) == [128] * 48 + [900] * 16 != lengths
