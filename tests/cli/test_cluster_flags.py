"""What the lines that spread a model translate to. Nothing is started."""

import shlex
from unittest.mock import Mock

import pytest

from loadstone.cli import starting, verify
from loadstone.cli.chat import hold_chat
from loadstone.cli.engine_flags import engine_settings
from loadstone.cli.flags import parse
from loadstone.cli.launch import translate
from loadstone.cli.programs.recognition import Recognised, recognise
from loadstone.cli.programs.vllm import SERVE
from loadstone.cli.run import RUN
from loadstone.cluster.home.settings import WorkerSettings
from loadstone.cluster.lanes import Unavailable
from loadstone.cluster.settings import ClusterSettings, Side
from loadstone.engine.settings import EngineSettings
from loadstone.errors import SettingsError
from tests.cli.harness import refusal
from tests.cli.test_programs import DISTSERVE, LAUNCHER, STARTS

WHOLE, TWO_RANKS = (Side("both"),), (Side("both", ranks=2),)
SPLIT = (Side("prefill", stages=1), Side("decode", stages=1))
BACKEND = "--distributed-executor-backend"


def launch(line):
    words = shlex.split(line)
    found = Recognised(SERVE, words[1:], {}) if words[0] == "serve" else recognise(words)
    return translate(found.program, found.words, found.variables)


def faults_of(line):
    with pytest.raises(SettingsError) as caught:
        launch(line)
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "sides", "others"),
    [
        ("serve m -tp 2 -pp 3 --threads 1", (Side("both", 1, 3, 2),), {"threads": 1}),
        ("serve m --decode-workers 1", SPLIT, {}),
        (
            "serve m --prefill-workers 2 -tp 2 --decode-tensor-parallel-size 1 --decode-pipeline-parallel-size 4",
            (Side("prefill", 2, 1, 2), Side("decode", 1, 4, 1)),
            {},
        ),
        ("serve m --ray-address auto", WHOLE, {"ray_address": "auto"}),
        (
            "serve m --cluster-key -k --cluster-address 10.0.0.1:7 --min-workers 2 --discovery-timeout 0.5",
            WHOLE,
            {"key": "-k", "address": "10.0.0.1:7", "min_workers": 2, "discovery_timeout": 0.5},
        ),
        ("serve m --cluster-key None", WHOLE, {"key": "None"}),
        (f"vllm serve m -tp 2 {BACKEND} ray --nnodes 1 -dp 1", TWO_RANKS, {}),
        (f"vllm serve m -tp 2 {BACKEND} mp", TWO_RANKS, {"ray_address": "local"}),
        ("aphrodite run m -tp 2 --worker-use-ray --ray-address h:1", TWO_RANKS, {"ray_address": "h:1"}),
        (f"{LAUNCHER} --model-id m --sharded true --num-shard 2", TWO_RANKS, {}),
        (f"MODEL_NAME=m NUM_SHARD=2 SHARDED=false {LAUNCHER}", TWO_RANKS, {}),
        (f"MODEL_NAME=m NUM_GPUS=2 {LAUNCHER}", TWO_RANKS, {}),
        (f"MODEL_NAME=m NUM_GPUS=2 NUM_SHARD=2 {LAUNCHER}", TWO_RANKS, {}),
        (f"{DISTSERVE} --model m --context-tensor-parallel-size 1", SPLIT, {}),
        (
            f"{DISTSERVE} --model m --context-pipeline-parallel-size 2 --decoding-tensor-parallel-size 3",
            (Side("prefill", 1, 2, 1), Side("decode", 1, 1, 3)),
            {},
        ),
        (f"{DISTSERVE} --model m -tp 2", (Side("prefill", 1, 1, 2), Side("decode", 1, 1, 2)), {}),
        ("cake-cli --model m --topology t.yml --api 127.0.0.1:1 --address a:1", WHOLE, {"topology": "t.yml"}),
        ("cake master --model m --cluster-key k", WHOLE, {"key": "k", "discovery_timeout": 10}),
        ("cake run m Hi --topology t.yml --name n --min-workers 1", WHOLE, {"topology": "t.yml"}),
        (
            "CAKE_CLUSTER_KEY=k cake run m --min-workers 2",
            WHOLE,
            {"key": "k", "min_workers": 2, "discovery_timeout": 10},
        ),
        ("cake serve m --cluster-key k --discovery-timeout 0", WHOLE, {"key": "k", "discovery_timeout": 0}),
        ("llama-server -m m -tp 2", TWO_RANKS, {}),
    ],
)
def test_translation(line, sides, others):
    assert launch(line).engine.cluster == ClusterSettings(sides=sides, **others)


@pytest.mark.parametrize(
    ("line", "note"),
    [
        (f"vllm serve m -tp 1 {BACKEND} ray", f"{BACKEND} has no effect"),
        (f"{DISTSERVE} --model m", "add --prefill-workers 1 --decode-workers 1"),
        (f"MODEL_ID=m NUM_SHARD=1 SHARDED=false MASTER_PORT=1 {LAUNCHER}", "MASTER_PORT has no effect"),
        ("cake serve m --min-workers 2", "--min-workers has no effect"),
        ("llama-server -m m -sm row -ts 3,1", "-sm, -ts have no effect"),
    ],
)
def test_lines_that_start_no_workers(line, note):
    taken = launch(line)
    assert taken.engine.cluster is None
    assert [note in each for each in taken.notes] == [True]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m -tp 0", "-tp: tensor_parallel_size must be"),
        ("serve m --topology t --min-workers 2", "names the workers to wait for"),
        ("serve m --cluster-key ''", "--cluster-key: cluster_key must be"),
        ("serve m --cluster-key --port 1", "--cluster-key: expected one argument"),
        ("serve m --cluster-key k --ray-address auto", "Keep one"),
        ("serve m --cluster-key k --cluster-address http://a", "--cluster-address: cluster_address must be"),
        ("serve m -pp 2 --min-workers 0", "--min-workers: min_workers is for machines"),
        ("serve m --ray-address auto --topology t --discovery-timeout 3", "Leave it out with ray_address"),
        ("serve m -pp 2 --prefill-pipeline-parallel-size 1 --decode-pipeline-parallel-size 1", "neither side"),
        (f"vllm serve m -tp 2 {BACKEND} uni", "uni runs no workers"),
        (f"vllm serve m {BACKEND} external_launcher", "starts its workers itself"),
        ("vllm serve m -tp 2 --nnodes 2", "Run loadstone worker"),
        ("vllm serve m -dp 2", "--prefill-workers"),
        ("""vllm serve m --kv-transfer-config '{"kv_role": "kv_producer"}'""", "--prefill-workers"),
        (f"MODEL_NAME=m NUM_GPUS=2 {LAUNCHER} --num-shard 3", "NUM_GPUS is 2, but --num-shard is 3"),
        (f"MODEL_NAME=m NUM_GPUS=0 {LAUNCHER}", "NUM_GPUS: tensor_parallel_size must be"),
        (f"{LAUNCHER} --model-id m --sharded true", "--num-shard above 1"),
        (f"{DISTSERVE} --model m --decoding-tensor-parallel-size 0", "--decoding-tensor-parallel-size: "),
        ("cake worker --address a:b", "--address: address must be"),
        ("cake run", "No model is named"),
        ("llama-server -m m --rpc a:1", "Run loadstone worker"),
        ("llama-server -m m -pp 2 -ts 3,1", "-ts is refused"),
    ],
)
def test_one_fault_is_one_line(line, message):
    (fault,) = faults_of(line).splitlines()
    assert message in fault


@pytest.mark.parametrize(
    ("line", "settings", "idle"),
    [
        (
            "cake-cli --mode worker --name a --address 0.0.0.0:1 --topology t.yml --model m",
            {"name": "a", "address": "0.0.0.0:1", "model": "m"},
            ["--topology"],
        ),
        ("cake-cli --mode worker --cpu --threads 2", {"address": "127.0.0.1:10128", "threads": 2, "device": "cpu"}, []),
        ("cake worker --cluster-key k --device 1", {"key": "k", "device": "cuda:1"}, []),
        ("cake worker --cluster-key k --join h", {"key": "k", "join": "h"}, []),
        ("CAKE_CLUSTER_KEY=k cake run --name a -n 9", {"key": "k", "name": "a"}, ["-n"]),
        ("cake run --cluster-key k --model m", {"key": "k", "model": "m"}, []),
        ("cake run m --name a --topology t.yml", {"name": "a", "model": "m"}, ["--topology"]),
    ],
)
def test_cakes_workers(line, settings, idle, monkeypatch, capfd):
    started, found = [], recognise(line.split())
    monkeypatch.setattr("loadstone.cli.worker.run", started.append)
    monkeypatch.setattr("os.environ", found.variables)
    starting.start(found.program, found.words)
    assert started == [WorkerSettings(**settings)]
    assert [note.partition(" has no effect")[0] for note in capfd.readouterr().err.splitlines()] == idle


def test_every_command_that_runs_a_model_reads_the_key_from_the_environment(monkeypatch):
    assert {launch(f"LOADSTONE_CLUSTER_KEY=k {start}").engine.cluster_key for start in STARTS} == {"k"}
    monkeypatch.setenv("LOADSTONE_CLUSTER_KEY", "k")
    assert engine_settings(parse(RUN, ["m"])).cluster_key == "k"
    assert engine_settings(parse(RUN, ["m", "--cluster-key", "typed"])).cluster_key == "typed"


def test_no_message_shows_a_key(tmp_path):
    (tmp_path / "c.yaml").write_text("cluster-key: hunter2: b")
    lines = ["my hunter2", "-hunter2 -tp 0", "hunter2 --ray-address auto", "hunter2" * 200]
    messages = [faults_of(f"serve m --cluster-key {line}") for line in lines]
    messages += [faults_of(f"serve m --config {tmp_path}/c.yaml"), refusal("CAKE_CLUSTER_KEY=hunter2", "caek")]
    messages += [repr(launch(f"cake {start} --cluster-key hunter2")) for start in ("run", "serve m")]
    with pytest.raises(SettingsError) as caught:
        EngineSettings(model="m", cluster_key=b"hunter2")
    assert [message for message in [*messages, str(caught.value)] if "hunter2" in message] == []


def test_verify_says_that_it_starts_no_workers(monkeypatch, capfd):
    monkeypatch.setattr(verify, "verify", lambda *_: [])
    monkeypatch.setattr(verify, "show_log", lambda *_: None)
    verify.main(["m", "-tp", "2", "--topology", "t.yml"])
    assert capfd.readouterr().err.startswith("Ignoring --tensor-parallel-size, --topology: ")


def test_a_chat_outlasts_an_outage(monkeypatch, capfd):
    outage = Unavailable("attic is gone.")
    editor = Mock(**{"read_message.side_effect": ["Hi", "Hi again", EOFError]})
    monkeypatch.setattr("loadstone.cli.chat.LineEditor", lambda: editor)
    monkeypatch.setattr("loadstone.cli.chat.Answer", Mock(side_effect=outage))
    hold_chat(Mock(failure=outage), Mock(), None)
    assert capfd.readouterr().err.count("attic is gone.") == 2
