"""What other engines' command lines translate to. Nothing is started."""

import random
import shlex

import pytest

from loadstone.cli.launch import translate
from loadstone.cli.programs.recognition import recognise
from loadstone.cli.usage import help_text
from loadstone.errors import SettingsError
from loadstone.sampling.params import SamplingParams

LAUNCHER = "text-generation-launcher"
DISTSERVE = "python distserve/api_server/distserve_api_server.py"
STARTS = ["vllm serve m", "aphrodite run m", "cake serve m", "cake run m", "llama-server -m m"]
STARTS += ["cake-cli --model m", f"{LAUNCHER} --model-id m", f"{DISTSERVE} --model m"]


def launch(line):
    found = recognise(shlex.split(line))
    return translate(found.program, found.words, found.variables)


def settings_of(line):
    taken = launch(line)
    sampling = {f"request.{name}": value for name, value in taken.server.request_defaults.items()}
    return vars(taken.engine) | vars(taken.server) | sampling | dict(taken.environment) | {"prompt": taken.prompt}


@pytest.mark.parametrize(
    ("start", "address"),
    [
        ("vllm serve m", "0.0.0.0:8000"),
        ("CUDA_VISIBLE_DEVICES=0,1 /opt/venv/bin/vllm serve m", "0.0.0.0:8000"),
        ("env A=b /usr/bin/python3.12 -u -m vllm.entrypoints.openai.api_server --model m", "0.0.0.0:8000"),
        ("python3 -mvllm.entrypoints.cli.main serve m", "0.0.0.0:8000"),
        ("python .venv/bin/aphrodite serve m", "0.0.0.0:2242"),
        ("python -m aphrodite.endpoints.openai.api_server --model m", "0.0.0.0:2242"),
        ("./target/release/cake-cli --model m --api [::1]:81", "[::1]:81"),
        ("cake serve m", "0.0.0.0:8080"),
        ("cake serve m --host 127.0.0.1", "127.0.0.1:8080"),
        (f"HOSTNAME=3f2a9c MODEL_ID=m {LAUNCHER}", "0.0.0.0:3000"),
        (f"HOSTNAME=::1 PORT=80 MODEL_ID=n {LAUNCHER} --model-id m -p 81", "::1:81"),
        (f"{LAUNCHER} --model-id m --hostname localhost", "localhost:3000"),
        (f"{DISTSERVE} --model m", "localhost:8000"),
        ("python -m distserve.api_server.distserve_api_server --model m", "localhost:8000"),
        ("PORT=1 build/bin/llama-server -m m", "127.0.0.1:8080"),
        ("LLAMA_ARG_MODEL=m LLAMA_ARG_PORT=81 llama-server", "127.0.0.1:81"),
    ],
)
def test_each_program_is_recognised_and_has_its_own_address(start, address):
    taken = launch(start)
    assert (taken.engine.model, f"{taken.server.host}:{taken.server.port}") == ("m", address)


@pytest.mark.parametrize("line", ["python", "python -m http.server", "A=b", "ollama serve", "python -u other.py"])
def test_other_lines_are_not(line):
    assert recognise(line.split()) is None


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("vllm serve m --max-model 99 --tensor-parallel 2", {"max_model_len": 99, "seed": 0, "allowed_origins": []}),
        ("vllm serve m --hf-token hf_x", {"HF_TOKEN": "hf_x", "any_model_name": False, "generation_config": "auto"}),
        ("APHRODITE_API_KEY=k aphrodite run m -gmu 0.5", {"api_key": ["k"], "metrics_prefix": "aphrodite"}),
        ("aphrodite run m --api-keys k --no-context-shift", {"api_key": ["k"], "enable_prefix_caching": False}),
        (
            "cake-cli --model m --api 127.0.0.1:1 --dtype f16 --topology t.yml --mode master",
            {"request_defaults": {"max_tokens": 100, "repetition_penalty": 1.1, "repetition_penalty_range": 128}}
            | {"prompt": None, "system_prompt": None, "seed": 299792458, "generation_config": "vllm"},
        ),
        (
            "cake-cli --model m",
            {"prompt": "The sky is blue because ", "system_prompt": "You are a helpful AI assistant."},
        ),
        (
            "cake run m Hi --repeat-last-n 0",
            {"prompt": "Hi", "request.repetition_penalty": 1, "request.max_tokens": 2048},
        ),
        (
            "cake serve m -n 5 --allowed-hosts a",
            {"request.max_tokens": 5, "allowed_hosts": ["a"], "any_model_name": True},
        ),
        (
            f"MODEL_NAME=m MAX_SEQUENCE_LENGTH=2048 OUTPUT_SPECIAL_TOKENS=true REVISION= ENV=/etc/rc {LAUNCHER}",
            {"max_model_len": 2048, "output_special_tokens": True, "revision": None, "max_new_tokens": 1024}
            | {"grpc_port": 8033, "grpc_is_optional": True, "max_concurrent_requests": 512, "max_best_of": None},
        ),
        (
            f"{LAUNCHER} --model-name m -g 1 --default-include-stop-seqs false --tls-client-ca-cert-path ca",
            {"grpc_port": 1, "default_include_stop_seqs": False, "ssl_ca_certs": "ca", "ssl_cert_reqs": 2},
        ),
        (
            f"MAX_INPUT_LENGTH=7 LORA_ADAPTERS=o/a,b=./b {LAUNCHER} --model-id m -g 1 --rope-factor 2",
            {"max_input_tokens": 7, "lora_modules": {"o/a": "o/a", "b": "./b"}, "shutdown_timeout": 1}
            | {"hf_overrides": {"rope_scaling": {"rope_type": "linear", "factor": 2}}}
            | {"max_new_tokens": None, "max_best_of": 2, "max_concurrent_requests": 128, "grpc_port": None},
        ),
        (f"TRANSFORMERS_CACHE=/old MODEL_ID=m {LAUNCHER}", {"download_dir": "/old"}),
        (f"TRANSFORMERS_CACHE=/old HF_HUB_CACHE=/new MODEL_ID=m {LAUNCHER}", {"download_dir": "/new"}),
        (
            f"{DISTSERVE} --model m --context-tensor-parallel-size 2 --decoding-max-batch-size 9",
            {"max_num_seqs": 9, "tensor_parallel_size": 1, "generation_config": "vllm"},
        ),
        (
            "llama-server -fa -m a/m.gguf -c 8192 -np 4 -ngl 99 -t -1 -n -1 -s 7 -fa on --no-mmap --no-mmproj",
            {"max_model_len": 2048, "max_num_seqs": 4, "threads": None, "served_model_name": ["m.gguf"]}
            | {"request.temperature": 0.8, "request.top_k": 40, "request.seed": 7, "seed": None}
            | {"request.max_tokens": None},
        ),
        ("llama-server -m m -c 8192 -np 4 -kvu --host a.sock", {"max_model_len": 8192, "uds": "a.sock"}),
        (
            "llama-server -hf o/n:Q8_0 -c 0 --offline",
            {"model": "o/n:Q8_0", "max_model_len": None, "HF_HUB_OFFLINE": "1"},
        ),
        (
            "LLAMA_ARG_REASONING_EFFORT=low LLAMA_ARG_CORS_ORIGINS=localhost llama-server -m m",
            {"default_chat_template_kwargs": {"reasoning_effort": "low"}, "allowed_origins": []},
        ),
        ("llama-server -hf o/n:Q8_0 -hff f.gguf -a x,y", {"model": "o/n:f.gguf", "served_model_name": ["x", "y"]}),
        (
            "LLAMA_API_KEY=a,b LLAMA_ARG_THINK_BUDGET=0 LLAMA_ARG_NO_CACHE_PROMPT=1 llama-server -m m",
            {"api_key": ["a", "b"], "default_chat_template_kwargs": {"enable_thinking": False}}
            | {"enable_prefix_caching": False},
        ),
        (
            r"llama-server -m m --override-kv a.b=int:3,c=bool:false -l 5-1.5 -l 6+1 -r 'x\n' --dynatemp-range 0.5",
            {"hf_overrides": {"a.b": 3, "c": False}, "request.logit_bias": {5: -1.5, 6: 1}, "request.stop": ["x\n"]}
            | {"request.dynatemp_max": 1.3},
        ),
    ],
)
def test_translation(line, expected):
    settings = settings_of(line)
    assert {key: settings[key] for key in expected} == expected


def test_llama_servers_temperature_comes_last():
    assert launch("llama-server -m m").server.request_defaults["sampler_priority"][-1] == "temperature"


def test_a_key_file_adds_its_keys_and_an_empty_one_is_refused(tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfb\r\n\r\nc \r\n")
    assert launch(f"llama-server -m m --api-key a --api-key-file {tmp_path}/keys").server.api_key == ["a", "b", "c"]
    with pytest.raises(SettingsError, match="the file is empty"):
        launch("llama-server -m m --api-key-file /dev/null")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("aphrodite run m --speculative-model '[ngram]' --quant-llm-fp-bits 6", ["--quant-llm"]),
        ("cake serve m --name n --prompt p", ["--name", "--prompt"]),
        ("cake run m --port 1", ["--port"]),
        (f"MASTER_PORT=2 FLASH_ATTENTION=true MODEL_NAME=m {LAUNCHER}", ["MASTER_PORT", "FLASH_ATTENTION"]),
        ("LLAMA_ARG_NEW=1 LLAMA_ARG_EMPTY= llama-server -m m -lm mlock", ["LLAMA_ARG_NEW", "-lm"]),
        ("LLAMA_ARG_N_CPU_MOE=9 llama-server -m m -ctk q8_0", ["LLAMA_ARG_N_CPU_MOE", "-ctk"]),
    ],
)
def test_what_has_no_effect_is_logged_as_it_was_given(line, named):
    notes = launch(line).notes
    assert len(notes) == len(named)
    assert all(note.startswith(name) for note, name in zip(notes, named, strict=True))


@pytest.mark.parametrize(
    ("line", "messages"),
    [
        ("vllm chat", ["only for: vllm serve"]),
        ("cake pull m", ["cake serve, cake run"]),
        ("vllm serve m --grpc-port 1 --max 3", ["--grpc-port is refused", "no flag --max."]),
        ("cake-cli --model m --mode slave --api 8080", ["master or worker", "HOST:PORT"]),
        ("CAKE_CLUSTER_KEY=k cake serve", ["A worker is started with"]),
        (f"PREFIX_STORE_PATH=/p PORT=x {LAUNCHER}", ["PREFIX_STORE_PATH is refused", "PORT: needs", "No model"]),
        (f"{DISTSERVE} --model m --use-dummy-weights", ["only real weights"]),
        ("llama-server -m m --embeddings --lora a --top-p 2", ["--embeddings is", "--lora is", "--top-p: top_p must"]),
        ("llama-server -m m --mirostat 1 -c 1", ["--mirostat: mirostat must", "-c: max_model_len must"]),
    ],
)
def test_refusals_come_together(line, messages):
    with pytest.raises(SettingsError) as caught:
        launch(line)
    assert [message for message in messages if message not in str(caught.value)] == []


@pytest.mark.parametrize("start", STARTS)
def test_any_line_gives_settings_or_a_refusal(start):
    found, chance = recognise(start.split()), random.Random(0)
    command = found.program.command
    assert command.examples[0] in help_text(command, everything=True)
    names = [name for name, (flag, _) in command.spellings.items() if not flag.verdict]
    values = ["", "0", "-1", "2", "0.5", "nan", "1e999", "a=b", "a:1", "{}", '{"a": [1]}', "[1]", "\udc80", "9" * 5000]
    started = 0
    for name in names * 3:
        words = [*found.words, name, *chance.sample(values, chance.choice([0, 1, 1, 1]))]
        variable = chance.choice([*command.variables, "UNRELATED"])
        environment = {variable: chance.choice(values)} if chance.random() < 0.3 else {}
        try:
            taken = translate(found.program, words, environment)
        except SettingsError as error:
            assert "cannot set" not in str(error) or name == "--request-defaults"
        else:
            SamplingParams(**taken.server.request_defaults)
            started += 1
    assert started > len(names) / 3
