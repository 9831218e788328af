import asyncio
import contextlib
import math
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import trustme
from grpc import StatusCode

from loadstone.errors import SettingsError
from loadstone.server import limits
from loadstone.server.tgis import listening
from tests import tiny
from tests.server.continuations import STORY, completion, is_idle, save_adapter, save_t5, stalling
from tests.server.harness import CONTEXT, scripted, serving, wait_until
from tests.server.tgis_client import DIRECT, Client, reason

EIGHT = {"max_new_tokens": 8}
ALL_DETAILS = {"generated_tokens": True, "input_tokens": True, "token_logprobs": True, "token_ranks": True}


@contextlib.contextmanager
def connected(folder, server=None, **settings):
    with (
        serving(folder, {"grpc_port": 0, **(server or {})}, **settings) as served,
        grpc.insecure_channel(f"127.0.0.1:{served.server.grpc_port}", DIRECT) as channel,
    ):
        served.grpc = Client(channel)
        yield served


@pytest.fixture(scope="module")
def served(tiny_net, tiny_folder, tmp_path_factory):
    adapters = {"tuned": save_adapter(tiny_net, tmp_path_factory.mktemp("adapter"))}
    with connected(tiny_folder, {"max_new_tokens": 200, "max_concurrent_requests": 3}, lora_modules=adapters) as served:
        yield served


@contextlib.contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code and words in caught.value.details()


def health(channel, request=b""):
    """Field 1 of the reply is 1 for serving, and 2 for not."""
    return channel.unary_unary("/grpc.health.v1.Health/Check")(request)


def test_a_batch_is_answered_in_order_with_twenty_greedy_tokens(served):
    prompts = [STORY, "Hi", "Once more"]
    for prompt, response in zip(prompts, served.grpc.batch(prompts, sampling={"temperature": 2}), strict=True):
        assert response.text == completion(served, prompt, max_tokens=20)["text"]
        assert (response.input_token_count, response.generated_token_count) == (len(prompt), 20)
        assert (reason(response), response.seed, len(response.tokens)) == ("MAX_TOKENS", 0, 0)
    assert not served.grpc.batch([])


def test_details_are_those_of_transformers(served, tiny_net):
    response = served.grpc.generate(stopping=EIGHT, response={**ALL_DETAILS, "top_n_tokens": 2})
    expected = completion(served)
    ids = expected["prompt_token_ids"] + expected["token_ids"]
    first, *tokens = [*response.input_tokens, *response.tokens]
    assert [token.text for token in response.input_tokens] == list(STORY.replace(" ", "Ġ"))
    assert math.isnan(first.logprob) and (first.rank, len(first.top_tokens)) == (0, 0)
    rows = tiny.reference_logprobs(tiny_net, ids[:-1])
    own = rows[range(len(rows)), ids[1:]]
    assert [token.logprob for token in tokens] == pytest.approx(own, abs=0.02)
    assert [token.rank for token in tokens] == pytest.approx((rows > own[:, None]).sum(1) + 1, abs=2)
    tops = [[top.logprob for top in token.top_tokens] for token in tokens]
    assert np.allclose(tops, np.sort(rows)[:, :-3:-1], atol=0.02)
    plain = served.grpc.generate(stopping=EIGHT, response={"generated_tokens": True}).tokens
    assert [(each.text, each.logprob, each.rank) for each in plain] == [(each.text, 0, 0) for each in response.tokens]


def test_a_stream_adds_up_to_the_whole_reply(served):
    params = {"method": "SAMPLE", "sampling": {"seed": 7}, "stopping": EIGHT}
    params["response"] = {**ALL_DETAILS, "input_text": True}
    whole, (first, inputs, *rest) = served.grpc.generate(**params), served.grpc.stream(**params)
    assert (first.text, first.input_token_count, first.seed, first.generated_token_count) == (STORY, len(STORY), 7, 0)
    assert inputs.input_tokens[1:] == whole.input_tokens[1:]
    assert STORY + "".join(each.text for each in rest) == whole.text
    assert [token for each in rest for token in each.tokens] == list(whole.tokens)
    assert [each.generated_token_count for each in rest] == list(range(1, 9))
    assert list(map(reason, rest)) == ["NOT_FINISHED"] * 7 + ["MAX_TOKENS"]


def test_sampling_and_the_seed_that_was_picked(served):
    sampling = {"temperature": 1.5, "top_k": 40, "top_p": 0.875, "typical_p": 0.5}
    response = served.grpc.generate(
        method="SAMPLE", sampling=sampling, stopping=EIGHT, decoding={"repetition_penalty": 2}
    )
    assert 0 < response.seed < 2**32
    assert response.text == completion(served, seed=response.seed, repetition_penalty=2, **sampling)["text"]
    zero = served.grpc.generate(method="SAMPLE", sampling={"seed": 0}, stopping=EIGHT)
    assert zero.text == completion(served, temperature=1, seed=0)["text"]


def test_each_way_to_stop(served):
    def ending(text=STORY, **stopping):
        response = served.grpc.generate(text, stopping=stopping)
        return response.text, reason(response), response.stop_sequence

    with scripted(served, "ab.cd"):
        assert ending() == ("ab.cd", "EOS_TOKEN", "")
        assert ending(stop_sequences=[".c"]) == ("ab.c", "STOP_SEQUENCE", ".c")
        assert ending(stop_sequences=[".c"], include_stop_sequence=False) == ("ab", "STOP_SEQUENCE", ".c")
        assert ending("x" * (CONTEXT - 2)) == ("ab", "TOKEN_LIMIT", "")
        assert served.grpc.generate(stopping={"min_new_tokens": 9}).generated_token_count == 10
    decay = {"length_penalty": {"start_index": 3, "decay_factor": 10}}
    response = served.grpc.generate(decoding=decay)
    assert reason(response) == "EOS_TOKEN" and 4 < response.generated_token_count < 10


@pytest.mark.parametrize("streams", [False, True])
def test_a_time_limit_gives_what_there_is(served, streams):
    stopping = {"time_limit_millis": 300, "stop_sequences": ["bcx"]}
    with scripted(served, "abcdef"), stalling(served, after=3):
        messages = list(served.grpc.stream(stopping=stopping)) if streams else [served.grpc.generate(stopping=stopping)]
    count = messages[-1].generated_token_count
    assert (reason(messages[-1]), "".join(each.text for each in messages)) == ("TIME_LIMIT", "abc"[:count])
    wait_until(lambda: is_idle(served))


def test_truncation_and_prefix_id(served):
    cut = served.grpc.generate("x" * 999 + STORY, stopping=EIGHT, truncate_input_tokens=len(STORY))
    assert (cut.text, cut.input_token_count) == (completion(served)["text"], len(STORY))
    tuned = served.grpc.generate(prefix_id="tuned", stopping=EIGHT)
    assert tuned.text == completion(served, model="tuned")["text"] != cut.text


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"method": "SAMPLE", "sampling": {"temperature": 0.04}}, "temperature must be a number of at least 0.05"),
        ({"method": "SAMPLE", "sampling": {"temperature": math.nan}}, "temperature"),
        ({"method": "SAMPLE", "sampling": {"top_p": 1.5}}, "top_p"),
        ({"method": "SAMPLE", "sampling": {"typical_p": 1.5}}, "typical_p"),
        ({"method": 2}, "GREEDY or SAMPLE"),
        ({"stopping": {"max_new_tokens": 201}}, "max_new_tokens must be <= 200"),
        ({"stopping": {"min_new_tokens": 21}}, "min_new_tokens (21) is above max_new_tokens (20)"),
        ({"stopping": {"stop_sequences": ["a"] * 7}}, "at most 6"),
        ({"stopping": {"stop_sequences": [""]}}, "1 to 240 bytes"),
        ({"stopping": {"stop_sequences": ["é" * 121]}}, "1 to 240 bytes"),
        ({"decoding": {"length_penalty": {"decay_factor": 11}}}, "decay_factor"),
        ({"decoding": {"repetition_penalty": -1}}, "repetition_penalty"),
        ({"response": {"token_ranks": True}}, "Also set generated_tokens"),
        ({"response": {"generated_tokens": True, "top_n_tokens": 21}}, "top_n_tokens is 21"),
        ({"prefix_id": "soft"}, "adapters are: tuned"),
        ({"text": "x" * CONTEXT}, "maximum context length"),
        ({"text": "x" * (CONTEXT - 2), "stopping": {"min_new_tokens": 3}}, "lower min_new_tokens to 2"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_arguments(served, params, words):
    with refused(StatusCode.INVALID_ARGUMENT, words):
        served.grpc.generate(**params)


def test_messages_that_cannot_be_taken(served):
    with refused(StatusCode.INVALID_ARGUMENT, "request is missing"):
        list(served.grpc.call("GenerateStream"))
    with refused(StatusCode.INVALID_ARGUMENT, "not a valid BatchedGenerationRequest"):
        served.grpc.channel.unary_unary("/fmaas.GenerationService/Generate")(b"\xff")
    with refused(StatusCode.RESOURCE_EXHAUSTED, "larger than max"):
        served.grpc.generate("x" * limits.MAX_BODY_BYTES)
    with refused(StatusCode.RESOURCE_EXHAUSTED, "at most 3"):
        served.grpc.batch([STORY] * 4)


def test_a_full_server_refuses_and_cancelling_frees_its_place(served):
    with stalling(served, after=0):
        stream = served.grpc.stream()
        next(stream)
        with refused(StatusCode.RESOURCE_EXHAUSTED, "1 answers open"):
            served.grpc.batch([STORY] * 3)
        stream.cancel()
        wait_until(lambda: not served.service.open_sequences)
    wait_until(lambda: is_idle(served))


def test_a_client_that_stops_reading_loses_its_place_and_cannot_keep_the_server_alive(tiny_folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", 0.1)
    small_window = [*DIRECT, ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    details = {**ALL_DETAILS, "top_n_tokens": 20}
    with contextlib.ExitStack() as afterwards:
        with connected(tiny_folder, {"shutdown_timeout": 1e6}) as served, stalling(served, after=40) as released:
            channel = grpc.insecure_channel(f"127.0.0.1:{served.server.grpc_port}", small_window)
            client = Client(afterwards.enter_context(channel))
            stream = client.stream("x" * 200, stopping={"max_new_tokens": 50}, response=details)
            wait_until(lambda: served.service.open_sequences)
            wait_until(lambda: not served.service.open_sequences)
            released.set()
            wait_until(lambda: is_idle(served))
        with refused(StatusCode.UNAVAILABLE):
            list(stream)


def test_tokenize_and_model_info(served):
    requests = [{"text": "aé th"}, {"text": ""}]
    options = {"return_tokens": True, "return_offsets": True, "truncate_input_tokens": 3}
    cut, empty = served.grpc.call("Tokenize", requests=requests, **options).responses
    assert (cut.token_count, cut.tokens, empty.token_count) == (3, ["©", "Ġ", "th"], 0)
    assert [(offset.start, offset.end) for offset in cut.offsets] == [(1, 3), (3, 4), (4, 6)]
    counted = served.grpc.call("Tokenize", requests=requests).responses[0]
    assert (counted.token_count, len(counted.tokens), len(counted.offsets)) == (5, 0, 0)
    info = served.grpc.call("ModelInfo")
    assert (info.model_kind, info.max_sequence_length, info.max_new_tokens) == (0, CONTEXT, 200)


def test_a_port_is_not_shared(served):
    async def listen():
        async with listening(served.service, "127.0.0.1", served.server.grpc_port):
            pass

    with pytest.raises(SettingsError, match="--grpc-port"):
        asyncio.run(listen())


def test_an_encoder_decoder_model_and_a_dead_engine(tmp_path):
    net, folder = save_t5(tmp_path)
    with connected(folder, {"output_special_tokens": True, "default_include_stop_seqs": False}) as served:
        expected = completion(served, skip_special_tokens=False)
        response = served.grpc.generate(stopping=EIGHT, response={**ALL_DETAILS, "input_text": True})
        rows = tiny.answer_logprobs(net, expected["prompt_token_ids"], expected["token_ids"])
        assert response.text == f"{STORY}\n\n{expected['text']}" and served.grpc.call("ModelInfo").model_kind == 1
        assert [token.logprob for token in response.tokens] == pytest.approx(rows.max(1), abs=0.02)
        assert [math.isnan(token.logprob) for token in response.input_tokens] == [True] * len(STORY)
        with scripted(served, "a<|im_start|>b"):
            assert served.grpc.generate(stopping={"include_stop_sequence": True}).text == "a<|im_start|>b"
            assert served.grpc.generate(stopping={"stop_sequences": ["b"]}).text == "a<|im_start|>"

        assert health(served.grpc.channel) == b"\x08\x01"
        with refused(StatusCode.NOT_FOUND):
            health(served.grpc.channel, b"\x0a\x01x")
        served.engine.close()
        assert health(served.grpc.channel) == b"\x08\x02"
        with refused(StatusCode.UNAVAILABLE):
            served.grpc.generate()


def test_each_call_but_a_health_check_is_logged(served, caplog):
    with caplog.at_level("INFO", "loadstone.server.tgis"):
        health(served.grpc.channel)
        served.grpc.call("ModelInfo")
        with refused(StatusCode.INVALID_ARGUMENT):
            served.grpc.generate("")
        wait_until(lambda: len(caplog.messages) > 1)
    assert [line.split()[2:4] for line in caplog.messages] == [["model_info", "OK"], ["generate", "INVALID_ARGUMENT"]]


def test_sigterm_lets_an_open_call_finish(tiny_folder):
    with connected(tiny_folder) as served, ThreadPoolExecutor() as pool, stalling(served, after=1) as released:
        response = pool.submit(served.grpc.generate, stopping=EIGHT)
        wait_until(lambda: served.service.open_sequences)
        served.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: served.service.stopping)
        released.set()
        assert response.result().generated_token_count == 8


def test_tls_client_certificates_and_keys(tiny_folder, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both")
    own = authority.issue_cert("client.test")
    tls = {"ssl_certfile": str(tmp_path / "both"), "ssl_ca_certs": str(tmp_path / "ca"), "ssl_cert_reqs": 2}

    def secure(*identity):
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *identity)
        return grpc.secure_channel(f"127.0.0.1:{served.server.grpc_port}", credentials, DIRECT)

    with (
        connected(tiny_folder, {**tls, "api_key": ["sesame"]}) as served,
        secure() as anonymous,
        secure(own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()) as known,
    ):
        for metadata in [("authorization", "Bearer sesame"), ("x-api-key", "sesame")]:
            assert Client(known, [metadata]).generate(stopping=EIGHT).generated_token_count == 8
        for channel in (served.grpc.channel, anonymous):
            with refused(StatusCode.UNAVAILABLE):
                health(channel)
        assert health(known) == b"\x08\x01"
        with refused(StatusCode.UNAUTHENTICATED):
            Client(known).call("ModelInfo")
        with refused(StatusCode.UNAUTHENTICATED):
            list(Client(known, [("authorization", "Bearer wrong")]).stream())
