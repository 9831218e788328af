"""OpenAI's Responses API, through its own client and types."""

import itertools
import json

import openai
import pytest
from openai.types.responses import InputTokenCountResponse

from tests.server.agents.talk import (
    CONTEXT,
    HELLO,
    PAGE,
    PATH,
    RESPONSES,
    call,
    named_events,
    response,
    streamed_response,
    turn,
    without_ids,
)
from tests.server.harness import ALIAS, CHAT, NAME, refusal, scripted

READ = {"type": "function", "name": "read", "parameters": PATH, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
FILES = {"type": "namespace", "name": "fs", "description": "Files.", "tools": [READ]}
PLAIN = {"temperature": 0, "reasoning": {"effort": "none"}}
BUSY = f"<think>Both é.</think>Reading.{call('read', path='a')}{call('patch', input='+x')}"
CALL = {"type": "function_call", "call_id": "c1", "name": "read", "arguments": '{"path": "a"}'}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def said(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def output(text, call_id="c1", kind="function_call"):
    return {"type": f"{kind}_output", "call_id": call_id, "output": text}


def results(reply):
    return [output("ok", item.call_id, item.type) for item in reply.output if item.type.endswith("call")]


def test_the_answer_is_the_chat_routes(served):
    chat = served.whole(CHAT, messages=HELLO, max_tokens=24, temperature=0)
    reply = served.client.responses.create(model=ALIAS, input="Hello there", temperature=0, max_output_tokens=24)
    assert reply.output_text == chat["choices"][0]["message"]["content"]
    assert (reply.model, reply.status, reply.incomplete_details.reason) == (NAME, "incomplete", "max_output_tokens")
    counted = served.client.responses.input_tokens.count(model=NAME, input="Hello there")
    assert counted.input_tokens == reply.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert reply.usage.total_tokens == chat["usage"]["total_tokens"]


def test_a_stream_builds_the_whole_response(served):
    with scripted(served, BUSY):
        whole = response(served, tools=[READ, PATCH])
        events = streamed_response(served, tools=[READ, PATCH])
    thought, message, read, patch = whole.output
    assert (thought.content[0].text, whole.output_text, whole.status) == ("Both é.", "Reading.", "completed")
    assert (read.name, json.loads(read.arguments), patch.name, patch.input) == ("read", {"path": "a"}, "patch", "+x")
    assert whole.usage.output_tokens > whole.usage.output_tokens_details.reasoning_tokens > 7

    def item(kind, part=False):
        steps = [f"{kind}.delta", f"{kind}.done"]
        steps = ["content_part.added", *steps, "content_part.done"] if part else steps
        return ["output_item.added", *steps, "output_item.done"]

    assert [kind for kind, _ in itertools.groupby(event.type.removeprefix("response.") for event in events)] == [
        *("created", "in_progress", *item("reasoning_text", True), *item("output_text", True)),
        *(*item("function_call_arguments"), *item("custom_tool_call_input"), "completed"),
    ]
    final = events[-1].response.output
    assert without_ids(final) == without_ids(whole.output)
    assert [event.item for event in events if event.type == "response.output_item.done"] == final
    for index, text in enumerate([thought.content[0].text, message.content[0].text, read.arguments, patch.input]):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert "".join(event.delta for event in deltas) == text
        assert {event.item_id for event in deltas} == {final[index].id}


def _resent(reply):
    return [item.model_dump(exclude_none=True, exclude={"id", "parsed_arguments"}) for item in reply.output]


def _sealed(reply):
    return [{**item, "content": None} if item["type"] == "reasoning" else item for item in _resent(reply)]


def _referenced(reply):
    return [{"type": "item_reference", "id": item.id} for item in reply.output]


@pytest.mark.parametrize("echo", [_resent, _sealed, _referenced, None])
def test_an_agents_turns_hit_the_cache(served, prompts, echo):
    """With the fields that Codex sends, and each way of handing the history back."""
    items, computed, previous = (
        [said("developer", getattr(echo, "__name__", "stored")), said("user", "Compare.")],
        0,
        None,
    )
    answers = [BUSY.replace("read", "fs__read"), f"<think>Again.</think>{call('fs__read', path='b')}", "They differ."]
    for number, answer in enumerate(answers):
        asked = {
            "model": ALIAS,
            "instructions": "Code.",
            "tools": [{**FILES, "tools": [{**READ, "parameters": None}]}, PATCH, {"type": "web_search"}],
            "tool_choice": "auto",
            "reasoning": {"summary": "auto"},
            "store": echo in (_referenced, None),
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "session",
            "previous_response_id": previous,
        }
        with scripted(served, answer), served.client.responses.stream(**asked, input=items) as stream:
            reply = stream.get_final_response()
        if number:
            assert prompts[-1].startswith(prompts[-2] + answers[number - 1] + "<|im_end|>\n" + turn("tool", "ok"))
            assert computed - PAGE <= reply.usage.input_tokens_details.cached_tokens <= computed
        computed = reply.usage.total_tokens
        assert {(item.namespace, item.name) for item in reply.output if item.type == "function_call"} <= {
            ("fs", "read")
        }
        items, previous = ([*items, *echo(reply), *results(reply)], None) if echo else (results(reply), reply.id)
    assert reply.output_text == "They differ."
    assert "start: X" in prompts[0] and "Files." in prompts[0] and "web_search" not in prompts[0]


def test_tools_that_the_client_finds_stay_loaded(served, prompts):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    with scripted(served, call("tool_search", query="files")):
        first = response(served, tools=[search])
    (asked,) = first.output
    assert (asked.type, asked.arguments) == ("tool_search_call", {"query": "files"})
    found = {"type": "tool_search_output", "call_id": asked.call_id, "tools": [FILES]}
    second = response(served, tools=[search], previous_response_id=first.id, input=[found], max_output_tokens=1)
    more = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "list"}]}
    with scripted(served, call("fs__read", path="a")):
        third = response(served, previous_response_id=second.id, input=[more, *HELLO])
    assert third.output[0].namespace == "fs"
    assert turn("tool", "Tools found: fs__read.") in prompts[-1] and '"name": "list"' in prompts[-1]


def test_a_broken_call_does_not_end_the_session(served, prompts):
    with scripted(served, call("patch", input="rm -r ./build/" + "a" * 50)):
        cut = response(served, tools=[PATCH], max_output_tokens=70)
    assert cut.status == "incomplete" and [item.input for item in cut.output if item.type != "message"] == [""]
    with scripted(served, '<tool_call>\n{"name": "read", "arguments": {"path'):
        assert [(item.type, item.status) for item in response(served, tools=[READ]).output] == [
            ("function_call", "incomplete")
        ]
    response(served, input=[*HELLO, {**CALL, "arguments": '{"path'}, output("Bad JSON")], max_output_tokens=1)
    assert call("read", invalid_json='{"path') in prompts[-1]


def test_stored_responses(served, prompts):
    responses = served.client.responses
    with scripted(served, "Hi"):
        first = responses.create(model=NAME, input="One", instructions="Old", metadata={"k": "v"})
        second = responses.create(model=NAME, input="Two", previous_response_id=first.id)
        assert responses.retrieve(first.id) == first and first.metadata == {"k": "v"}
        responses.delete(first.id)
        unkept = responses.create(model=NAME, input="Three", previous_response_id=second.id, store=False)
    earlier = "".join(turn("user", text) + turn("assistant", "Hi") for text in ("One", "Two"))
    assert prompts[-1].startswith(earlier + turn("user", "Three"))
    for gone in (first, unkept):
        for use in (responses.retrieve, responses.delete, lambda id: responses.create(previous_response_id=id)):
            with pytest.raises(openai.NotFoundError, match="was not found"):
                use(gone.id)
    assert "streamed again" in refusal(served.web.get(f"{RESPONSES}/{second.id}?stream=true"))
    assert "second time" in refusal(served.post(RESPONSES, input=[{"id": second.output[0].id}] * 2))


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "read"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "read"}]},
    ],
)
def test_a_forced_call_comes_from_any_model(served, choice):
    reply = response(served, tools=[PATCH, READ], tool_choice=choice, parallel_tool_calls=False, **PLAIN)
    (made,) = reply.output
    assert made.name == "read" and json.loads(made.arguments) in ({"path": "a"}, {"path": "b"})


def test_structured_output(served):
    reply = response(served, text={"format": {"type": "json_schema", "name": "p", "schema": PATH}}, **PLAIN)
    assert json.loads(reply.output_text) in ({"path": "a"}, {"path": "b"})


def test_effort_reaches_the_template(served, prompts):
    for effort in ("none", "high"):
        response(served, reasoning={"effort": effort}, max_output_tokens=1)
    assert prompts[0].endswith("<think></think>") and prompts[1].endswith("[high]<|im_start|>assistant\n")


def test_logprobs_are_those_of_the_messages_tokens(served):
    asked = {"tools": [READ], "top_logprobs": 2}
    with scripted(served, f"<think>Hm</think>Oké{call('read', path='a')}"):
        rated = response(served, **asked).output[1].content[0].logprobs
        events = streamed_response(served, **asked)
    assert bytes(byte for each in rated for byte in each.bytes) == "Oké".encode()
    streamed = [each for event in events if event.type == "response.output_text.delta" for each in event.logprobs]
    assert [(each.logprob, len(each.top_logprobs)) for each in streamed] == [(each.logprob, 2) for each in rated]

    chat = served.whole(CHAT, messages=HELLO, max_tokens=8, temperature=0, logprobs=True)["choices"][0]["logprobs"]
    plain = response(served, max_output_tokens=8, temperature=0, include=["message.output_text.logprobs"])
    assert [each.model_dump() for each in plain.output[0].content[0].logprobs] == chat["content"]


def test_an_empty_answer_is_an_empty_message(served):
    with scripted(served, ""):
        assert streamed_response(served)[-1].response.output[0].content[0].text == ""


def test_an_answer_is_cut_to_the_room_left(served):
    with scripted(served, "x" * 100):
        reply = response(served, input="y" * (CONTEXT - 40), max_output_tokens=32000)
    assert (reply.status, reply.usage.total_tokens) == ("incomplete", CONTEXT)


def test_an_overflow_is_worded_as_openai_does(served):
    asked = {"model": NAME, "input": "y" * CONTEXT * 20, "stream": True}
    with pytest.raises(openai.BadRequestError, match="Your input exceeds the context window of this model") as caught:
        served.client.responses.create(**asked)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")

    events = named_events(served.web.post(RESPONSES, json=asked, headers={"originator": "codex_cli_rs"}).text)
    assert [event["type"] for event in events] == [
        "response.created",
        "response.in_progress",
        "error",
        "response.failed",
    ]
    assert events[-1]["response"]["error"] == {
        "code": "context_length_exceeded",
        "message": caught.value.body["message"],
    }

    counted = InputTokenCountResponse.model_validate(served.whole(f"{RESPONSES}/input_tokens", **asked), strict=True)
    assert counted.input_tokens == CONTEXT * 20 + response(served, input="", max_output_tokens=1).usage.input_tokens


def test_truncation_drops_the_oldest_turns(served, prompts):
    old = [said(role, f"{number}" * 150) for number in range(5) for role in ("user", "assistant")]
    asked = {"instructions": "Stay.", "truncation": "auto", "max_output_tokens": 2}
    response(served, input=[*old, said("user", "Now")], **asked)
    assert prompts[-1].startswith(turn("system", "Stay.") + turn("user", "2" * 150))

    rounds = [item for n in "1234" for item in ({**CALL, "call_id": n}, output(n * 300, n))]
    response(served, input=[*old, said("user", "Now"), *rounds], **asked)
    kept = turn("user", "Now") + turn("assistant", call("read", path="a")) + turn("tool", "3" * 300)
    assert prompts[-1].startswith(turn("system", "Stay.") + kept)
    assert "exceeds the context" in refusal(served.post(RESPONSES, input=[*old, said("user", "y" * CONTEXT)], **asked))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": None}, "input is missing"),
        ({"input": 5}, "input should be"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "Use previous_response_id"),
        ({"prompt": {"id": "p"}}, "prompt is not supported"),
        ({"n": 2}, "one answer"),
        ({"max_output_tokens": 0}, "max_output_tokens must be"),
        ({"top_logprobs": 50}, "top_logprobs is 50"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input.0.content.0 has the type 'input_image'"),
        ({"input": [*HELLO, CALL, output([IMAGE])]}, "input.2.output.0"),
        ({"input": [*HELLO, output("x")]}, "no call before it"),
        ({"input": [{"type": "compaction"}]}, "'compaction'"),
        ({"input": [{"content": "x"}]}, "input.0.role is missing"),
        ({"tools": [{"type": "function", "function": {"name": "x"}}]}, "tools.0.name is missing"),
        ({"tools": [FILES, {**READ, "name": "fs__read"}]}, "both be called"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "hosted tools"),
        ({"tools": [READ], "tool_choice": {"type": "web_search_preview"}}, "hosted tools"),
        ({"tools": [READ], "tool_choice": {"type": "function", "name": "x"}}, "the tool 'x'"),
        ({"tool_choice": 5}, "tool_choice must be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format must be"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "Give one"),
    ],
)
def test_refusals(served, body, words):
    assert words in refusal(served.post(RESPONSES, **{"input": "Hi", "stream": True, **body}))
