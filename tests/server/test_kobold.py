import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.continuations import STORY, completion, is_idle, stalling
from tests.server.harness import CONTEXT, NAME, scripted, wait_until

GENERATE, STREAM = "/api/v1/generate", "/api/extra/generate/stream"
CHECK, ABORT = "/api/extra/generate/check", "/api/extra/abort"
BODY = {"prompt": STORY, "max_length": 8, "max_context_length": 2048, "temperature": 0}


def texts(served, route=GENERATE, **fields):
    return [result["text"] for result in served.whole(route, **BODY | fields)["results"]]


def tokens(reply):
    *events, rest = reply.text.split("\n\n")
    assert reply.headers["content-type"].startswith("text/event-stream") and not rest
    return [json.loads(each.removeprefix("event: message\ndata: "))["token"] for each in events if each[0] != ":"]


def test_both_paths_and_the_stream_give_the_models_text(served):
    expected = completion(served)["text"]
    assert texts(served) == texts(served, "/api/latest/generate", temperature=1, top_k=1, top_p=0) == [expected]
    streamed = tokens(served.post(STREAM, **BODY))
    assert len(streamed) == 8 and "".join(streamed) == expected


@pytest.mark.parametrize(
    ("own", "engines"),
    [
        ({"rep_pen": 5, "rep_pen_range": 4}, {"repetition_penalty": 5, "repetition_penalty_range": 4}),
        ({"typical": 0.2}, {"typical_p": 0.2}),
        ({"eps_cutoff": 0.02}, {"epsilon_cutoff": 0.02}),
        ({"dynatemp_range": 1.5}, {"dynatemp_min": 0.5, "dynatemp_max": 3.5}),
        ({"mirostat": 2, "mirostat_tau": 3}, {"mirostat_mode": 2, "mirostat_tau": 3}),
        ({"min_p": 0.3, "sampler_order": [6, 0, 1, 3, 4, 2, 5]}, {"min_p": 0.3, "temperature_last": True}),
    ],
    ids=str,
)
def test_samplers_under_kobolds_names(served, own, engines):
    fields = {"temperature": 2, "max_length": 60, "sampler_seed": 1}
    expected = completion(served, temperature=2, max_tokens=60, seed=1, **engines)["text"]
    assert texts(served, **fields, **own) == [expected] != texts(served, **fields)


def test_n_stop_sequence_and_grammar(served):
    with scripted(served, "ab.c"):
        assert texts(served, n=2, stop_sequence=["."]) == ["ab", "ab"]
    assert re.fullmatch("[xy]{2}", texts(served, grammar="root ::= [xy] [xy]")[0])


def test_the_prompt_is_cut_from_its_start_and_memory_stays(served):
    assert texts(served, prompt="x" * 999 + STORY, max_context_length=len(STORY) + 8) == [completion(served)["text"]]
    story = "0123456789" * 99
    expected = completion(served, "Ann" + story[-(CONTEXT - 8 - 3) :])["text"]
    assert texts(served, prompt=story, memory="Ann") == [expected]
    assert texts(served, prompt=STORY[4:], memory=STORY[:4]) == [completion(served)["text"]]


def test_default_bad_words_ban_brackets_and_the_end(served):
    with scripted(served, "a[b]"):
        assert texts(served) == ["a[b]"]
        streamed = tokens(served.post(STREAM, **BODY, use_default_badwordsids=True))
    assert len(streamed) == 8 and not {"[", "]"} & set("".join(streamed))


@pytest.mark.parametrize("route", [GENERATE, STREAM])
def test_a_genkey_shows_and_aborts_its_own_request(served, route):
    with ThreadPoolExecutor() as pool, scripted(served, "abcdefgh"), stalling(served, after=3):
        reply = pool.submit(served.post, route, **BODY, genkey="mine")
        wait_until(lambda: served.whole(CHECK, genkey="mine") == {"results": [{"text": "abc"}]})
        assert served.whole(ABORT, genkey="other") == served.web.post(ABORT).json() == {}
        assert served.web.post(CHECK).json() == served.web.get(CHECK).json() == {"results": [{"text": ""}]}
        assert not reply.done()
        served.whole(ABORT, genkey="mine")
        reply = reply.result()
    assert tokens(reply) == list("abc") if route == STREAM else reply.json() == {"results": [{"text": "abc"}]}
    wait_until(lambda: is_idle(served) and served.whole(CHECK, genkey="mine") == {"results": [{"text": ""}]})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_length": None}, "max_length is missing"),
        ({"max_context_length": 4}, "max_length must be a whole number from 1 to 4"),
        ({"max_length": CONTEXT}, "lower max_length"),
        ({"rep_pen": -1}, "rep_pen must be"),
        ({"stop_sequence": [""]}, "stop_sequence must be"),
        ({"sampler_order": [0, 0]}, "sampler_order"),
        ({"n": 2}, "A stream holds one answer"),
    ],
    ids=str,
)
def test_refusals(served, fields, words):
    reply = served.post(STREAM, **BODY | fields)
    assert reply.status_code == 400 and reply.json()["detail"]["type"] == "bad_input"
    assert words in reply.json()["detail"]["msg"]


def test_what_clients_ask_on_connecting(served):
    def get(path):
        return served.web.get(f"/api/{path}").json()

    for version in ("v1", "latest"):
        assert get(f"{version}/model") == {"result": f"aphrodite/{NAME}"}
        assert get(f"{version}/info/version") == {"result": "1.2.4"}
        assert get(f"{version}/config/max_length") == get(f"{version}/config/max_context_length") == {"value": CONTEXT}
    assert get("extra/true_max_context_length") == {"value": CONTEXT}
    assert get("extra/version") == {"result": "KoboldCpp", "version": "1.63"}
    ids = completion(served)["prompt_token_ids"]
    assert served.whole("/api/extra/tokencount", prompt=STORY) == {"value": len(STORY), "ids": ids}
