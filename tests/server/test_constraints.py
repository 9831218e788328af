"""Constraints on OpenAI's routes, over a real socket."""

import json
import re
from typing import Literal

import pydantic
import pytest

from tests.server.harness import CHAT, COMPLETIONS, HELLO, refusal, scripted, serving

SCHEMA = {"enum": [[1], [2]]}
COMPACT = r"\[\s*[12]\s*\]"


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    stars: int = pydantic.Field(ge=1, le=5)


@pytest.fixture(scope="module")
def served(tiny_folder):
    with serving(tiny_folder, max_model_len=512) as server:
        yield server


def test_openais_client_parses_into_a_model(served):
    asked = {"model": "other", "messages": HELLO, "response_format": Verdict, "seed": 1}
    reply = served.client.chat.completions.parse(**asked, n=2)
    assert [(type(each.message.parsed), each.finish_reason) for each in reply.choices] == [(Verdict, "stop")] * 2
    with served.client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == reply.choices[0].message.parsed


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}}, COMPACT),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, COMPACT),
        ({"response_format": {"type": "json_object"}, "guided_json": json.dumps(SCHEMA)}, COMPACT),
        ({"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": True}}, r"\[[12]\]"),
        ({"structured_outputs": {"choice": ["é", "no"]}, "response_format": {"type": "text"}}, "é|no"),
        ({"guided_json": SCHEMA, "guided_whitespace_pattern": "\t"}, r"\[\t?[12]\t?\]"),
        ({"guided_regex": r"\d{3}", "guided_decoding_backend": "outlines", "grammar": ""}, r"\d{3}"),
        ({"guided_choice": ["a b"]}, "a b"),
        ({"guided_grammar": 'start: "a" /[0-9]/'}, r"a\d"),
        ({"grammar": 'root ::= "a" [0-9]'}, r"a\d"),
        ({"json_schema": SCHEMA}, COMPACT),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_each_spelling_on_both_routes(served, fields, pattern):
    chat = served.whole(CHAT, messages=HELLO, seed=1, **fields)["choices"][0]
    text = served.whole(COMPLETIONS, prompt="Hi", seed=1, max_tokens=200, **fields)["choices"][0]
    assert re.fullmatch(pattern, chat["message"]["content"]) and re.fullmatch(pattern, text["text"])
    assert chat["finish_reason"] == text["finish_reason"] == "stop"


def test_json_mode_and_structural_tags_overrule_the_model(served):
    def said(script, response_format):
        with scripted(served, script):
            reply = served.whole(CHAT, messages=HELLO, response_format=response_format, max_tokens=len(script), seed=1)
        return reply["choices"][0]["message"]["content"]

    assert said('x"a":1} and more', {"type": "json_object"}) == '{"a":1}'
    structure = {"begin": "<f=a>", "schema": {"const": 1}, "end": "</f>"}
    tag = {"type": "structural_tag", "triggers": ["<f="], "structures": [structure]}
    assert said("So <f=b>2</f>.", tag) == "So <f=a>1</f>."


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "schema is missing"),
        ({"response_format": {"type": "text", "schema": {}}}, "type must be"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}}, "uniqueItems"),
        ({"structured_outputs": {"json_schema": SCHEMA}}, "no field 'json_schema'"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"json_object": 0}}, "true or false"),
        ({"guided_regex": "a", "grammar": 'root ::= "a"'}, "both constrain"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_choice": [1]}, "list of at most"),
        ({"grammar": "root ::= a"}, "not the name of a rule"),
        ({"grammar_lazy": True}, "should be False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_come_before_a_stream_and_name_the_field(served, fields, words):
    for route, body in ((CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hi"})):
        reply = served.post(route, stream=True, **body, **fields)
        assert words in refusal(reply) and reply.json()["param"] == list(fields)[-1]


def test_a_limit_that_is_passed_midway_is_the_clients_error(served):
    reply = served.post(COMPLETIONS, prompt="Hi", max_tokens=50, guided_regex="x" * 9 + "a?b?" * 400)
    assert "more work for one token" in refusal(reply)
    assert served.whole(COMPLETIONS, prompt="Hi", guided_choice=["ok"])["choices"][0]["text"] == "ok"
