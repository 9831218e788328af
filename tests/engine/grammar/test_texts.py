"""Regexes, choices, grammars and structural tags, on each kind of tokenizer."""

import itertools
import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone import GuidedDecodingParams, LoadstoneError, SamplingParams
from loadstone.engine.grammar.lark import literal
from loadstone.text import Tokenizer
from tests.engine.grammar.walks import Walker, walker
from tests.text import samples

KINDS = ["bytes", "pieces", "smollm", "t5"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pattern", [r"\d{3}-[a-z/]{2,5}", r" [A-Z]\w? , it 's é \.", r"(yes|no)( \?)?", r"[^a]{4}"])
def test_the_text_matches_the_regex(kind, pattern):
    for seed in range(2):
        answer = walker(kind).answer({"regex": pattern}, seed=seed)
        assert re.fullmatch(pattern, answer.text) and answer.finish_reason == "stop"


@settings(max_examples=25)
@given(
    st.lists(samples.texts_of("<|im_end|>", "</s>", '"', "\\", "\0"), min_size=1, max_size=4),
    st.sampled_from(KINDS[:2]),
    st.booleans(),
)
def test_the_text_is_one_of_the_choices(choices, kind, is_chat):
    walk = walker(kind)
    prompt = walk.maker.chat_prompt([{"role": "user", "content": "Hi"}]) if is_chat else walk.maker.token_prompt([1])
    assert walk.answer({"choice": choices}, prompt).text in choices


def test_a_first_space_that_is_dropped_does_not_count():
    t5, choice = walker("t5"), {"choice": ["yes", "no"]}
    answer = t5.answer(choice, wants=t5.ids(["▁yes"]))
    assert (answer.text, answer.token_ids) == ("yes", t5.ids(["▁yes"]))
    assert not t5.admits({"choice": [" yes"]}, ["▁yes"]) and t5.admits({"choice": [" yes"]}, ["▁", "▁yes"])
    assert not walker().admits(choice, ["Ġyes"])


def test_spaces_before_punctuation_are_kept():
    plain = walker().tokenizer
    walk = Walker(Tokenizer(replace(plain._vocabulary, tidies_spaces=True), plain._chats))
    answer = walk.answer({"choice": ["a , b ."]})
    assert (answer.text, walk.tokenizer.decode(answer.token_ids)) == ("a , b .", "a, b.")


@pytest.mark.parametrize("constraint", [{"regex": "(?s:.*)"}, {"grammar": "start: A\nA: ~/a/"}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_control_tokens_and_padding_are_never_text(kind, constraint):
    walk = walker(kind)
    guide = walk.request(constraint, ignore_eos=True).guide
    without_text = [each for each in range(walk.size) if walk.tokenizer._vocabulary.bytes_of(each, True) == b""]
    assert len(without_text) > 37
    assert not [each for each in without_text if int(guide.permitted[each // 32]) >> each % 32 & 1]


def test_a_grammar_reaches_added_tokens_as_text_and_control_tokens_by_name():
    walk = walker()
    marked = {"grammar": f"start: {literal(walk.tokenizer, '<tool_call>a<|tool|>b')}"}
    assert walk.admits(marked, ["<tool_call>", "a", "<|tool|>", "b"])
    assert walk.admits(marked, [*"<tool_call>a", "<|tool|>", "b"])
    assert not walk.admits(marked, ["<tool_call>", *"a<|tool|>b"])
    assert walk.answer({"grammar": 'start: "a" <|tool|>'}, skip_special_tokens=False).text == "a<|tool|>"


def test_the_vocabulary_can_be_indexed_before_the_first_constraint(monkeypatch):
    walk = Walker(walker().tokenizer)
    walk.maker.index_vocabulary()
    monkeypatch.delattr("loadstone.engine.grammar.lexicon.LLTokenizer")
    assert walk.admits({"regex": "7"}, "7")


def gbnf_and_regex(inner):
    def joined(mark):
        return lambda a, b: (f"({a[0]} {mark} {b[0]})", f"(?:{a[1]}{mark}{b[1]})")

    repeats = st.sampled_from(["*", "+", "?", "{2}", "{1,}", "{0,2}"])
    return st.one_of(
        st.builds(joined(""), inner, inner),
        st.builds(joined("|"), inner, inner | st.just(("", ""))),
        st.builds(lambda a, repeat: (a[0] + repeat, f"(?:{a[1]}){repeat}"), inner, repeats),
    )


ATOMS = [
    ('"a"', "a"),
    ('"a-"', "a-"),
    ('""', ""),
    (r'"\x2d"', "-"),
    ("[a-c]", "[a-c]"),
    ("[^a]", "[^a]"),
    ("[a-]", "[-a]"),
    (".", "."),
]
TEXTS = ["".join(chars) for size in range(4) for chars in itertools.product("a-", repeat=size)]


@settings(max_examples=25)
@given(st.recursive(st.sampled_from(ATOMS), gbnf_and_regex, max_leaves=4), st.booleans())
def test_gbnf_has_the_language_of_the_same_regex(pair, is_recursive):
    """The "a" after a rule that may also take it is what a greedy lexer gets wrong."""
    grammar = f'root ::= part "a"{" | [z] root" * is_recursive}\npart ::= {pair[0]}'
    admitted = [text for text in TEXTS if walker().admits({"grammar": grammar}, text)]
    assert admitted == [text for text in TEXTS if re.fullmatch(f"{pair[1]}a", text)]


def test_gbnf_as_people_save_it():
    grammar = '\ufeff# A list\r\nroot ::= "[" ( my-Item ("," my-Item)* )? "]" # "\r\n\r\n'
    grammar += 'my-Item ::= (\r\n  "\\u00e9#/" | [0-9]+ |\r\n  root\r\n) | <|tool|>\r\n'
    assert walker().admits({"grammar": grammar}, "[é#/,[12,[]],<|tool|>]")
    assert not walker().admits({"grammar": grammar}, "[1,]")


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*'"[]()|*{},.-^\\\n a!<>', "root", "::=", "\\x4", "{2}", "<[5]>"]), max_size=8))
def test_broken_gbnf_is_refused_or_runs(parts):
    try:
        walker().answer({"grammar": "root ::= " + "".join(parts)}, max_tokens=2)
    except LoadstoneError as error:
        assert error.param == "structured_outputs"


@pytest.mark.parametrize("trigger", ["<f=", "<tool_call>", "<|tool|>"])
def test_a_structural_tag_binds_only_after_its_trigger(trigger):
    structures = [{"begin": f"{trigger}{name}>", "schema": {"const": name}, "end": "</f>"} for name in "ab"]
    tag = {"structural_tag": json.dumps({"triggers": [trigger], "structures": structures})}
    assert walker().admits(tag, "Just <text>.")
    assert walker().admits(tag, f'So {trigger}b>"b"</f> and {trigger}a>"a"</f>.')
    for wrong in ('a>"b"</f>', 'c>"a"</f>', 'a>"a"'):
        assert not walker().admits(tag, f"So {trigger}{wrong}")


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({}, "exactly one of .* none"),
        ({"json_object": False}, "none"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
        ({"choice": []}, "choice is empty"),
        ({"choice": "ab"}, "choice must be a list"),
        ({"choice": ["\ud800"]}, "surrogate"),
        ({"json": int}, "pydantic"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[]"}, "must be an object"),
        ({"json": {"const": {1}}}, "holds a set"),
        ({"json": '{"items":' * 70 + "{}" + "}" * 70}, "more than 64 levels"),
        ({"json": "[" * 100_000}, "nested too deeply"),
        ({"json": {"$ref": "#"}}, "can never end"),
        ({"json": {"minimum": "é" * 101}}, "cannot be compiled"),
        ({"json_object": True, "whitespace_pattern": " ", "disable_any_whitespace": True}, "contradict"),
        ({"regex": "a(?=b)"}, "look-ahead"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "a" * 600_000}, "limit of 524288"),
        ({"regex": "a?" * 9000}, "8192 optional"),
        ({"grammar": " \n"}, "empty"),
        ({"grammar": 'start: "a"\nb: ('}, r"2\(5\)"),
        ({"grammar": "start: <tool_call>"}, "quotes"),
        ({"grammar": "start: a\na[temperature=0.1]: /a+/"}, "temperature="),
        ({"grammar": 'a ::= "a"'}, "no rule `root`"),
        ({"grammar": '\nroot ::= "a" b'}, "Line 2 .* 'b' is not the name"),
        ({"structural_tag": {"format": {"type": "any_text"}}}, "must have the form"),
        ({"structural_tag": {"triggers": ["a"], "structures": [{"begin": "b", "end": ""}]}}, "no trigger"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(constraint, words):
    with pytest.raises(LoadstoneError, match=words):
        walker().request(constraint)


def test_t5_is_refused_json_at_once():
    with pytest.raises(LoadstoneError, match="no braces"):
        walker("t5").request({"json_object": True})


def test_the_older_names():
    params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["a"], backend="outlines"))
    assert walker().maker.request(walker().maker.text_prompt("Hi"), params).guide is not None
