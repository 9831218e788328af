import os
import re
import signal
from pathlib import Path

import pytest

from loadstone import LLM, SamplingParams
from tests.cli.harness import (
    GREEDY,
    GREEDY_FLAGS,
    PATIENCE,
    loadstone,
    refusal,
    reply,
    user,
    wait_until_busy,
    write_model,
)
from tests.text.samples import CHAT_MODEL, byte_level_description, write_json

LOADED = rb"Loaded .*, on the CPU with \w+ kernels .*\n"


def test_a_real_model_answers_as_llm_does_with_nothing_else_on_stdout():
    question = "What is the capital of France?"
    params = SamplingParams(temperature=0, max_tokens=None)
    (expected,) = LLM(CHAT_MODEL).chat([user(question)], params)
    (answer,) = expected.outputs
    done = loadstone("run", CHAT_MODEL, question, "--temperature", "0")
    assert "Paris" in done.stdout
    assert (done.returncode, done.stdout) == (0, answer.text + "\n")
    speed = r"tokens, [\d.]+ tokens/s"
    closing = rf"\[prompt: {len(expected.prompt_token_ids)} {speed} \| answer: {len(answer.token_ids)} {speed}\]\n"
    assert re.search(f"{closing}$", done.stderr)
    assert "cut" not in done.stderr


def test_every_sampling_flag_reaches_the_sampler(model, llm):
    chosen = {"temperature": 1.5, "top_p": 0.9, "top_k": 12, "min_p": 0.1, "seed": 7, "max_tokens": 200}
    chosen |= {"repetition_penalty": 1.3, "presence_penalty": -0.5, "frequency_penalty": 0.2}
    messages = [{"role": "system", "content": "Be brief."}, user("Hi")]
    whole = reply(llm, messages, SamplingParams(**chosen))
    stop = whole[150:156]
    flags = [word for name, value in chosen.items() for word in (f"--{name}", str(value))]
    done = loadstone("run", model, "Hi", "--system", "Be brief.", "--stop", stop, "--stop", "never", *flags)
    assert done.stdout == whole[:150] + "\n"


def test_the_models_own_defaults_apply(tmp_path, llm):
    model = write_model(tmp_path, generation={"do_sample": False, "max_new_tokens": 24})
    done = loadstone("run", model, "Hi")
    assert done.stdout == reply(llm, [user("Hi")]) + "\n"
    assert "cut at 24 tokens" in done.stderr


def test_an_answer_goes_on_until_the_context_is_full(model):
    done = loadstone("run", model, "abcd", "--raw", "--max-model-len", "100")
    assert len(done.stdout.rstrip()) == 96
    assert "the context of 100 tokens is full" in done.stderr


def test_raw_continues_the_text_as_does_a_model_without_a_template(model, llm, tmp_path):
    expected = llm.generate("Once", GREEDY)[0].outputs[0].text + "\n"
    raw = loadstone("run", model, "Once", "--raw", *GREEDY_FLAGS)
    base_model = write_model(tmp_path, template=None)
    write_json(tmp_path, tokenizer=byte_level_description() | {"added_tokens": []})  # Without ChatML's markers.
    base = loadstone("run", base_model, "Once", *GREEDY_FLAGS)
    assert raw.stdout == base.stdout == expected
    assert "no chat template" in base.stderr
    assert "no chat template" not in raw.stderr

    asked = loadstone("run", base_model, "Once", "--system", "Be brief.", *GREEDY_FLAGS)
    assert asked.stdout == llm.generate("System: Be brief.\nUser: Once\nAssistant:", GREEDY)[0].outputs[0].text + "\n"
    assert "a plain transcript" in asked.stderr


def test_a_model_without_a_template_is_asked_in_its_familys_usual_one(llm, tmp_path):
    done = loadstone("run", write_model(tmp_path, template=None), "Once", *GREEDY_FLAGS)
    assert done.stdout == reply(llm, [user("Once")]) + "\n"
    assert "the usual ChatML" in done.stderr


@pytest.mark.parametrize(
    ("pipe", "words", "message"),
    [
        ("é\nb\n".encode(), [], "é\nb"),
        ("\ufeffé\r\nb\r\n".encode(), [], "é\nb"),
        (b"Some text\n", ["Sum it up"], "Some text\n\nSum it up"),
        (b"Not for us\n", ["Hi", "--no-stdin"], "Hi"),
    ],
)
def test_a_pipe_is_the_prompt_or_its_start(model, llm, pipe, words, message):
    assert loadstone("run", model, *words, *GREEDY_FLAGS, pipe=pipe).stdout == reply(llm, [user(message)]) + "\n"


def test_an_idle_stdin_is_given_up_unless_it_is_asked_for(model, llm, start):
    waiting = start("run", model, "Hi", "--stdin", *GREEDY_FLAGS)
    impatient = start("run", model, "Hi", *GREEDY_FLAGS)
    assert impatient.wait(PATIENCE) == 0
    assert impatient.stdout.read().decode() == reply(llm, [user("Hi")]) + "\n"
    assert b"Nothing came on stdin" in impatient.stderr.read()
    answer, _ = waiting.communicate(b"Late", PATIENCE)
    assert answer.decode() == reply(llm, [user("Late\n\nHi")]) + "\n"


def test_a_closed_stdin_is_passed_over(model, llm):
    done = loadstone("run", model, "Hi", *GREEDY_FLAGS, preexec_fn=lambda: os.close(0))
    assert done.stdout == reply(llm, [user("Hi")]) + "\n"


@pytest.mark.parametrize(
    ("words", "pipe", "message"),
    [
        ([], b" \r\n", "The prompt is empty"),
        ([], b"fine\ncaf\xe9", "not valid UTF-8, on line 2"),
        ([], "text".encode("utf-16-le"), "UTF-16"),
        ([b"caf\xe9"], b"", "PROMPT is not valid UTF-8"),
        (["Hi", "--top-p", "2"], b"", "top_p must be"),
        (["Hi", "--raw", "--system", "Be brief."], b"", "--system cannot apply"),
        (["Hi"], b"", "Cannot load ./absent"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_opened(words, pipe, message):
    assert message in refusal("run", "./absent", *words, pipe=pipe)


def test_endless_input_is_refused(model):
    with Path("/dev/zero").open("rb") as endless:
        assert "limit of 4 MiB" in refusal("run", model, stdin=endless)


def test_a_prompt_past_the_context_is_refused(model):
    assert "context length is 64 tokens" in refusal("run", model, "x" * 64, "--max-model-len", "64")


def test_an_unwritable_stdout_is_reported(model):
    with Path(os.devnull).open("rb") as read_only:
        assert "Cannot write to stdout" in refusal("run", model, "Hi", stdout=read_only)


def test_a_closed_pipe_ends_quietly(model, start):
    process = start("run", model, "Hi", "--no-stdin")
    assert process.stdout.read(5).isalpha()
    process.stdout.close()
    assert process.wait(PATIENCE) == 141
    assert re.fullmatch(LOADED, process.stderr.read())


def test_ctrl_c_stops_an_answer(model, start):
    process = start("run", model, "Hi", "--no-stdin")
    assert process.stdout.read(5).isalpha()
    process.send_signal(signal.SIGINT)
    rest, notes = process.communicate(timeout=PATIENCE)
    assert process.returncode == 130
    assert rest.endswith(b"\n")
    assert re.fullmatch(LOADED + rb"\[prompt: .*\]\n", notes)


def test_ctrl_c_stops_a_long_prompt(model, start):
    process = start("run", model, "--raw", "--threads", "1")
    process.stdin.write(b"x" * 400_000)
    process.stdin.close()
    wait_until_busy(process.pid, 1.5)
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 130
    assert process.stdout.read() == b""
    assert re.fullmatch(b"(%b)?" % LOADED, process.stderr.read())


def test_run_imports_nothing_heavy_that_it_does_not_need(model):
    report = loadstone("run", model, "Hi", *GREEDY_FLAGS, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = set(re.findall(r"\| +(\w+)$", report, re.MULTILINE))
    assert "numpy" in imported
    assert not imported & {"fastapi", "huggingface_hub", "pydantic", "readline", "rich", "torch", "tqdm", "uvicorn"}
