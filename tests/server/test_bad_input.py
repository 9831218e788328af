import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.server.limits import MAX_BODY_BYTES, MAX_CONCURRENT_BODY_BYTES
from loadstone.server.openai.chat import ChatFields
from loadstone.server.openai.completions import CompletionFields
from tests.server.harness import ALIAS, CHAT, COMPLETIONS, CONTEXT, HELLO, NAME, refusal

VALID = {CHAT: {"messages": HELLO, "max_tokens": 2}, COMPLETIONS: {"prompt": "Hi", "max_tokens": 2}}
EITHER_ROUTE = [
    {"temperature": -1},
    {"temperature": "0.5"},
    {"top_p": 10**400},
    {"max_tokens": "many"},
    {"max_tokens": True},
    {"max_tokens": 0},
    {"max_tokens": CONTEXT},
    {"max_completion_tokens": 0},
    {"max_completion_tokens": CONTEXT},
    {"min_tokens": CONTEXT, "max_tokens": CONTEXT - 1},
    {"n": 10**6},
    {"stop": [1]},
    {"stop_token_ids": [300]},
    {"stop_token_ids": [3] * 1025},
    {"max_tokens": -3},
    {"banned_phrases": [1]},
    {"adaptive_target": 0},
    {"enable_deepconf": True},
    {"thinking_budget_tokens": 100},
    {"n_probs": 2},
    {"logit_bias": {"word": 1}},
    {"logit_bias": {"300": 1}},
    {"truncate_prompt_tokens": 0},
    {"stream_options": 3},
    {"prompt_logprobs": 1, "stream": True},
    {"best_of": 2},
    {"use_beam_search": True},
    {"suffix": "end"},
    {"n": 1.5},
    {"n_predict": 0, "max_tokens": None},
    {"n_predict": CONTEXT, "max_tokens": None},
    {"logit_bias": [[1]]},
    {"dry_multiplier": -1},
    {"dry_penalty_last_n": -2},
    {"dry_sequence_breakers": "[["},
    {"dry_sequence_breakers": ["\ud800"], "dry_multiplier": 1},
    {"custom_token_bans": [300]},
    {"custom_token_bans": "1, two"},
    {"eta_cutoff": 3},
    {"mirostat": 1},
    {"repeat_penalty": 0},
    {"samplers": ["top_k", "infill"]},
    {"sampler_order": [6, 0, 1, 3, 4, 2, 5]},
    {"logprob_token_ids": [1]},
    {"cache_salt": "x" * 1025},
]
CHAT_ONLY = [
    {"messages": None},
    {"messages": []},
    {"messages": "Hi"},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    {"messages": [{"role": "user", "text": "Hi"}]},
    {"top_logprobs": 2},
    {"top_logprobs": 21, "logprobs": True},
    {"top_logprobs": -2, "logprobs": True},
    {"truncation_side": "right", "truncate_prompt_tokens": 4},
    {"continue_final_message": True},
]
COMPLETIONS_ONLY = [{"prompt": prompt} for prompt in (None, "", [], [[]], 7, [300], [-1], [1.5], ["a", 1], ["a"] * 257)]


@pytest.mark.parametrize(
    ("route", "bad"),
    [(CHAT, bad) for bad in EITHER_ROUTE + CHAT_ONLY] + [(COMPLETIONS, bad) for bad in EITHER_ROUTE + COMPLETIONS_ONLY],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named_before_any_stream(served, route, bad):
    reply, name = served.post(route, **VALID[route] | {"stream": True} | bad), next(iter(bad))
    assert name in refusal(reply) and reply.json()["param"] == name


def test_an_overflow_is_worded_as_openai_words_it(served):
    def overflow(create, **body):
        with pytest.raises(openai.BadRequestError) as caught:
            create(model=NAME, **body)
        assert caught.value.code == "context_length_exceeded" and caught.value.response.json()["code"] == 400
        return caught.value.body["message"].removeprefix(f"This model's maximum context length is {CONTEXT} tokens. ")

    chat, complete = served.client.chat.completions.create, served.client.completions.create
    said = overflow(complete, prompt=[5] * CONTEXT, stream=True)
    assert said.startswith(f"However, your prompt resulted in {CONTEXT} tokens. ") and "--max-model-len" in said
    for length, bound in ((CONTEXT, ""), (100 * CONTEXT, " or more")):
        said = overflow(chat, messages=[{"role": "user", "content": "x" * length}])
        assert re.match(rf"However, your messages resulted in \d+ tokens{bound}\. Please reduce", said)
    length = served.whole(CHAT, messages=HELLO, max_tokens=1)["usage"]["prompt_tokens"]
    assert overflow(chat, messages=HELLO, max_completion_tokens=CONTEXT) == (
        f"However, you requested {length + CONTEXT} tokens ({length} in the messages, {CONTEXT} in the completion). "
        "Please reduce the length of the messages or completion: "
        f"max_completion_tokens can be at most {CONTEXT - length}."
    )
    assert served.whole(COMPLETIONS, prompt=[5] * (CONTEXT - 2), max_tokens=2)


def test_refusals_use_the_names_that_the_client_sent(served):
    many = served.post(CHAT, messages=HELLO, logprobs=True, top_logprobs=21)
    assert refusal(many) == "top_logprobs is 21, but at most 20 are given. Lower it, or raise max_logprobs."
    assert served.post(COMPLETIONS, prompt="Hi", logprobs=21, echo=True).json()["param"] == "logprobs"
    assert served.post(CHAT, messages=[{"role": "user", "content": "x" * CONTEXT}]).json()["param"] == "messages"
    short = served.post(CHAT, messages=HELLO, min_tokens=3, max_completion_tokens=2)
    assert "above max_completion_tokens (2)" in refusal(short)


def test_a_huge_reply_of_prompt_scores_is_refused(served, monkeypatch):
    monkeypatch.setattr("loadstone.server.room.MAX_PROMPT_SCORES", 24)
    body = {"prompt": [[5, 6], [7, 8]], "n": 2, "max_tokens": 1}
    assert served.whole(COMPLETIONS, **body, prompt_logprobs=2)
    for scores in ({"prompt_logprobs": 3}, {"echo": True, "logprobs": 3}):
        assert "32 log-probabilities" in refusal(served.post(COMPLETIONS, **body, **scores))


def test_long_lists_for_many_prompts_are_refused(served):
    reply = served.post(COMPLETIONS, prompt=["a"] * 250, bad_words=["x" * 1000] * 10, custom_token_bans=[3] * 7000)
    assert "4,250,000 entries" in refusal(reply)


def test_large_bodies_are_tokenised_one_at_a_time(served, monkeypatch):
    encode, active, most = served.engine.tokenizer.encode, [], []

    def watched(*args, **options):
        active.append(None)
        time.sleep(0.1)
        most.append(len(active))
        active.pop()
        return encode(*args, **options)

    def post(_):
        return served.web.post(COMPLETIONS, content=body).status_code

    monkeypatch.setattr(served.engine.tokenizer, "encode", watched)
    body = json.dumps(VALID[COMPLETIONS]).ljust(MAX_CONCURRENT_BODY_BYTES + 1)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(post, range(3))) == [200] * 3
    assert max(most) == 1


def test_features_that_are_switched_off_are_accepted(served, caplog):
    off = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "best_of": 1, "typical_p": 1.0}
    off |= {"store": False, "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k", "priority": 0}
    assert served.whole(CHAT, **VALID[CHAT], **off, user="me", cache_prompt=True, n_probs=0) and not caplog.records


def test_unknown_fields_are_logged_by_name_only(served, caplog):
    assert served.whole(CHAT, **VALID[CHAT], **{"odd\n\x1b[2J\ud800": "secret"})
    assert caplog.messages == ["Ignoring fields of a request: odd\\n\\x1b[2J\\ud800."]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": [', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'["a"]', "not a JSON object"),
        (b'{"prompt": ' + b"[" * 64 + b"]" * 64 + b"}", "nested"),
        (b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_malformed_body_is_refused(served, body, said):
    assert said in refusal(served.web.post(COMPLETIONS, content=body))


def test_a_body_past_the_limit_is_refused_with_or_without_a_length(served):
    body = json.dumps(VALID[COMPLETIONS]).encode().ljust(MAX_BODY_BYTES)
    assert served.web.post(COMPLETIONS, content=body).status_code == 200
    for content in (body + b" ", iter([body, b" "])):
        assert "8 MiB" in refusal(served.web.post(COMPLETIONS, content=content), 413)


def test_only_web_pages_must_label_their_json(served):
    def post(**headers):
        return served.web.post(COMPLETIONS, content=json.dumps(VALID[COMPLETIONS]).encode("utf-8-sig"), headers=headers)

    page = {"origin": served.url}
    assert post(**{"content-type": "application/x-www-form-urlencoded"}).status_code == 200
    assert post(**page, **{"content-type": "application/json; charset=utf-8"}).status_code == 200
    for label in ({}, {"content-type": "text/plain; application/json"}):
        assert "Content-Type: application/json" in refusal(post(**page, **label), 415)


def test_banning_every_token_is_the_requests_fault(served):
    only_a = served.engine.tokenizer.encode("a")
    body = {"prompt": "Hi", "allowed_token_ids": only_a, "bad_words": ["a"]}
    assert "bad_words" in refusal(served.post(COMPLETIONS, **body))
    assert [chunk["error"]["code"] for chunk in served.chunks(COMPLETIONS, **body)] == [400]


def test_models_are_listed_and_others_are_not_found(served):
    assert [(each.id, each.max_model_len) for each in served.client.models.list()] == [
        (NAME, CONTEXT),
        (ALIAS, CONTEXT),
    ]
    card = served.client.models.retrieve(NAME)
    assert (card.id, card.root, card.parent) == (NAME, str(served.engine.settings.model), None)
    assert NAME in refusal(served.web.get("/v1/models/unknown"), 404)
    assert NAME in refusal(served.post(COMPLETIONS, prompt="Hi", model="unknown"), 404)
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        served.client.chat.completions.create(model="unknown", messages=HELLO)


def test_unknown_routes_and_methods_get_the_same_shape(served):
    for path in ("/redoc", "/chat/completions"):
        assert path in refusal(served.web.get(path), 404)
    reply = served.web.get(CHAT)
    assert "Use POST" in refusal(reply, 405) and reply.headers["allow"] == "POST"


_TEXT = st.sampled_from(["", "a", "5", "role", "content", "\ud800", "\0"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-2, -1, 0, 1, 2, 0.5, 1e300, 2**64, 10**400]) | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_TEXT, inner, max_size=2),
    max_leaves=3,
)
_NAMES = st.sampled_from(sorted(ChatFields.model_fields | CompletionFields.model_fields))


@settings(max_examples=300)
@given(st.sampled_from(list(VALID)), st.dictionaries(_NAMES, _VALUES, min_size=1, max_size=2))
def test_no_value_of_any_field_is_an_internal_error(served, route, fields):
    reply = served.post(route, **VALID[route] | fields)
    assert reply.status_code in (200, 400, 404)
    if reply.status_code != 200:
        assert refusal(reply, reply.status_code).encode()
