import os
import re
import shlex

import pexpect
import pytest

from loadstone import SamplingParams
from tests.cli.harness import (
    COMMAND,
    GREEDY_FLAGS,
    PATIENCE,
    loadstone,
    reply,
    user,
    wait_until_asleep,
    wait_until_busy,
    write_model,
)
from tests.text.samples import CHATML

PROMPT = ">>> "
LEFT, UP, BACKSPACE, LINE_START = "\x1b[D", "\x1b[A", "\x7f", "\x01"
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def terminal():
    opened = []

    def open_terminal(*words, redirect=""):
        line = f"exec {shlex.join([*COMMAND, 'run', *words])} {redirect}"
        env = {**os.environ, "TERM": "xterm", "INPUTRC": os.devnull}
        options = {"env": env, "encoding": "utf-8", "codec_errors": "replace", "timeout": PATIENCE}
        opened.append(pexpect.spawn("sh", ["-c", line], **options))
        return opened[-1]

    yield open_terminal
    for child in opened:
        child.close(force=True)


@pytest.fixture
def chat(terminal, model):
    def open_chat(*flags, **options):
        child = terminal(model, *flags, **options)
        child.expect_exact(PROMPT)
        return child

    return open_chat


def say(child, keys):
    """What the terminal gets from the Enter that follows these keys until the next prompt."""
    child.send(keys + "\r")
    child.expect_exact("\n")
    child.expect_exact(PROMPT)
    return child.before


def exit_status(child):
    child.expect(pexpect.EOF)
    assert "Traceback" not in child.before
    child.close()
    return child.exitstatus


def assistant(text):
    return {"role": "assistant", "content": text}


def test_a_chat_remembers_its_turns_and_reuses_their_cache_until_cleared(chat, llm):
    child = chat("--system", SYSTEM["content"], *GREEDY_FLAGS)
    messages = [SYSTEM, user("Hello there")]
    first = reply(llm, messages)
    assert first in say(child, "Hello there")
    assert "/clear" in say(child, "/help")
    assert "no command /claer" in say(child, "/claer")
    assert "tokens" not in say(child, "  ")

    shown = say(child, "/etc/hosts is what?")
    assert reply(llm, [*messages, assistant(first), user("/etc/hosts is what?")]) in shown
    assert int(re.search(r"\((\d+) cached\)", shown)[1]) >= 32

    say(child, "/clear")
    assert first in say(child, "Hello there")
    child.sendline("/exit")
    assert exit_status(child) == 0


def test_lines_can_be_edited_recalled_and_discarded(chat, llm):
    child = chat(*GREEDY_FLAGS)
    assert reply(llm, [user("Hello")]) in say(child, f"elox{BACKSPACE}{LEFT}l{LINE_START}H")
    say(child, "/clear")
    child.send("never mind")
    child.expect_exact("never mind")
    wait_until_asleep(child.pid)
    child.sendintr()
    child.expect_exact(PROMPT)
    assert reply(llm, [user("Hello!")]) in say(child, f"{UP}{UP}!")
    child.sendeof()
    assert exit_status(child) == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [("\x1b[200~one\r\r\ttwo\r\x1b[201~", "one\n\n\ttwo\n"), ("one\r\r\ttwo", "one\n\n\ttwo")],
    ids=["marked", "unmarked"],
)
def test_a_paste_is_one_message(chat, llm, keys, message):
    child = chat(*GREEDY_FLAGS)
    child.send(keys + "\r")
    child.expect_exact("[prompt: ")
    assert reply(llm, [user(message)]) in child.before


def test_redirected_stdout_gets_only_the_answers(chat, llm, tmp_path):
    child = chat(*GREEDY_FLAGS, redirect=f"> {shlex.quote(str(tmp_path / 'answers'))}")
    say(child, f"i{LEFT}H")
    child.sendeof()
    assert exit_status(child) == 0
    assert (tmp_path / "answers").read_text() == reply(llm, [user("Hi")]) + "\n"


def test_ctrl_c_keeps_the_partial_answer_and_the_chat_goes_on(chat, llm):
    # The template refuses a second turn, in words that show what it was given.
    template = "{% if messages[1] %}{{ raise_exception('kept ' + messages[1].content[:20]) }}{% endif %}" + CHATML
    child = chat("--temperature", "0", "--chat-template", template)
    beginning = reply(llm, [user("Hi")])
    child.send("Hi\r")
    child.expect_exact(beginning)
    child.sendintr()
    child.expect_exact("Stopped.")
    child.expect_exact(PROMPT)
    assert f"kept {beginning[:20]}" in say(child, "Go on")


def test_ctrl_c_in_a_long_prompt_takes_the_message_back(chat, llm):
    template = "{% if messages[-1].content == 'long' %}{{ 'x' * 400000 }}{% endif %}" + CHATML
    child = chat("--chat-template", template, "--threads", "1", *GREEDY_FLAGS)
    child.send("long\r")
    wait_until_busy(child.pid, 1)
    child.sendintr()
    child.expect_exact("not part of the chat")
    child.expect_exact(PROMPT)
    assert reply(llm, [user("Hi")]) in say(child, "Hi")


def test_the_oldest_turns_make_room_and_a_message_that_cannot_fit_costs_none(chat, llm):
    child = chat("--system", SYSTEM["content"], "--max-model-len", "256", *GREEDY_FLAGS)
    turns, drops = [], []
    for number in range(7):
        if number == 2:
            assert "maximum context length is 256" in say(child, "x" * 256)
        shown = say(child, f"Turn {number}")
        if dropped := re.search(r"Dropped the oldest (\d+) turns", shown):
            del turns[: 2 * int(dropped[1])]
            drops.append(number)
            assert turns
        turns.append(user(f"Turn {number}"))
        turns.append(assistant(reply(llm, [SYSTEM, *turns])))
        assert turns[-1]["content"] in shown
        assert "is full" not in shown
    assert drops
    assert drops[0] + 1 not in drops


def test_a_message_that_is_not_utf8_is_refused_and_the_chat_goes_on(chat, llm):
    child = chat(*GREEDY_FLAGS)
    os.write(child.child_fd, b"\x1b[200~caf\xe9 x\x1b[201~\r")
    child.expect_exact("not valid UTF-8")
    child.expect_exact(PROMPT)
    assert reply(llm, [user("Hi")]) in say(child, "Hi")


def test_a_prompt_on_a_terminal_gets_a_bar_and_one_answer(terminal, model, llm):
    child = terminal(model, "Hi", "--seed", "3", "--max-tokens", "24")
    assert exit_status(child) == 0
    params = SamplingParams(temperature=0.7, min_p=0.05, seed=3, max_tokens=24)
    assert re.search(f"Loading.*Loaded .* on the CPU .*\n.*{reply(llm, [user('Hi')], params)}", child.before)


def test_a_terminal_is_shown_control_characters_and_a_pipe_gets_them_exactly(terminal, tmp_path):
    escape_token = chr(256 + 0x1B)
    words = [write_model(tmp_path, says=[escape_token]), "Hi", "--max-tokens", "3"]
    child = terminal(*words)
    assert exit_status(child) == 0
    assert r"\x1b\x1b\x1b" in child.before
    assert "\x1b\x1b" not in child.before
    assert loadstone("run", *words).stdout == "\x1b\x1b\x1b\n"
