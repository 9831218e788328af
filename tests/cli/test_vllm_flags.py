"""`loadstone serve` with vLLM's flags. Nothing is started."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.cli.launch import translate
from loadstone.cli.programs.vllm import SERVE
from loadstone.cli.programs.vllm_older import OLDER
from loadstone.cli.programs.vllm_table import PINNED
from loadstone.cli.usage import help_text
from loadstone.engine.settings import EngineSettings
from loadstone.errors import SettingsError
from loadstone.server.settings import ServerSettings
from tests.cli.vllm_flags import SWITCHES, WITH_ONE_VALUE, WITH_SEVERAL_VALUES


def launch(*words, **environment):
    return translate(SERVE, words, environment)


def refusal(*words, **environment):
    with pytest.raises(SettingsError) as caught:
        launch(*words, **environment)
    return str(caught.value)


def test_every_flag_of_the_pinned_release_is_honoured_logged_or_refused_by_name():
    plain = launch("m")
    for names, values in [(SWITCHES, []), (WITH_ONE_VALUE, ["7"]), (WITH_SEVERAL_VALUES, ["7", "8"])]:
        for name in names.split():
            try:
                taken = launch(name, *values, *([] if name == "--model" else ["--", "m"]))
            except SettingsError as error:
                assert name in str(error)
                assert "no flag" not in str(error).lower()
                assert "\n" not in str(error)
            else:
                assert taken != plain or name == "--enable-prefix-caching"


def test_no_flag_is_classified_twice():
    counts = Counter(name for flag in [*PINNED, *OLDER] for name in [flag.name, *flag.aliases])
    assert max(counts.values()) == 1


def test_a_plain_line_has_our_defaults():
    taken = launch("m", PORT="1", HOSTNAME="0.0.0.0")
    assert (taken.engine, taken.server, taken.notes) == (EngineSettings(model="m"), ServerSettings(), [])


def test_all_faults_come_in_one_error():
    heading, *faults = refusal(
        *("m", "--runner", "pooling", "--max-modle-len", "9", "--threads", "many", "--port", "70000"),
        *("--max-num-seqs", "0", "--middleware", "a.b", "--tool-call-parser", "odd", "--block-size", "16"),
        *("--request-defaults", '{"top_p": 2, "colour": 1}'),
    ).splitlines()
    assert heading == "loadstone serve: 9 problems"
    for expected in [
        "--runner is refused unless it is auto or generate: only text generation is served. Keep vLLM",
        "Did you mean --max-model-len?",
        "--threads: needs a whole number",
        "--port: port must be",
        "--max-num-seqs: max_num_seqs must be",
        "--middleware is refused",
        "--tool-call-parser is 'odd'",
        "top_p must be",
        "cannot set colour",
    ]:
        assert sum(expected in fault for fault in faults) == 1


@pytest.mark.parametrize(
    "words",
    [
        "--runner generate --task=auto --logprobs-mode raw_logprobs --kv-cache-dtype auto --load-format safetensors",
        "--no-skip-tokenizer-init --quantization None --hf-config-path None --tokenizer-revision main --hf-token",
        "--tokens-only --no-tokens-only --runner pooling --runner auto",
    ],
)
def test_a_refused_flag_passes_with_its_harmless_value(words):
    assert launch("m", *words.split()) == launch("m")


def test_flags_without_effect_are_logged_by_reason_and_without_their_values():
    words = "-ep --all2all_backend=x -O3 -cc.mode=3 --admin-key hunter2 --enable-chunked-prefill m"
    taken = launch(*words.split(), "--swap-space", "4", "--multi-step-stream-outputs", "False")
    assert taken.engine == EngineSettings(model="m")
    assert [note.partition(" no effect: ")[0] for note in taken.notes] == [
        "-ep, --all2all-backend have",
        "-O3, -cc, --multi-step-stream-outputs have",
        "--admin-key has",
        "--enable-chunked-prefill has",
        "--swap-space has",
    ]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--lora-modules", "a=./x=1", "b=o/n"], {"lora_modules": {"a": "./x=1", "b": "o/n"}}),
        (["--lora-modules", '{"name": "a", "path": "p", "base_model_name": "m"}'], {"lora_modules": {"a": "p"}}),
        (["--lora-modules", '[{"name": "a", "path": "p"}]', "b=q"], {"lora_modules": {"a": "p", "b": "q"}}),
        (
            ["-sc.method", "ngram", "--speculative_config.num_x=4"],
            {"speculative_config": {"method": "ngram", "num_x": 4}},
        ),
        (
            ["--hf-overrides", '{"a": {"b": 1}}', "--hf-overrides.a.c", "true", "--hf-overrides.d+", "x,y"],
            {"hf_overrides": {"a": {"b": 1, "c": True}, "d": ["x", "y"]}},
        ),
        (
            ["--rope-scaling", '{"factor": 4}', "--rope-theta", "1e6"],
            {"hf_overrides": {"rope_scaling": {"factor": 4}, "rope_theta": 1e6}},
        ),
        (["--structured-outputs-config.reasoning_parser", "qwen3"], {"reasoning_parser": "qwen3"}),
        (["--max-num-batched-tokens", "2K", "--model", "m"], {"max_num_batched_tokens": 2048}),
        (["--revision", "v2", "--tokenizer-revision", "v2"], {"revision": "v2"}),
    ],
)
def test_engine_flags(words, expected):
    assert launch("m", *words).engine == EngineSettings(model="m", **expected)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--allowed-origins", '["http://a", "http://b"]'], {"allowed_origins": ["http://a", "http://b"]}),
        (["--allowed-origins", "[]"], {"allowed_origins": []}),
        (["--allowed-hosts", "a.example", "[::1]"], {"allowed_hosts": ["a.example", "[::1]"]}),
        (["--disable-uvicorn-access-log", "--disable-log-requests"], {"access_log": False}),
        (["--no-disable-log-requests"], {"enable_log_requests": True}),
        (["--max-num-queued-reqs", "9"], {"max_concurrent_requests": 9}),
        (["--request-defaults.top_k", "3"], {"request_defaults": {"top_k": 3}}),
        (["--enable-auto-tool-choice", "--tool-call-parser", "hermes"], {"tool_call_parser": "hermes"}),
    ],
)
def test_server_flags(words, expected):
    assert launch("m", *words).server == ServerSettings(**expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "No model is named"),
        (["--odd", "m"], "no flag --odd"),
        (["m", "--model", "n"], "given twice"),
        (["m", "--api-key", ""], "not empty"),
        (["m", "--tensor-parallel", "2"], "Did you mean --tensor-parallel-size?"),
        (["m", "--lora-modules", "./path"], "needs NAME=PATH"),
        (["m", "--lora-modules", "a=x", "a=y"], "two adapters are named 'a'"),
        (["m", "--allowed-origins", "[http://a]"], "JSON list"),
        (["m", "--port.a", "1"], "no key can follow"),
        (["m", "--hf-overrides" + ".a" * 5000, "1"], "at most 32 keys"),
        (["m", "--tokenizer-revision", "v2"], "--tokenizer-revision is refused"),
        (["m", "--structured-outputs-config.disable_any_whitespace", "true"], "disable_any_whitespace is refused"),
        (["m", "--request-defaults.n", "2"], "cannot set n"),
        (["m", "--grpc-port", "8000"], "--grpc-port: grpc_port must differ"),
        (["m", "--metrics-prefix", "a-b"], "--metrics-prefix"),
        (["--config", "absent.yaml"], "No such file"),
    ],
)
def test_one_fault_is_one_line(words, message):
    (line,) = refusal(*words).splitlines()
    assert message in line


def test_the_line_comes_before_the_file_and_the_file_before_the_environment(tmp_path):
    text = """
        model: ./filed
        port: 9000
        max_model_len: 4K
        enable-prefix-caching: false
        served-model-name: [a, b]
        allowed-origins: ["http://a"]
        system-prompt: "--not a flag"
        skip-tokenizer-init: false
        tokenizer:
        hf-overrides: {rope_scaling: {factor: 2.0}}
        api-key: filed
        block-size: 16
    """
    path = tmp_path / "serve.yaml"
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    taken = launch("--port", "1", "--config", str(path), VLLM_API_KEY="variable")
    assert taken.engine == EngineSettings(
        model="./filed", max_model_len=4096, enable_prefix_caching=False, hf_overrides={"rope_scaling": {"factor": 2}}
    )
    assert taken.server == ServerSettings(
        port=1,
        served_model_name=["a", "b"],
        allowed_origins=["http://a"],
        system_prompt="--not a flag",
        api_key=["filed"],
    )
    assert taken.notes[0].startswith("block-size in ")
    assert launch("typed", "--config", str(path)).engine.model == "typed"
    assert launch("m", VLLM_API_KEY="variable").server.api_key == ["variable"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot: 1", "Did you mean --port?"),
        ("port: [1, 2]", "takes one value"),
        ("enforce-eager: maybe", "true or false"),
        ("config: other.yaml", "cannot name another"),
        ("- port", "a line for each flag"),
        ("a: b: c", "not valid YAML"),
        ("hf-overrides: {a: 2024-13-45}", "not valid YAML"),
        ("port: !!bool x", "not valid YAML"),
        ("port: !!python/name:os.getcwd", "not valid YAML"),
        ("a: &x [1]\nb: *x", "alias"),
        pytest.param("a: " + "[" * 5000, "limit of 32 levels", id="deep"),
        pytest.param("#" * 200_000, "longer than the limit", id="long"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    assert message in refusal("m", "--config", str(tmp_path / "c.yaml"))


def test_a_value_in_the_file_stays_as_it_is_written(tmp_path):
    (tmp_path / "c.yaml").write_text("api-key: [0123, 12:30]\nrevision: 1.10\nport: 81")
    taken = launch("m", "--config", str(tmp_path / "c.yaml"))
    assert (taken.server.api_key, taken.engine.revision, taken.server.port) == (["0123", "12:30"], "1.10", 81)


KEYS = st.text("abc_-", min_size=1, max_size=3)
OBJECTS = st.recursive(
    st.integers() | st.booleans(), lambda inner: st.dictionaries(KEYS, inner, min_size=1), max_leaves=6
)


def dotted(name, value):
    if not isinstance(value, dict):
        return [name, json.dumps(value)]
    return [word for key, inner in value.items() for word in dotted(f"{name}.{key}", inner)]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.dictionaries(KEYS, OBJECTS, min_size=1, max_size=3))
def test_dotted_flags_spell_any_object(value):
    assert launch("m", *dotted("--hf_overrides", value)).engine.hf_overrides == value


def test_help_lists_what_has_an_effect_and_the_rest_on_request():
    short, full = (help_text(SERVE.command, everything) for everything in (False, True))
    assert "--lora-modules" in short
    assert not any(name in short for name in ("--block-size", "--swap-space", "--headless"))
    assert all(flag.name in full for flag in PINNED)
