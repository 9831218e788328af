"""Many clients at once, clients that leave, and an engine that ends."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadstone.errors import GenerationError
from loadstone.server.service import Outputs
from tests.server.harness import CHAT, COMPLETIONS, HELLO, PATIENCE, events, raw_post, refusal, serving, wait_until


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
    wait_until(lambda: served.engine.scheduler.idle)
    assert len(gate.steps) == 1


def test_a_client_that_leaves_in_its_body_logs_nothing(served, caplog):
    with socket.create_connection(("127.0.0.1", served.port)) as client:
        client.sendall(raw_post(CHAT, {"messages": HELLO})[:-5])
    assert served.whole(CHAT, messages=HELLO, max_tokens=8) and not caplog.records


def test_a_full_server_says_429_until_there_is_room(served, gate, monkeypatch):
    monkeypatch.setattr("loadstone.server.service.MAX_OPEN_SEQUENCES", 4)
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
        monkeypatch.setattr(served.engine._executor, "submit", die)
        whole, streamed = pool.map(lambda stream: served.post(CHAT, messages=HELLO, stream=stream), [False, True])
        assert "broken" in refusal(whole, 503)
        assert events(streamed)[-1]["error"]["code"] == 503
        assert refusal(served.web.get("/health"), 503)
        assert refusal(served.post(CHAT, messages=HELLO, stream=True), 503)
    assert caplog.messages == ["The engine has stopped."]
    caplog.clear()


def test_the_listener_outlives_its_loop():
    async def outputs():
        return Outputs(1)

    asyncio.run(outputs()).hand_over(GenerationError("late"))
