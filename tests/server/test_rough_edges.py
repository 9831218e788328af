"""Refusals as real clients see them, very large bodies, and requests that meet a disconnect or a signal."""

import json
import logging
import signal
import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from loadstone.errors import SettingsError
from loadstone.server import limits
from loadstone.server.address import bind, listen
from loadstone.server.distserve import DistServeFields
from loadstone.server.kobold.fields import KoboldFields
from loadstone.server.running import grpc_listening
from loadstone.server.settings import ServerSettings
from loadstone.server.tgi import GenerateFields
from loadstone.server.wire import json_response
from tests.server.harness import CHAT, COMPLETIONS, PATIENCE, raw_post, refusal, serving, wait_until

KOBOLD = {"max_length": 1, "max_context_length": 99, "genkey": "key"}


def hold_tokeniser(served, monkeypatch):
    """The texts that have come, and the event that lets them through."""
    texts, release, encode = [], threading.Event(), served.engine.tokenizer.encode

    def held(text, *others, **options):
        texts.append(text)
        release.wait(PATIENCE)
        return encode(text, *others, **options)

    monkeypatch.setattr(served.engine.tokenizer, "encode", held)
    return texts, release


@pytest.mark.parametrize(("headers", "status"), [({}, 413), ({"Origin": "https://site.example"}, 403)])
def test_a_client_that_sends_all_before_it_reads_gets_the_refusal(served, headers, status):
    request = urllib.request.Request(served.url + CHAT, b" " * 2 * limits.MAX_BODY_BYTES, headers)
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    with refused.value as reply:
        assert json.load(reply)["code"] == status


def test_errors_of_a_post_to_the_pages_path_are_tgis(served):
    reply = served.post("/", inputs="")
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")


def test_an_internal_error_is_logged_and_leaves_the_connection_usable(served, monkeypatch, caplog):
    monkeypatch.setattr(served.service, "require_model", lambda name: 1 / 0)
    with caplog.at_level(logging.INFO):
        failed = served.web.post(COMPLETIONS, json={"prompt": "a"}, headers={"Origin": "http://localhost"})
        after = served.web.get("/version")
    assert "internal error" in refusal(failed, 500) and "access-control-allow-origin" in failed.headers
    assert after.extensions["network_stream"] is failed.extensions["network_stream"]
    assert "ZeroDivisionError" in caplog.text and f"{COMPLETIONS} 500" in caplog.text
    caplog.clear()


def test_a_request_id_that_is_cut_at_a_space_comes_back(served):
    assert served.web.get("/health", headers={"X-Request-Id": "a" * 199 + " b"}).headers["x-request-id"] == "a" * 199


def test_an_offer_of_http2_is_passed_over_quietly(served, caplog):
    offer = {"Connection": "Upgrade", "Upgrade": "h2c"}
    assert served.web.post(COMPLETIONS, json={"prompt": "a"}, headers=offer).is_success and not caplog.records


def test_too_many_lists_are_refused(served):
    assert "250,000" in refusal(served.post(COMPLETIONS, prompt=[[]] * limits.MAX_JSON_BRACKETS))


@pytest.mark.parametrize(
    ("fields", "body"),
    [
        (KoboldFields, {**KOBOLD, "prompt": "a", "stop_sequence": [1] * 999}),
        (GenerateFields, {"inputs": "a", "parameters": {"stop": [1] * 999}}),
        (DistServeFields, {"prompt": "a", "stop": [1] * 999}),
    ],
)
def test_a_long_wrong_list_is_not_described_item_by_item(fields, body):
    with pytest.raises(ValidationError) as refused:
        fields.model_validate(body)
    assert refused.value.error_count() < 5


def test_unknown_fields_take_one_line_of_the_log(served, caplog):
    served.whole("/generate", inputs="a", odd=1, parameters={"max_new_tokens": 1, "even": 2})
    assert caplog.messages == ["Ignoring fields of a request: even, odd."]


def nested(inner):
    long_lists = st.builds(lambda item, count: [item] * count, st.text(max_size=2), st.sampled_from([256, 257, 512]))
    return st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2) | st.integers(), inner) | long_lists


@given(st.lists(st.recursive(st.none() | st.integers() | st.text(), nested, max_leaves=8), max_size=3))
def test_a_reply_is_what_one_call_of_the_encoder_gives(body):
    assert json_response(body).body.decode() == json.dumps(body, separators=(",", ":"))


def test_a_client_that_leaves_while_its_large_body_waits_frees_its_turn(served, monkeypatch):
    texts, release = hold_tokeniser(served, monkeypatch)
    large = {**KOBOLD, "padding": " " * limits.MAX_CONCURRENT_BODY_BYTES}
    try:
        for prompt in ("first", "second"):
            with socket.create_connection(("127.0.0.1", served.port)) as client:
                client.sendall(raw_post("/api/v1/generate", {**large, "prompt": prompt}))
                wait_until(lambda: texts and served.service.in_threads)
            wait_until(lambda: not served.service.being_prepared)
    finally:
        release.set()
    served.whole("/api/v1/generate", **large | {"prompt": "third", "genkey": ""})
    assert texts == ["first", "third"]
    assert not served.server.config.app.state.kobold.by_genkey


def test_sigterm_lets_a_request_that_is_being_tokenised_finish(tiny_folder, monkeypatch):
    with serving(tiny_folder) as served, ThreadPoolExecutor(1) as pool:
        texts, release = hold_tokeniser(served, monkeypatch)
        reply = pool.submit(served.whole, COMPLETIONS, prompt="Hi", max_tokens=2, ignore_eos=True)
        wait_until(lambda: texts)
        served.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: served.service.stopping)
        release.set()
        assert reply.result()["usage"]["completion_tokens"] == 2


def test_a_taken_grpc_port_is_found_before_the_model_is_loaded():
    with bind("127.0.0.1", 0) as taken, pytest.raises(SettingsError, match="--grpc-port"):
        listen(taken)
        grpc_listening(ServerSettings(grpc_port=taken.getsockname()[1]))


@pytest.mark.parametrize(("typed", "meant"), [("llm", "/llm"), ("/a/b/", "/a/b"), ("/", "")])
def test_a_root_path_needs_no_exact_slashes(typed, meant):
    assert ServerSettings(root_path=typed).root_path == meant


def test_best_of_differ_though_the_server_has_a_seed(served, monkeypatch):
    monkeypatch.setitem(served.service.sampling_defaults, "seed", 1)
    parameters = {"best_of": 2, "do_sample": True, "details": True, "max_new_tokens": 1}
    details = served.whole("/generate", inputs="a", parameters=parameters)["details"]
    assert details["seed"] != details["best_of_sequences"][0]["seed"]
