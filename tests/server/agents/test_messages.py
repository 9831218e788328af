"""Anthropic's Messages API, through its own client and types."""

import itertools
import json
import re

import anthropic
import pytest

from tests.server.agents.talk import (
    CONTEXT,
    HELLO,
    MESSAGES,
    PAGE,
    PATH,
    call,
    message,
    message_events,
    message_refusal,
    turn,
    without_ids,
)
from tests.server.harness import ALIAS, CHAT, NAME, scripted

READ = {"name": "read", "description": "Reads.", "input_schema": PATH}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a"}}]}
PLAIN = {"temperature": 0, "thinking": {"type": "disabled"}}
BUSY = f"<think>Both é.</think>Reading.{call('read', path='a')}{call('read', path='b')}"


def text(words, **extra):
    return {"type": "text", "text": words, **extra}


def result(content, call_id="c1", **extra):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **extra}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def test_the_answer_is_the_chat_routes(served, claude):
    system = {"role": "system", "content": "Be brief."}
    chat = served.whole(CHAT, messages=[system, *HELLO], max_tokens=24, temperature=0)
    asked = {"model": ALIAS, "system": "Be brief.", "messages": HELLO}
    reply = claude.messages.create(**asked, max_tokens=24, extra_body={"temperature": 0})
    assert reply.content[0].text == chat["choices"][0]["message"]["content"]
    assert (reply.model, reply.stop_reason, reply.usage.output_tokens) == (NAME, "max_tokens", 24)
    total = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert total == chat["usage"]["prompt_tokens"] == claude.messages.count_tokens(**asked).input_tokens


def test_a_stream_builds_the_whole_message(served, claude):
    asked = {"model": NAME, "max_tokens": 500, "messages": HELLO, "tools": [READ]}
    with scripted(served, BUSY):
        whole = message(served, **asked)
        events = message_events(served.post(MESSAGES, stream=True, **asked).text)
        with claude.messages.stream(**asked) as stream:
            built = stream.get_final_message()
    thought, said, first, second = whole.content
    assert (thought.thinking, said.text, first.input, second.input) == (
        "Both é.",
        "Reading.",
        {"path": "a"},
        {"path": "b"},
    )
    assert thought.signature and first.id != second.id and first.name == "read"
    assert without_ids(built.content) == without_ids(whole.content)
    assert built.stop_reason == whole.stop_reason == "tool_use"
    assert (
        built.usage.output_tokens == whole.usage.output_tokens > built.usage.output_tokens_details.thinking_tokens > 7
    )

    order = [key for key, _ in itertools.groupby((event.type, getattr(event, "index", None)) for event in events)]
    blocks = [(f"content_block_{step}", index) for index in range(4) for step in ("start", "delta", "stop")]
    assert order == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert events[0].message.usage.cache_read_input_tokens == events[-2].usage.cache_read_input_tokens > 0


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_an_agents_turns_hit_the_cache(served, claude, prompts, display, caplog):
    """With the fields, and the changing first line, that Claude Code sends."""
    messages, computed = [user(text("Compare a and b.", cache_control={"type": "ephemeral"}))], 0
    answers = [BUSY, f"<think>Again.</think>{call('read', path='a')}", "They differ."]
    for number, answer in enumerate(answers):
        asked = {
            "model": ALIAS,
            "max_tokens": 32000,
            "system": [text(f"x-anthropic-billing-header: cc_version=2; cch={number:05};"), text(f"Be {display}.")],
            "tools": [{**READ, "cache_control": {"type": "ephemeral"}}],
            "thinking": {"type": "adaptive", "display": display},
            "metadata": {"user_id": "u"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        with scripted(served, answer), claude.beta.messages.stream(**asked, messages=messages) as stream:
            reply = stream.get_final_message()
        usage = reply.usage
        if number:
            assert prompts[-1].startswith(prompts[-2] + answers[number - 1])
            assert computed - PAGE <= usage.cache_read_input_tokens <= computed
        computed = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
        assert all(bool(b.thinking) == (display != "omitted") for b in reply.content if b.type == "thinking")
        results = [result("ok", block.id) for block in reply.content if block.type == "tool_use"]
        messages += [{"role": "assistant", "content": reply.content}, user(*results)]
        messages.append({"role": "system", "content": f"Note {number}."})
    assert (reply.stop_reason, reply.content[0].text) == ("end_turn", "They differ.")
    assert "billing" not in prompts[-1] and turn("tool", "ok") + turn("system", "Note 1.") in prompts[-1]
    assert "WARNING" not in caplog.text


def test_blocks_reach_the_prompt(served, prompts):
    hidden = {"type": "redacted_thinking", "data": "x"}
    found = [text("no file"), {"type": "tool_reference", "tool_name": "read"}]
    messages = [
        user(text("One"), text("Two")),
        {"role": "assistant", "content": [hidden, {"type": "thinking", "thinking": "Hm", "signature": "theirs"}]},
        USE,
        user(result(found, is_error=True), text("Go on")),
    ]
    message(served, messages=messages, system="x-anthropic-billing-header: 1\nBe kind.", max_tokens=1)
    assert prompts == [
        turn("system", "Be kind.")
        + turn("user", "One\nTwo")
        + turn("assistant", f"<think>Hm</think>{call('read', path='a')}")
        + turn("tool", "Error: no file\nThe tool read is available.")
        + turn("user", "Go on")
        + "<|im_start|>assistant\n"
    ]


def test_a_final_assistant_message_is_continued(served, prompts):
    with scripted(served, " blue."):
        reply = message(served, messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert prompts[0].endswith("assistant\nIt is") and reply.content[0].text == " blue."


def test_thinking_settings_reach_the_template(served, prompts, caplog):
    message(served, thinking={"type": "disabled"}, output_config={"effort": "low"}, max_tokens=1)
    message(served, thinking={"type": "enabled", "budget_tokens": 1024}, max_tokens=1)
    assert prompts[0].endswith("[low]<|im_start|>assistant\n<think></think>") and prompts[1].endswith("assistant\n")
    assert "budget_tokens is not enforced" in caplog.text


def test_stop_reasons(served):
    with scripted(served, "one two three"):
        stopped = message(served, stop_sequences=["tw"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one ", "stop_sequence", "tw")

    with scripted(served, "x" * 100):
        full = message(served, messages=[user(text("y" * (CONTEXT - 40)))], max_tokens=64000)
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.input_tokens + full.usage.cache_read_input_tokens + full.usage.output_tokens == CONTEXT

    with scripted(served, call("read", path="a" * 50)):
        assert message(served, tools=[READ], max_tokens=60).stop_reason == "max_tokens"


def test_no_tokens_only_fill_the_cache(served):
    asked = {"messages": [user(text("Warm " * 20))]}
    warmed = message(served, max_tokens=0, **asked)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert message(served, max_tokens=1, **asked).usage.cache_read_input_tokens >= 96


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "read"}])
def test_a_forced_call_comes_from_any_model(served, choice):
    reply = message(served, tools=[READ], tool_choice={**choice, "disable_parallel_tool_use": True}, **PLAIN)
    (use,) = reply.content
    assert (reply.stop_reason, use.name) == ("tool_use", "read") and use.input in ({"path": "a"}, {"path": "b"})


def test_tool_choice_limits_calls(served):
    with scripted(served, call("read", path="a") * 2):
        one = message(served, tools=[READ], tool_choice={"type": "auto", "disable_parallel_tool_use": True})
        none = message(served, tools=[READ], tool_choice={"type": "none"})
    assert [block.type for block in one.content] == ["tool_use"]
    assert "tool_use" not in [block.type for block in none.content]


def test_structured_output(served):
    reply = message(served, output_config={"format": {"type": "json_schema", "schema": PATH}}, **PLAIN)
    assert json.loads(reply.content[-1].text) in ({"path": "a"}, {"path": "b"})


def test_server_tools_are_left_out_and_logged_once(served, prompts, caplog):
    for tools in ([SEARCH, READ], [SEARCH, READ], [READ]):
        message(served, tools=tools, max_tokens=1)
    assert len(set(prompts)) == 1 and caplog.text.count("web_search_20250305") == 1


@pytest.mark.parametrize("words", [CONTEXT, 20 * CONTEXT])
def test_an_overflow_is_counted_and_worded_as_anthropic_does(served, claude, words):
    asked = {"model": NAME, "messages": [user(text("y" * words))]}
    length = claude.messages.count_tokens(**asked).input_tokens
    assert length == len(served.engine.tokenizer.encode(turn("user", "y" * words) + "<|im_start|>assistant\n"))
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(**asked, max_tokens=5, stream=True)
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {length} tokens > {CONTEXT - 1} maximum"}
    assert caught.value.body == {"type": "error", "error": error}


def test_a_huge_prompt_is_refused_uncounted(served):
    error = message_refusal(served, messages=[user(text("y" * 1_100_000))])
    assert int(re.fullmatch(r"prompt is too long: at least (\d+) tokens > 1023 maximum", error.message)[1]) > CONTEXT


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"max_tokens": -1}, "max_tokens should be greater"),
        ({"messages": []}, "needs a message"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        ({"messages": [user(text("See"), IMAGE)]}, "messages.0.content.1 has the type 'image'"),
        ({"messages": [user({"type": "document"})]}, "'document'"),
        ({"messages": [*HELLO, USE, user(result([IMAGE]))]}, "messages.2.content.0.content.0 has the type 'image'"),
        ({"messages": [*HELLO, USE, user(result("x", "c2"))]}, "no call before it"),
        ({"messages": [*HELLO, USE]}, "ends in a tool_use"),
        ({"messages": [user({"type": "text"})]}, "messages.0.content.0.text is missing"),
        ({"system": [IMAGE]}, "system.0"),
        ({"tools": [{"name": "x"}]}, "tools.0.input_schema is missing"),
        ({"tools": [SEARCH, READ], "tool_choice": {"type": "tool", "name": "web_search"}}, "cannot run"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "cannot run"),
        ({"stop_sequences": [""]}, "stop_sequences must be"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
    ],
)
def test_refusals(served, body, words):
    error = message_refusal(served, stream=True, **body)
    assert error.type == "invalid_request_error" and words in error.message


@pytest.mark.parametrize("route", [MESSAGES, f"{MESSAGES}/count_tokens"])
def test_an_unknown_model_is_not_found(served, route):
    assert message_refusal(served, 404, route, model="claude-x").type == "not_found_error"
