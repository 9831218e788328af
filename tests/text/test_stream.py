from hypothesis import given
from hypothesis import strategies as st

from loadstone.text import TextStream
from tests.text.samples import from_gguf, gguf_settings, quick, texts_of

SOME_IDS = st.lists(st.integers(0, 330), max_size=20)


def streamed(stream, ids):
    return [*map(stream.push, ids), stream.finish()]


@quick
@given(ids=SOME_IDS, skip=st.booleans())
def test_any_ids_stream_to_their_decoded_text(tiny, pieces, ids, skip):
    for tokenizer in (tiny, pieces):
        stream = TextStream(tokenizer, [], skip_special_tokens=skip)
        assert "".join(streamed(stream, ids)) == tokenizer.decode(ids, skip_special_tokens=skip)


@quick
@given(text=texts_of("<|im_end|>"), cut=st.integers(0, 12))
def test_an_output_continues_its_prompt_in_whole_characters(smollm, pieces, text, cut):
    for tokenizer in (smollm, pieces):
        ids = tokenizer.encode(text)
        before = tokenizer.decode(ids[:cut], skip_special_tokens=True).rstrip("\ufffd")
        after = "".join(streamed(TextStream(tokenizer, ids[:cut]), ids[cut:]))
        assert before + after == tokenizer.decode(ids, skip_special_tokens=True)


@quick
@given(
    words=st.lists(st.text("ab ", min_size=1, max_size=4), max_size=8),
    stops=st.lists(st.text("ab ", min_size=1, max_size=5), min_size=1, max_size=3),
    min_tokens=st.integers(0, 4),
    include=st.booleans(),
)
def test_stops_agree_with_a_plain_search(smollm, words, stops, min_tokens, include):
    stream = TextStream(smollm, [], stop=stops, include_stop=include)
    text = released = ""
    for count, token_id in enumerate(token_id for word in words for token_id in smollm.encode(word)):
        seen, text = len(text), text + smollm.decode(token_id)
        released += stream.push(token_id, may_stop=count >= min_tokens)
        found = [(at, stop) for stop in stops if (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0]
        if found and count >= min_tokens:
            at, stop = min(found)
            assert stream.stopped_by == stop
            assert released + stream.push(token_id) + stream.finish() == text[:at] + stop * include
            return
        undecided = [n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n])]
        assert (released, stream.stopped_by) == (text[: len(text) - max(undecided)], None)
    assert released + stream.finish() == text


def test_a_stop_string_that_overlaps_itself(tiny):
    stream = TextStream(tiny, [], stop=["aabaaab"])
    assert "".join(streamed(stream, tiny.encode("aabaaaabaabaaab!"))) == "aabaaaab"


def test_spaces_between_special_tokens_only_ever_removes_a_space(pieces_settings):
    tokens = [*pieces_settings["tokenizer.ggml.tokens"], "▁<PRE>"]
    kinds = [*pieces_settings["tokenizer.ggml.token_type"], 3]
    scores = [*pieces_settings["tokenizer.ggml.scores"], 0.0]
    tokenizer = from_gguf(gguf_settings(model="llama", tokens=tokens, token_type=kinds, scores=scores))
    for spaces, text in ((True, "<s></s> <PRE>"), (False, "<s></s>▁<PRE>")):
        stream = TextStream(tokenizer, [], skip_special_tokens=False, spaces_between_special_tokens=spaces)
        assert "".join(streamed(stream, [1, 2, 320])) == text
