"""Where a constrained answer begins, after reasoning, and where it may end."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.text import Reasoning
from tests.engine.grammar.walks import Walker, walker

END = ["<|endoftext|>"]
WORDS = {"regex": r"[a-z]+(\n[a-z]+)*\."}
MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<plan>", "</plan>")]


def said(constraint, *parts, walk=None, prompt=None, **params):
    walk = walk or walker()
    answer = walk.answer(constraint, prompt, wants=walk.ids(*parts), **params)
    return answer.text, answer.finish_reason, answer.stop_reason


@pytest.mark.parametrize("params", [{}, {"ignore_eos": True}, {"min_tokens": 9}, {"max_tokens": 3}], ids=str)
def test_a_complete_text_stops_at_once(params):
    assert said(WORDS, "ab.cd", **params) == ("ab.", "stop", None)


def test_a_cut_text_says_so():
    assert said(WORDS, "ab.", max_tokens=2) == ("ab", "length", None)


def test_any_end_token_ends_a_valid_text_and_none_an_invalid_one():
    tokenizer, digits = walker().tokenizer, {"regex": r"\d{2,}"}
    ends = ["<|endoftext|>", "<|im_end|>", "<tool_call>"]
    walk = Walker(tokenizer, end_ids=tokenizer.convert_tokens_to_ids(ends))
    for end in ends:
        assert said(digits, "345", [end], walk=walk) == ("345", "stop", None)
        assert end not in said({"regex": ".{30}"}, "3", [end], walk=walk)[0]
    assert len(said(digits, "34", END, min_tokens=5, max_tokens=5)[0]) >= 5
    assert said(digits, "34", END, ignore_eos=True, max_tokens=9)[1] == "length"


def test_a_stop_token_is_text_until_the_text_is_valid():
    (newline,) = walker().ids("\n")
    assert said(WORDS, "a\nb.", stop_token_ids=[newline]) == ("a\nb.", "stop", None)
    assert said({"regex": "a\nb+"}, "a\nb\n", stop_token_ids=[newline]) == ("a\nb", "stop", newline)
    assert said({"regex": "(a\n)+"}, ["a", "Ċ", "a"], stop_token_ids=[newline]) == ("a\n", "stop", None)


def test_a_stop_string_cuts_only_where_it_leaves_a_valid_text():
    sentences = {"regex": r"([a-z\n]+\.)+"}
    assert said(sentences, "a\nb", [".Ċ"], "c.", stop="\n") == ("a\nb.", "stop", "\n")
    assert said(sentences, "a.b.", END, stop=".") == ("a.b.", "stop", None)
    assert said(sentences, "a.b.", stop=".", include_stop_str_in_output=True) == ("a.", "stop", ".")


@settings(max_examples=25)
@given(st.lists(st.text("a.\n", min_size=1, max_size=3), max_size=3), st.booleans(), st.integers(0, 999))
def test_no_stop_string_breaks_the_text(stop, include, seed):
    walk, pattern = walker(), r"([a\n]{1,3}\.){1,4}"
    answer = walk.answer({"regex": pattern}, seed=seed, stop=stop, include_stop_str_in_output=include)
    assert re.fullmatch(pattern, answer.text)


def test_an_end_of_turn_that_is_text():
    prompt = walker().maker.chat_prompt([{"role": "user", "content": "Hi"}])
    end = prompt.turn_end.text
    assert prompt.turn_end.token_id is None
    assert said({"regex": "[a-z]+"}, ["Ġyes"], end, prompt=prompt) == ("yes", "stop", None)
    assert said({"regex": "(?s:.*)"}, "b", [".Ċ"], end[1:], prompt=prompt) == ("b.", "stop", None)
    assert said({"regex": "[^!]*!"}, f"a{end}!", prompt=prompt) == (f"a{end}!", "stop", None)


def reasoning(start, end, opened):
    return replace(walker().maker.text_prompt("Hi"), reasoning=Reasoning(start, end, opened))


@pytest.mark.parametrize(("start", "end"), MARKERS)
def test_the_constraint_comes_after_reasoning(start, end):
    def admits(text, opened):
        return walker().admits({"regex": "<?[0-9]"}, text, prompt=reasoning(start, end, opened))

    thought = f"Hm, {end[:-2]} <{end}"
    assert admits(f"{thought}7", True) and admits(f"{thought}\n\n<7", True)
    assert admits(f"{start}{thought}\n7", False) and admits("7", False) and admits("<7", False)
    for text in ("7", f"{thought}x", f"{thought}\n\n\n7", thought):
        assert not admits(text, True) and not admits(start + text, False)
    assert not admits("x", False) and not admits(f"7{start}{thought}7", False)


def test_a_token_cannot_smuggle_text_past_the_end_of_reasoning():
    prompt = reasoning("<plan>", "</plan>", True)
    assert walker().admits({"regex": "7"}, "a</plan", [">Ċ"], "\n7", prompt=prompt)
    assert walker().admits({"regex": "7"}, "a", [">x"], "</plan>7", prompt=prompt)
    assert not walker().admits({"regex": "7"}, "a</plan", [">x"], "7", prompt=prompt)


def test_an_answer_that_could_be_anything_is_still_checked_after_reasoning():
    def admits(text):
        return walker().admits({"regex": "[^x]*!"}, text, prompt=reasoning("<plan>", "</plan>", False))

    assert admits("\n<plan>x</plan>a!") and admits("<plant!") and not admits("<plan>!</plan>x!")


@settings(max_examples=30)
@given(st.sampled_from(MARKERS), st.booleans(), st.integers(0, 999))
def test_what_follows_reasoning_matches(markers, opened, seed):
    walk, (start, end) = walker(), markers
    wants = walk.ids("" if opened or seed % 2 else start, "so", END, end[:-1] if end == "</plan>" else end)
    liking = walk.ids([">Ċ", ">x", ">{", "ĊĊĊ", *END])
    prompt = reasoning(start, end, opened)
    answer = walk.answer({"regex": "[{x]y"}, prompt, wants, liking, seed, skip_special_tokens=False, max_tokens=30)
    thought, ended, rest = answer.text.partition(end)
    if answer.finish_reason == "stop":
        assert re.fullmatch(r"\n{0,2}[{x]y", rest) if ended else not opened and re.fullmatch("[{x]y", thought)
    else:
        assert not ended
