import json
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
TOOL = {"type": "function", "function": {"name": "paint"}}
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
    {"logit_bias": {"word": 1}},
    {"logit_bias": {"300": 1}},
    {"truncate_prompt_tokens": 0},
    {"stream_options": 3},
    {"prompt_logprobs": 1, "stream": True},
    {"tools": [TOOL]},
    {"tool_choice": "required"},
    {"response_format": {"type": "json_object"}},
    {"guided_choice": ["a"]},
    {"structured_outputs": {"regex": "a"}},
    {"best_of": 2},
    {"use_beam_search": True},
    {"suffix": "end"},
    {"chat_template": "{{ 1 }}"},
    {"dry_multiplier": 0.8},
    {"typical_p": 0.9},
    {"top_n_sigma": 1.5},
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
    {"echo": True},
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


def test_an_overflow_states_the_context_length(served):
    for length in (CONTEXT, 100 * CONTEXT):
        assert f"{CONTEXT} tokens" in refusal(served.post(COMPLETIONS, prompt="x" * length, stream=True))
        assert f"{CONTEXT} tokens" in refusal(served.post(CHAT, messages=[{"role": "user", "content": "x" * length}]))
    assert served.whole(COMPLETIONS, prompt=[5] * (CONTEXT - 2), max_tokens=2)
    assert "lower max_tokens to 2" in refusal(served.post(COMPLETIONS, prompt=[5] * (CONTEXT - 2), max_tokens=3))


def test_refusals_use_the_names_that_the_client_sent(served):
    many = served.post(CHAT, messages=HELLO, logprobs=True, top_logprobs=21)
    assert refusal(many) == "top_logprobs is 21, but at most 20 are given. Lower it, or raise max_logprobs."
    assert served.post(COMPLETIONS, prompt="Hi", logprobs=21, echo=True).json()["param"] == "logprobs"
    assert served.post(CHAT, messages=[{"role": "user", "content": "x" * CONTEXT}]).json()["param"] == "messages"
    short = served.post(CHAT, messages=HELLO, min_tokens=3, max_completion_tokens=2)
    assert "above max_completion_tokens (2)" in refusal(short)


def test_a_huge_reply_of_prompt_scores_is_refused(served, monkeypatch):
    monkeypatch.setattr("loadstone.server.openai.completions.MAX_PROMPT_SCORES", 24)
    body = {"prompt": [[5, 6], [7, 8]], "n": 2, "max_tokens": 1}
    assert served.whole(COMPLETIONS, **body, prompt_logprobs=2)
    for scores in ({"prompt_logprobs": 3}, {"echo": True, "logprobs": 3}):
        assert "32 log-probabilities" in refusal(served.post(COMPLETIONS, **body, **scores))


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
    assert served.whole(CHAT, **VALID[CHAT], **off) and not caplog.records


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

    page = {"origin": "http://page.invalid"}
    assert post(**{"content-type": "application/x-www-form-urlencoded"}).status_code == 200
    assert post(**page, **{"content-type": "application/json; charset=utf-8"}).status_code == 200
    for label in ({}, {"content-type": "text/plain; application/json"}):
        assert "Content-Type: application/json" in refusal(post(**page, **label), 415)
    assert "access-control-allow-origin" not in served.web.options(COMPLETIONS, headers=page).headers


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
    assert served.client.models.retrieve(NAME).id == NAME
    assert NAME in refusal(served.web.get("/v1/models/unknown"), 404)
    assert NAME in refusal(served.post(COMPLETIONS, prompt="Hi", model="unknown"), 404)
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        served.client.chat.completions.create(model="unknown", messages=HELLO)


def test_unknown_routes_and_methods_get_the_same_shape(served):
    for path in ("/docs", "/redoc", "/openapi.json", "/chat/completions"):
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
