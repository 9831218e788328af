"""Answers that are drawn at random under a schema are valid by the jsonschema package."""

import datetime
import decimal
import enum
import json
import pathlib
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone import LoadstoneError
from loadstone.engine.grammar import json_rule
from tests.engine.grammar.walks import walker


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, ge=1, le=9, description="How many are left")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    puppies: list["Dog"] = pydantic.Field([], max_length=1)


class Size(enum.Enum):
    SMALL, LARGE = "small", "groß"


class Home(pydantic.BaseModel):
    title: str = pydantic.Field(max_length=8)
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    size: Size | None
    since: datetime.date
    key: pydantic.UUID4
    folder: pathlib.Path
    rent: decimal.Decimal
    spot: tuple[int, bool]
    counts: dict[Literal["a", "b"], int]


ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "mail": {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)([a-c.]{0,6})[a-c]@([a-c]\.)+[a-c]{2}$"},
        "count": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "tags": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
        "note": {"anyOf": [{"not": {}}, {"type": "null"}]},
        "again": {"$ref": "#/properties/count"},
        "list": {"type": "array", "items": {"const": 1}, "uniqueItems": False, "maxItems": 2},
    },
    "required": ["mail", "count", "tags", "note", "again", "list"],
    "additionalProperties": False,
}


def drawn(schema, kind="bytes", seed=0, **options):
    walk = walker(kind)
    closers = walk.tokenizer.convert_tokens_to_ids([*'"}],'] if kind != "pieces" else [f"<0x{c:X}>" for c in b'"}],'])
    answer = walk.answer({"json": schema, **options}, liking=closers, seed=seed, max_tokens=2000)
    assert answer.finish_reason == "stop"
    return answer.text


@pytest.mark.parametrize(("kind", "seeds"), [("bytes", 3), ("pieces", 3), ("smollm", 1)])
def test_what_pydantic_and_zod_emit(kind, seeds):
    for seed in range(seeds):
        text = drawn(Home, kind, seed)
        jsonschema.validate(json.loads(text), Home.model_json_schema())
        assert json.loads(text)["key"][14] == "4" and text[0] + text[-1] == "{}"
        jsonschema.validate(json.loads(drawn(json.dumps(ZOD), kind, seed)), ZOD)


NAMES = st.sampled_from(["a", "title", "default", "not", "é", 'q"', "a b"])
LEAVES = st.one_of(
    st.sampled_from([{"type": "null"}, {"type": ["boolean", "integer"]}, {"type": "string", "pattern": r"^\d{2}-\w$"}]),
    st.builds(
        lambda low, span: {"type": "number", "exclusiveMinimum": low, "maximum": low + span},
        st.integers(-99, 99),
        st.integers(1, 9),
    ),
    st.builds(lambda least: {"type": "string", "minLength": least, "maxLength": least + 1}, st.integers(0, 3)),
    st.builds(
        lambda values: {"enum": values}, st.lists(st.text(max_size=3) | st.integers(-9, 9), min_size=1, max_size=3)
    ),
)


def containers(inner):
    def record(properties, others):
        return {"type": "object", "properties": properties, "required": list(properties)[::2]} | others

    return st.one_of(
        st.builds(
            record,
            st.dictionaries(NAMES, inner, max_size=3),
            st.sampled_from([{}, {"additionalProperties": {"type": "null"}}]),
        ),
        st.builds(lambda item: {"type": "array", "items": item, "minItems": 1, "maxItems": 2}, inner),
        st.builds(lambda parts: {"anyOf": parts}, st.lists(inner, min_size=1, max_size=3)),
    )


@settings(max_examples=25)
@given(st.recursive(LEAVES, containers, max_leaves=5), st.sampled_from(["bytes", "pieces"]), st.integers(0, 99))
def test_any_schema(schema, kind, seed):
    jsonschema.validate(json.loads(drawn(schema, kind, seed), parse_float=decimal.Decimal), schema)


KEYWORDS = [
    *("type", "properties", "required", "items", "prefixItems", "allOf", "anyOf", "oneOf", "$ref", "$defs", "not"),
    *("enum", "const", "format", "pattern", "maximum", "minimum", "maxItems", "minProperties", "propertyNames"),
    *("additionalProperties", "patternProperties", "discriminator", "propertyName", "uniqueItems", "x-guidance"),
]
SCALARS = st.sampled_from([None, True, 0, 2, -1.5, 10**400, 1e300, float("inf"), "object", "#", "uuid4", "(", "\ud800"])
JUNK = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from(KEYWORDS), JUNK, max_size=4))
def test_junk_is_refused_or_runs_and_never_fails_a_lenient_rule(schema):
    assert json_rule(schema, lenient=True).startswith("%json")
    try:
        walker().answer({"json": schema}, max_tokens=3)
    except LoadstoneError as error:
        assert error.param == "structured_outputs"


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems at #/properties/x"),
        ({"not": {"type": "null"}}, "not at"),
        ({"if": {}, "then": {}}, "if at"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"propertyNames": {"maxLength": 3}}, "propertyNames"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"type": "string", "format": "regex"}, "format at"),
        ({"type": "string", "pattern": "a(?=b)"}, "pattern at"),
        ({"type": "string", "pattern": r"(a)\1"}, "pattern"),
        ({"const": 2**53 + 1}, "const at"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"type": "object", "properties": {k: {}}, "required": [k]} for k in "ab"]}, "oneOf"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "thing"}, "thing"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_named_or_with_lenience_dropped(part, named):
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "type": "object", "properties": {"x": part}}
    with pytest.raises(LoadstoneError, match=r"cannot be enforced") as refusal:
        walker().request({"json": schema})
    assert named in str(refusal.value) and "\n" not in str(refusal.value)
    lenient = {"grammar": f"start: {json_rule(schema, lenient=True)}"}
    assert walker().admits(lenient, "{}") and not walker().admits(lenient, "[]")


def test_lenience_keeps_what_it_can():
    part = {"type": "array", "uniqueItems": True, "items": {"type": "string", "pattern": "(?!a)"}}
    rule = {"grammar": "start: " + json_rule({"type": "object", "properties": {"x": part}}, lenient=True)}
    assert walker().admits(rule, '{"x":["a","a"]}') and not walker().admits(rule, '{"x":[1]}')


@pytest.mark.parametrize("odd", [{"type": "string", "pattern": r"\bz"}, {"type": "str"}, {"$ref": "#/$defs/Gone"}])
def test_one_part_that_does_not_compile_leaves_the_rest_enforced(odd):
    properties = {"x": odd, "n": {"$ref": "#/$defs/N"}}
    schema = {"type": "object", "properties": properties, "required": ["n"], "$defs": {"N": {"type": "integer"}}}
    rule = {"grammar": f"start: {json_rule(schema, lenient=True)}"}
    assert [walker().admits(rule, text) for text in ('{"x":"a","n":1}', "{}", '{"n":"1"}')] == [True, False, False]


@pytest.mark.parametrize(
    ("limits", "admitted", "refused"),
    [
        ({"pattern": r"^[^[\]]+$"}, "a", "["),
        ({"pattern": "^[a[b]c]$"}, "[c]", "c"),
        ({"pattern": "^[a&&b~~]$"}, "&", "c"),
        ({"pattern": r"^\[[^]$"}, "[a", "a"),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "date-time"}, "2000-02-29T23:59:59Z", "1900-02-29T00:00:00Z"),
        ({"format": "date-time"}, "2023-12-31T00:00:00Z", "2023-02-28T10:00:60Z"),
        ({"format": "time"}, "20:53:59Z", "20:53:60Z"),
        ({"$ref": "#/$defs/Page[é]", "$defs": {"Page[é]": {"const": "a"}}}, "a", "b"),
    ],
)
def test_strings_keep_to_what_json_schema_means(limits, admitted, refused):
    constraint = {"json": {"type": "string", **limits}}
    assert walker().admits(constraint, json.dumps(admitted)) and not walker().admits(constraint, json.dumps(refused))


@pytest.mark.parametrize(
    ("options", "admitted", "refused"),
    [
        (
            {},
            ['{"a":1}', '{ "a": 1 }', '{\n    "a": 1\n}'],
            ['{  "a":1}', '{\n\n"a":1}', "{\n" + " " * 41 + "}", " {}", "{} "],
        ),
        ({"disable_any_whitespace": True}, ['{"a":1}'], ['{"a": 1}']),
        ({"whitespace_pattern": r"\t{2}"}, ['{\t\t"a":1}'], ['{"a": 1}', '{\t\t\t\t"a":1}']),
    ],
)
def test_whitespace_is_bounded(options, admitted, refused):
    constraint = {"json_object": True, **options}
    assert [text for text in admitted + refused if walker().admits(constraint, text)] == admitted


def test_unlisted_properties_come_only_where_the_schema_calls_for_them():
    def admits(schema, text, **options):
        return walker().admits({"json": schema, **options}, text)

    plain, both = {"type": "object", "properties": {"a": {"type": "null"}}}, '{"a":null,"b":1}'
    assert admits(plain, '{"a":null}') and not admits(plain, both)
    assert admits(plain | {"additionalProperties": True}, both) and admits(plain | {"required": ["b"]}, both)
    merged = {"allOf": [plain, {"properties": {"b": {}}}]}
    assert admits(merged, both) and not admits(merged, both, disable_additional_properties=True)
    assert not admits(plain | {"additionalProperties": True}, r'{"\u0061":1}')


def test_strings_take_unicode_escapes_and_bounds_stay_exact():
    assert walker().admits({"json": {"type": "string"}}, json.dumps("é🦙"))
    bounded = {"json": {"type": "integer", "minimum": 0, "maximum": 2**62 - 1}}
    assert walker().admits(bounded, str(2**61)) and not walker().admits(bounded, str(2**62))
    assert walker().admits({"json": {"type": "number", "maximum": 1.7976931348623157e308}}, "1.5")


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    chain = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(2000)}
    assert walker().admits({"json": {"$ref": "#/$defs/d0", "$defs": {**chain, "d2000": {}}}}, "[[]]")
