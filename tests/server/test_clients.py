"""Many clients at once, clients that leave, and an engine that ends."""

import asyncio
import itertools
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from loadstone.server import limits
from loadstone.server.outputs import Courier
from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    HELLO,
    NAME,
    PATIENCE,
    events,
    raw_post,
    refusal,
    serving,
    wait_until,
)


def test_clients_are_batched_and_get_what_they_get_alone(served, gate):
    def ask(number):
        body = {"prompt": f"Number {number}. " * number, "seed": number, "logprobs": 1}
        replies = served.chunks(COMPLETIONS, **body) if number % 2 else [served.whole(COMPLETIONS, **body)]
        return [reply["choices"] for reply in replies]

    with ThreadPoolExecutor(8) as pool:
        together = pool.map(ask, range(1, 9))
        wait_until(lambda: served.service.open_sequences == 8)
        gate.opened.set()
        assert list(together) == [ask(number) for number in range(1, 9)]
    assert max(gate.steps) > 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(served, gate, stream):
    with socket.create_connection(("127.0.0.1", served.port)) as client:
        client.sendall(raw_post(CHAT, {"messages": HELLO, "n": 2, "ignore_eos": True, "stream": stream}))
        wait_until(lambda: gate.steps)
    wait_until(lambda: served.service.open_sequences == 0 and not served.engine._open)
    gate.opened.set()
    wait_until(lambda: served.engine.dispatcher.idle)
    assert len(gate.steps) == 1


def test_a_client_that_stops_reading_frees_its_work(served, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", 0.05)
    body = {"messages": HELLO, "n": 64, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "stream": True}
    aborted = served.metric("request_success_total", finished_reason="abort")
    with socket.create_connection(("127.0.0.1", served.port)) as client:
        client.sendall(raw_post(CHAT, body))
        wait_until(lambda: served.metric("request_success_total", finished_reason="abort") == aborted + 64)
        wait_until(lambda: served.engine.dispatcher.idle)
    assert served.metric("kv_cache_usage_perc") == 0


def test_a_client_that_reads_slowly_gets_everything(served, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", 1.5)
    body = {"prompt": "a" * 200, "n": 12, "echo": True, "logprobs": 20, "max_tokens": 0}
    with served.web.stream("POST", COMPLETIONS, json=body) as reply:
        parts = [time.sleep(0.2) or part for part in reply.iter_raw(1 << 16)]
    assert len(parts) > 10 and len(json.loads(b"".join(parts))["choices"]) == 12


def test_a_body_that_never_ends_is_given_up(served, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", served.port), PATIENCE) as client:
        client.sendall(raw_post(CHAT, {"messages": HELLO})[:-5])
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 408")
    assert served.service.being_prepared == 0


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"], ids=["first", "second"])
def test_headers_that_never_end_are_given_up_however_they_trickle(served, monkeypatch, before):
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", 0.1)
    with socket.create_connection(("127.0.0.1", served.port), PATIENCE) as client:
        client.sendall(before + b"GET /health HTTP/1.1\r\nHost: ")
        with pytest.raises(ConnectionError):
            wait_until(lambda: client.sendall(b"a") or time.sleep(0.02))


def test_a_client_that_never_begins_is_given_up(served, monkeypatch):
    monkeypatch.setattr(served.server.config, "timeout_keep_alive", 0.05)
    with socket.create_connection(("127.0.0.1", served.port), PATIENCE) as client:
        assert client.recv(1) == b""


def test_a_silent_stream_is_kept_alive_and_clients_pass_that_over(served, gate, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    asked = {"model": NAME, "messages": HELLO, "temperature": 0, "max_completion_tokens": 8}
    with served.client.chat.completions.create(**asked, stream=True) as chunks:
        with served.web.stream("POST", CHAT, json={**asked, "stream": True}) as reply:
            assert list(itertools.islice(reply.iter_lines(), 2, 6)) == [": keep-alive", ""] * 2
        gate.opened.set()
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == served.whole(CHAT, **asked)["choices"][0]["message"]["content"]


def test_a_client_that_leaves_in_its_body_logs_nothing(served, caplog):
    with socket.create_connection(("127.0.0.1", served.port)) as client:
        client.sendall(raw_post(CHAT, {"messages": HELLO})[:-5])
    assert served.whole(CHAT, messages=HELLO, max_tokens=8) and not caplog.records


def test_a_full_server_says_429_until_there_is_room(served, gate, monkeypatch):
    monkeypatch.setattr(served.service, "settings", replace(served.service.settings, max_concurrent_requests=4))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(served.whole, COMPLETIONS, prompt="Hi", n=3)
        wait_until(lambda: gate.steps)
        try:
            assert "at most 4" in refusal(served.post(COMPLETIONS, prompt="Hi", n=2, stream=True), 429)
        finally:
            gate.opened.set()
        assert len(first.result()["choices"]) == 3
    wait_until(lambda: served.service.open_sequences == 0)
    assert served.whole(COMPLETIONS, prompt="Hi", n=4)


def test_a_slow_tokeniser_holds_up_nobody_else(served, monkeypatch):
    entered, release, encode = threading.Event(), threading.Event(), served.engine.tokenizer.encode

    def slow(text, **options):
        entered.set()
        release.wait()
        return encode(text, **options)

    monkeypatch.setattr(served.engine.tokenizer, "encode", slow)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(served.whole, CHAT, messages=HELLO, max_tokens=1)
        try:
            assert entered.wait(PATIENCE) and served.whole(COMPLETIONS, prompt=[5]) and not held.done()
        finally:
            release.set()
        assert held.result()


def test_when_the_engine_dies_everyone_is_told(tiny_folder, monkeypatch, caplog):
    with serving(tiny_folder) as served, ThreadPoolExecutor(2) as pool:

        def die(step, asks):
            wait_until(lambda: len(served.engine._open) == 2)
            raise RuntimeError("broken")

        healthy = served.web.get("/health")
        assert (healthy.status_code, healthy.content) == (200, b"")
        monkeypatch.setattr(served.engine.lanes[0].executor, "submit", die)
        whole, streamed = pool.map(lambda stream: served.post(CHAT, messages=HELLO, stream=stream), [False, True])
        assert "broken" in refusal(whole, 503)
        assert events(streamed)[-1]["error"]["code"] == 503
        assert refusal(served.web.get("/health"), 503)
        assert refusal(served.post(CHAT, messages=HELLO, stream=True), 503)
    assert caplog.messages == ["The engine has stopped."]
    caplog.clear()


def test_the_listener_outlives_its_loop():
    async def courier():
        return Courier()

    late = asyncio.Event()
    asyncio.run(courier()).announce(late)
    assert not late.is_set()
