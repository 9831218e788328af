"""Metrics and the log."""

import logging
from concurrent.futures import ThreadPoolExecutor

from tests.server.harness import CHAT, COMPLETIONS, NAME, refusal, serving, wait_until


def test_counters_agree_with_the_replies(tiny_folder):
    with serving(tiny_folder) as served:
        body = {"prompt": list(range(70)), "max_tokens": 5, "ignore_eos": True}
        usages = [served.whole(COMPLETIONS, **body, n=n)["usage"] for n in (1, 3)]
        wait_until(lambda: served.metric("e2e_request_latency_seconds_count") == 2)
        expected = {
            "prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages),
            "generation_tokens_total": sum(usage["completion_tokens"] for usage in usages),
            "prefix_cache_queries_total": 140,
            "prefix_cache_hits_total": 64,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 4 * 4,
            "request_queue_time_seconds_count": 2,
            "request_params_n_sum": 4,
            "num_requests_running": 0,
            "kv_cache_usage_perc": 0,
        }
        assert {name: served.metric(name, model_name=NAME) for name in expected} == expected
        ended = [served.metric("request_success_total", finished_reason=why) for why in ("length", "stop", "abort")]
        assert ended == [4, 0, 0]


def test_gauges_show_the_batch_the_queue_and_the_cache(served, gate):
    with ThreadPoolExecutor(2) as pool:
        try:
            pool.submit(served.whole, COMPLETIONS, prompt="Hi")
            wait_until(lambda: gate.steps)
            pool.submit(served.whole, COMPLETIONS, prompt="Hi", n=3)
            wait_until(lambda: served.web.get("/load").json() == {"server_load": 4})
            assert (served.metric("num_requests_running"), served.metric("num_requests_waiting")) == (1, 3)
            assert served.metric("kv_cache_usage_perc") > 0
        finally:
            gate.opened.set()


def test_aphrodites_prefix(tiny_folder):
    with serving(tiny_folder, server={"metrics_prefix": "aphrodite"}) as served:
        text = served.web.get("/metrics").text
    assert "\naphrodite:num_requests_running{" in text and "vllm:" not in text


def test_the_log_has_a_line_for_each_request_and_no_prompt(served, caplog):
    caplog.set_level(logging.INFO, "loadstone")
    served.web.get("/health")
    served.whole(f"{CHAT}?key=private", messages=[{"role": "user", "content": "private"}], max_tokens=2)
    refusal(served.post(COMPLETIONS, prompt=["private", 5.5]))
    refusal(served.web.get("/a%0Ab"), 404)
    wait_until(lambda: len(caplog.messages) == 3)
    assert [message.split()[1:4:2] for message in caplog.messages] == [["POST", "200"], ["POST", "400"], ["GET", "404"]]
    assert not any("private" in message or "\n" in message for message in caplog.messages)


def test_prompts_are_logged_when_asked_for_and_stay_on_one_line(tiny_folder, caplog):
    with serving(tiny_folder, server={"enable_log_requests": True, "max_log_len": 8, "access_log": False}) as served:
        caplog.set_level(logging.INFO, "loadstone.server.service")
        served.whole(COMPLETIONS, prompt="one\ntwo three")
    assert caplog.messages == [r"Request 0: 'one\ntwo '"]


def test_a_request_id_comes_back(served):
    assert served.web.get("/health", headers={"X-Request-Id": "mine"}).headers["x-request-id"] == "mine"
