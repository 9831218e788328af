import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.errors import SettingsError
from loadstone.text import Reasoning, check_parsers
from loadstone.text.answer import AnswerParser
from loadstone.text.calls.body import words_of
from loadstone.text.calls.formats import FORMATS, HERMES
from loadstone.text.calls.reading import Calling
from loadstone.text.calls.tool import Tool, type_name
from loadstone.text.parts import CallArguments, Said, Thought
from tests.text.calling import PAINT, RED, read
from tests.text.samples import quick

ALL = list(dict.fromkeys(each for formats in FORMATS.values() for each in formats))
(LLAMA,), (XML,), (PYTHONIC,) = (FORMATS[name] for name in ("llama3_json", "qwen3_coder", "pythonic"))
MISTRAL, MISTRAL_LIST, _ = FORMATS["mistral"]
THINK = Reasoning("<think>", "</think>", opened=False)
CALL, PAINTED = HERMES.write([("paint", RED)]), ("paint", json.dumps(RED))

texts = st.text("a \n\"'\\{}[](),<>`=é🦙", max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from([0.5, "7", "null"]) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


def cut(text, sizes):
    pieces, at = [], 0
    while at < len(text):
        pieces.append(text[at : at + sizes[len(pieces) % len(sizes)]])
        at += len(pieces[-1])
    return pieces


@quick
@given(st.sampled_from(ALL), st.dictionaries(st.sampled_from(["a", "b_2", "name"]), values), st.integers(1, 3))
def test_what_is_written_is_read_back(format, arguments, count):
    schema = {"properties": {key: {"type": type_name(value)} for key, value in arguments.items()}}
    calls, whole = read(list(format.write([("paint", arguments)] * count)), format, schema=schema)
    assert whole and [(name, json.loads(text)) for name, text in calls] == [("paint", arguments)] * count


@settings(quick, max_examples=250)
@given(st.sampled_from(ALL), st.randoms(use_true_random=True))
def test_any_cut_of_any_answer_gives_the_same_parts(format, random):
    right = format.write([("paint", RED), ("paint", {"colour": 'a"\n'})])
    scraps = [*words_of(format.markers), "<think>", "</think>", " ", "\n", "Hi", '"', "\\", "{", "}", "<hid>", "'''"]
    text = "".join(random.choice([right, right, right[: random.randrange(len(right))], *scraps[-8:]]) for _ in range(3))
    for _ in range(random.randrange(4)):
        at = random.randrange(len(text) + 1)
        text = text[:at] + random.choice(scraps) + text[at + random.randrange(3) :]
    options = {"reasoning": random.choice([None, THINK]), "hidden": ["<hid>"], "parallel": random.random() < 0.8}
    parts, whole = read(text, format, **options)
    for sizes in ([1], [random.randint(1, 9) for _ in range(5)]):
        assert read(cut(text, sizes), format, **options) == (parts, whole)
    assert not whole or all(isinstance(json.loads(part[1]), dict) for part in parts if isinstance(part, tuple))


@pytest.mark.parametrize("format", ALL, ids=lambda format: format.write([("f", {})])[:24])
def test_a_call_that_is_cut_off_is_never_lost_nor_taken_for_whole(format):
    text = format.write([("paint", RED)])
    for length in range(1, len(text)):
        (first, *rest), whole = read(text[:length], format)
        if isinstance(first, Said):
            assert (first.text, rest, whole) == (text[:length], [], False)
        elif whole:
            assert (first, rest) == (PAINTED, [])
        else:
            assert first[0] == "paint" and first[1].startswith("{") and not first[1].endswith("}")


@pytest.mark.parametrize(
    ("format", "text", "parts"),
    [
        (HERMES, f"I paint.\n\n{CALL}\nThen I rest. ", [Said("I paint."), PAINTED, Said("\nThen I rest. ")]),
        (HERMES, CALL.replace("\n", "") + "\n", [PAINTED]),
        (HERMES, CALL.removesuffix("</tool_call>") + CALL, [PAINTED, PAINTED]),
        (HERMES, CALL.replace("}}", "}"), [PAINTED]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "paint"}', [("paint", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "other"}</tool_call>', [("other", "{}")]),
        (HERMES, r'<tool_call>{"name": "paint", "arguments": "{\"a\": 1}"}', [("paint", '{"a": 1}')]),
        (
            HERMES,
            '<tool_call>{"name": "paint", "arguments": {"a": "</tool_call>\n"}}',
            [("paint", r'{"a": "</tool_call>\n"}')],
        ),
        (HERMES, f"Use <tool_call> so: {CALL}", [Said("Use <tool_call> so:"), PAINTED]),
        (
            LLAMA,
            ' {"type": "function", "name": "paint", "parameters": {}}\n{"name": "paint", "parameters": {}}',
            [("paint", "{}")] * 2,
        ),
        (LLAMA, 'So: <|python_tag|>{"name": "other", "parameters": {}}', [Said("So:"), ("other", "{}")]),
        (MISTRAL, "On it[TOOL_CALLS]paint[CALL_ID]a1b2c3d4e[ARGS]{}", [Said("On it"), ("paint", "{}")]),
        (MISTRAL_LIST, '[TOOL_CALLS] [{"name": "paint", "arguments": {}, "id": "a1b2c3d4e"}]', [("paint", "{}")]),
        (
            PYTHONIC,
            "[paint(a='''x,\n)''', b=(1, None), c={'k': true},)]",
            [("paint", r'{"a": "x,\n)", "b": [1, null], "c": {"k": true}}')],
        ),
    ],
)
def test_calls_as_models_really_write_them(format, text, parts):
    assert read(text, format) == (parts, True)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, "  No call, and a < sign.\n"),
        (HERMES, "<tool_call>\npaint it red\n</tool_call>"),
        (HERMES, '<tool_call>{"name": 5, "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "paint", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "paint", "colour": "red"}</tool_call>'),
        (HERMES, '<tool_call>{"arguments": ' + "[" * 5000 + "]" * 5000 + ', "name": "paint"}'),
        (LLAMA, '{"name": "Ann", "parameters": {}}'),
        (LLAMA, 'It looks like {"name": "paint", "parameters": {}}'),
        (PYTHONIC, "[1, 2] and [print(x=1)]"),
        (PYTHONIC, '[paint("red")]'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_no_call_stays_as_written(format, text):
    assert read(text, format) == ([Said(text)], False)


@pytest.mark.parametrize(
    ("format", "text", "parts"),
    [
        (HERMES, '<tool_call>{"name": "paint", "arguments": {"a": red}}', [("paint", '{"a": red}'), Said("}")]),
        (HERMES, '<tool_call>{"name": "paint", "arguments": {"a": NaN}', [("paint", '{"a": NaN}')]),
        (
            HERMES,
            '<tool_call>{"name": "paint", "arguments": {"a": 1</tool_call>',
            [("paint", '{"a": 1'), Said("</tool_call>")],
        ),
        (HERMES, '<tool_call>{"name": "paint", "arguments": {}, "a": 1}', [("paint", "{}"), Said(', "a": 1}')]),
        (PYTHONIC, "[paint(a=1, b=open('x'))]", [("paint", '{"a": 1'), Said(", b=open('x'))]")]),
        (PYTHONIC, "[paint(a=1e999)]", [("paint", "{"), Said("1e999)]")]),
    ],
)
def test_a_call_that_goes_wrong_is_passed_on_but_not_as_whole(format, text, parts):
    assert read(text, format) == (parts, False)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 007\n", " 007\n"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "2", 2),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', null]", ["a", None]),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"anyOf": [{"$ref": "#/properties/a"}, {"type": "integer"}]}, "1", 1),
        ({}, '{"k": 1}', {"k": 1}),
    ],
)
def test_the_schema_gives_a_tagged_value_its_type(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}
    ((_, arguments),), _ = read(XML.write([("paint", {"a": text})]), XML, schema=parameters)
    assert arguments == json.dumps({"a": value})


@pytest.mark.parametrize("nothing", ["null", '""'])
def test_a_call_may_have_nothing_for_its_arguments(nothing):
    text = f'<tool_call>{{"name": "paint", "arguments": {nothing}}}</tool_call>'
    assert read(text, HERMES) == ([("paint", "{}")], True)


def test_later_calls_are_left_out_unless_parallel():
    assert read(CALL + HERMES.write([("other", {})]), HERMES, parallel=False) == ([PAINTED], True)


def test_calls_may_end_reasoning_that_is_never_closed():
    for pieces in (f"<think>Hm.\n{CALL}\n", list(f"<think>Hm.\n{CALL}\n")):
        assert read(pieces, HERMES, THINK) == ([Thought("Hm."), PAINTED], True)
    for thought in (f"Hm. {CALL} Or not", f"Hm. {CALL[:-20]}"):
        assert read(f"<think>{thought}", HERMES, THINK) == ([Thought(thought)], False)


def test_a_call_inside_reasoning_is_not_a_call():
    assert read(f"<think>{CALL}</think>No.", HERMES, THINK) == ([Thought(CALL), Said("No.")], False)


@pytest.mark.parametrize("format", [HERMES, MISTRAL, XML])
def test_a_string_streams_as_it_is_written(format):
    parser = AnswerParser(None, Calling(format, {"paint": Tool("paint", PAINT)}))
    parser.push(format.write([("paint", {"colour": "@"})]).partition("@")[0])
    assert parser.push("crimson") == [CallArguments(0, "crimson")]


@pytest.mark.parametrize(
    ("start", "repeated"),
    [("", " "), ("<think>", "</thin"), ("", "<tool_call>"), ("", '<tool_call>{"id": "'), (CALL[:-20], "x"), ("", CALL)],
)
def test_the_work_grows_as_the_text_does(start, repeated):
    def characters_held(count):
        """Summed over every call in the parser, of the strings that it is given and that it returns."""
        total = 0

        def note(frame, event, result):
            nonlocal total
            total += 1 + sum(len(each) for each in (*frame.f_locals.values(), result) if isinstance(each, str))

        pieces = [start, *[repeated] * count]
        sys.setprofile(note)
        try:
            read(pieces, HERMES, THINK)
        finally:
            sys.setprofile(None)
        return total

    assert characters_held(160) < 4.5 * characters_held(40)


def test_an_unknown_parser_is_refused_with_the_known_ones():
    check_parsers(tool_call_parser="llama3_json", reasoning_parser="qwen3")
    check_parsers(tool_call_parser="hf", reasoning_parser="hf")
    with pytest.raises(SettingsError, match=r"(?s)'hermez'.*hermes.*--reasoning-parser is 'r1'.*deepseek_r1"):
        check_parsers(tool_call_parser="hermez", reasoning_parser="r1")
