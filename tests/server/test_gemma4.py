"""Gemma 4's calls and its channel for thought."""

import json

import jsonschema
import pytest

from tests.server.formats import FORMAT, NAMED, STRICT, TOOLS, calling_turn, folder_with, prompt_of, reply, result
from tests.server.harness import CHAT, HELLO, refusal, serving
from tests.text.calling import GEMMA4, GEMMA4_TOKENS, function

THOUGHT, EMPTY = "<|channel>thought\nHm\n<channel|>", "<|channel>thought\n<channel|>"
THINKS = {"reasoning_effort": "high"}
RED, BLUE = ("paint", '{"coats": 2, "colour": "r\\"e,d}\\n"}'), ("paint", '{"colour": ""}')
NODE = {"properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}, "required": ["next"]}
NESTED = {
    "type": "object",
    "properties": {
        "wet": {"type": ["boolean", "null"]},
        "code": {"type": "string", "pattern": "^[a-c/]+$", "maxLength": 3},
        "a:b": {"type": "integer", "minimum": -3, "maximum": 40},
        "rooms": {
            "type": "array",
            "items": {"type": "object", "properties": {"kind": {"enum": ["hall", 7, [1]]}}, "required": ["kind"]},
            "minItems": 1,
            "maxItems": 3,
        },
        "chain": {"$ref": "#/$defs/node"},
    },
    "required": ["code", "rooms", "chain", "a:b"],
    "additionalProperties": False,
    "$defs": {"node": {"type": "object", **NODE}},
}


def call(arguments):
    return "<|tool_call>call:paint" + arguments.replace("'", '<|"|>') + "<tool_call|>"


CALLS = call("""{coats:2,colour:'r"e,d}\n'}""") + call("{colour:''}")


@pytest.fixture(scope="module")
def model(tiny_folder, tmp_path_factory):
    folder = folder_with(tiny_folder, tmp_path_factory.mktemp("gemma4"), GEMMA4_TOKENS)
    with serving(folder, {"trust_request_chat_template": True}, chat_template=GEMMA4, max_model_len=1024) as served:
        yield served


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"tools": STRICT}])
def test_calls_follow_thought_and_end_where_results_would_begin(model, options):
    given = reply(model, f"{THOUGHT}{CALLS}<|tool_response>never", **{"tools": TOOLS, **THINKS, **options})
    assert given == ("Hm", "", [RED, BLUE], "tool_calls")


@pytest.mark.parametrize(
    ("script", "options", "reasoning"),
    [
        (f"{THOUGHT}Hi", THINKS, "Hm"),
        (f"{EMPTY}Hi", {}, ""),
        (f"H{THOUGHT}i{EMPTY}", {}, "Hm"),
        ("Hi<channel|>", {}, ""),
    ],
)
def test_the_channel_stays_out_of_the_content_wherever_it_opens(model, script, options, reasoning):
    assert reply(model, f"{script}<turn|>never", **options) == (reasoning, "Hi", [], "stop")


def test_calls_may_end_a_thought(model):
    script = f"<|channel>thought\nHm{CALLS}<|tool_response>"
    assert reply(model, script, tools=TOOLS, **THINKS) == ("Hm", "", [RED, BLUE], "tool_calls")


def test_a_constraint_follows_thought_only_if_thinking_is_on(model):
    script = THOUGHT + '{"n":1}<turn|>'
    assert reply(model, script, response_format=FORMAT, **THINKS) == ("Hm", '{"n":1}', [], "stop")
    assert reply(model, script, response_format=FORMAT, temperature=0)[0] == ""


def test_a_random_model_is_forced_into_nested_arguments(model):
    tools = [function("paint", NESTED, strict=True)]
    for choice in model.whole(CHAT, messages=HELLO, tools=tools, tool_choice=NAMED, n=8, seed=1)["choices"]:
        (made,) = choice["message"]["tool_calls"]
        jsonschema.validate(json.loads(made["function"]["arguments"]), NESTED)


def test_values_that_a_schema_leaves_open_are_admitted(model):
    tools = [function("paint", {"properties": {"any": {}, "map": {"type": "object"}}})]
    script = call("{any:[1.5,true,null,'x',{}],map:{a b:{c:[]},d:-2}}") + "<|tool_response>"
    ((_, arguments),) = reply(model, script, tools=tools, tool_choice="required")[2]
    assert json.loads(arguments) == {"any": [1.5, True, None, "x", {}], "map": {"a b": {"c": []}, "d": -2}}


@pytest.mark.parametrize(
    ("schema", "word"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "date"}, "format"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"$ref": "#/nowhere"}, "$ref"),
        ({"type": "str"}, "the type str"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_the_tool_is_strict(model, schema, word):
    def forced(strict):
        tools = [function("paint", {"properties": {"a": schema}}, strict=strict)]
        return model.post(CHAT, messages=HELLO, tools=tools, tool_choice=NAMED, max_tokens=2)

    assert f"{word} cannot be enforced" in refusal(forced(True))
    assert forced(False).status_code == 200


def test_branches_that_multiply_a_schema_are_refused(model):
    schema = {"pattern": "a" * 100_000, "anyOf": [{"minLength": size} for size in range(1000)]}
    tools = [function("paint", {"properties": {"a": schema}})]
    assert "Give fewer or smaller ones" in refusal(model.post(CHAT, messages=HELLO, tools=tools, tool_choice=NAMED))


def test_text_stays_ahead_of_the_calls_and_the_turn_stays_open(model):
    turn = calling_turn({"coats": 1}, content="On it.", reasoning="Hm")
    prompt, _ = prompt_of(model, [*HELLO, turn, result(0, "Dry")], tools=TOOLS)
    response = '<|tool_response>response:paint{value:<|"|>Dry<|"|>}<tool_response|>'
    assert prompt.endswith(f"<|turn>model\n{THOUGHT}On it.{call('{coats:1}')}{response}")


def test_a_template_may_take_results_as_part_of_the_turn(model):
    first = GEMMA4.replace("messages if m.role != 'tool'", "messages").replace(
        "{% for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}",
        "{% for r in m.tool_responses %}{% for c in [{'function': r}] %}",
    )
    chat = [*HELLO, calling_turn({"coats": 1}), result(0, "Dry")]
    prompt, _ = prompt_of(model, chat, tools=TOOLS, chat_template=first.replace("r.content", "r.response"))
    assert prompt.endswith('<tool_call|><|tool_response>response:paint{value:<|"|>Dry<|"|>}<tool_response|>')


def test_no_text_can_forge_a_marker(model):
    def control_ids(text):
        chat = [{"role": "user", "content": text}, calling_turn({"colour": text}, reasoning=text), result(0, text)]
        tokens = model.engine.tokenizer.convert_ids_to_tokens(prompt_of(model, chat, tools=TOOLS)[1])
        return [each for each in tokens if each in GEMMA4_TOKENS]

    assert control_ids("".join(GEMMA4_TOKENS)) == control_ids("Plain")
