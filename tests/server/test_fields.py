"""The fields that OpenAI's routes take beyond OpenAI's own."""

import math

import pytest

from loadstone import SamplingParams
from loadstone.sampling import llama_cpp
from loadstone.server.fields import checked
from loadstone.server.openai.completions import CompletionFields
from tests import tiny
from tests.server.harness import CHAT, COMPLETIONS, CONTEXT, HELLO

PROMPT = "ab ab ab: ab ab"


def params_of(served, **body):
    return checked(CompletionFields, {"prompt": "", "max_tokens": 16, **body}).sampling_params(served.service)


def test_every_sampling_parameter_can_be_sent():
    assert set(SamplingParams.__dataclass_fields__) - set(CompletionFields.model_fields) == {"guided_decoding"}


@pytest.mark.parametrize(
    "fields",
    [
        {"dry_multiplier": 5.0, "dry_allowed_length": 1, "dry_sequence_breakers": [":"], "allowed_token_ids": [70, 71]},
        {"mirostat_mode": 2, "mirostat_tau": 3.0, "mirostat_eta": 0.3},
        {"typical_p": 0.3, "skew": 1.0, "custom_token_bans": [5], "sampler_priority": [*range(14)]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_samplers_answer_as_they_do_in_python(served, llm, fields):
    common = {"seed": 1, "max_tokens": 24, "ignore_eos": True, "allowed_token_ids": fields.get("allowed_token_ids")}
    plain, changed = llm.generate([PROMPT] * 2, [SamplingParams(**common), SamplingParams(**common | fields)])
    (choice,) = served.whole(COMPLETIONS, prompt=PROMPT, return_token_ids=True, **common | fields)["choices"]
    assert choice["token_ids"] == changed.outputs[0].token_ids != plain.outputs[0].token_ids


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"repeat_penalty": 1.2, "repeat_last_n": 64}, {"repetition_penalty": 1.2, "repetition_penalty_range": 64}),
        ({"repeat_penalty": 1.2, "repeat_last_n": -1}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, {}),
        ({"repeat_penalty": 1.2, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"n_predict": 5, "max_tokens": None}, {"max_tokens": 5}),
        ({"mirostat": 2}, {"mirostat_mode": 2, "mirostat_tau": 5, "mirostat_eta": 0.1}),
        ({"mirostat": 0, "tfs_z": 0.9, "top_n_sigma": -1}, {"tfs": 0.9}),
        ({"top_n_sigma": 1.5}, {"nsigma": 1.5}),
        ({"temperature": 0.5, "dynatemp_range": 1}, {"temperature": 0.5, "dynatemp_max": 1.5}),
        ({"temperature": 0, "dynatemp_range": 1}, {"temperature": 1e-5, "dynatemp_max": 1}),
        ({"dynatemp_range": 1, "dynatemp_min": 1, "dynatemp_max": 3}, {"dynatemp_min": 1, "dynatemp_max": 3}),
        ({"stop": "", "dry_sequence_breakers": ["", ":"]}, {"dry_sequence_breakers": [":"]}),
        ({"stop": ["", "a"], "logit_bias": {"3": -1e9, "4": 101}}, {"stop": "a", "logit_bias": {3: -100, 4: 100}}),
        ({"bad_words": ["a"], "banned_phrases": ["b c"]}, {"bad_words": ["a", "b c", "B c"]}),
        (
            {"dry_multiplier": 1, "dry_allowed_length": 20},
            {"dry_multiplier": 1, "dry_allowed_length": 20, "dry_max_ngram": 30, "dry_early_exit_match_len": 26},
        ),
        ({"logit_bias": [[3, 1.5], [4, False]]}, {"logit_bias": {3: 1.5, 4: -math.inf}}),
        ({"dry_penalty_last_n": -1}, {}),
        ({"dry_penalty_last_n": 9, "sampler_order": [*range(14)]}, {"dry_range": 9, "sampler_priority": [*range(14)]}),
        ({"dry_sequence_breakers": '["\\\\n", "é"]'}, {"dry_sequence_breakers": ["\n", "é"]}),
        ({"custom_token_bans": "3, 4"}, {"custom_token_bans": [3, 4]}),
        ({"n": 2.0, "best_of": 2, "top_k": 4.0, "max_tokens": 8.0}, {"n": 2, "top_k": 4, "max_tokens": 8}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_other_spellings_mean_the_same(served, sent, meant):
    assert params_of(served, **sent) == SamplingParams(**meant)


@pytest.mark.parametrize(
    "samplers", [["min_p", "top_k", "temperature", "adaptive_p"], "min-p;top_k;temp", "mkt"], ids=str
)
def test_llama_cpps_list_orders_samplers_and_leaves_the_others_out(served, samplers):
    params = params_of(served, samplers=samplers, min_p=0.1, top_k=3, top_p=0.5, temperature=2, repeat_penalty=2)
    request = served.engine.requests.request(served.engine.requests.text_prompt("a"), params)
    assert request.sampler.chain == ("min_p", "top_k", "temperature")


@pytest.mark.parametrize(
    ("breakers", "meant"), [(None, '\n:"*'), (["x", "two"], "xo"), ([], "")], ids=["default", "given", "none"]
)
def test_a_dry_breaker_is_the_last_token_of_its_text(served, breakers, meant):
    params = params_of(served, dry_multiplier=1, dry_sequence_breakers=breakers)
    request = served.engine.requests.request(served.engine.requests.text_prompt("a"), params)
    assert request.sampler.dry_breakers == set(served.engine.tokenizer.encode(meant))


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({}, (0.75, 0.25, 1.25)),
        ({"temperature": 2}, (2, 1.5, 2.5)),
        ({"dynatemp_range": 0}, (0.75, 0, 0)),
        ({"dynatemp_range": 0.25}, (0.75, 0.5, 1)),
        ({"temperature": 0}, (0, 0.25, 1.25)),
    ],
    ids=str,
)
def test_a_servers_dynamic_range_follows_the_request(sent, meant):
    defaults = llama_cpp.translated({"dynatemp_range": 0.5}, {"temperature": 0.75})
    arguments = checked(CompletionFields, {"prompt": "", **sent}).sampling_arguments(defaults)
    assert (arguments["temperature"], arguments["dynatemp_min"], arguments["dynatemp_max"]) == meant


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_a_limit_of_minus_one_leaves_the_length_to_the_server(served, monkeypatch, name):
    def made(route, **body):
        return served.whole(route, ignore_eos=True, **body, **{name: -1})["usage"]["completion_tokens"]

    assert made(COMPLETIONS, prompt=[5] * (CONTEXT - 20)) == 20
    monkeypatch.setitem(served.service.settings.request_defaults, "max_tokens", 3)
    monkeypatch.setitem(served.service.sampling_defaults, "max_tokens", 3)
    assert made(COMPLETIONS, prompt="a") == made(CHAT, messages=HELLO) == 3


def test_a_top_p_of_zero_takes_the_best_token(served):
    asked = {"prompt": PROMPT, "max_tokens": 8, "return_token_ids": True}
    best = served.whole(COMPLETIONS, **asked, temperature=0)["choices"]
    assert served.whole(COMPLETIONS, **asked, temperature=5, top_p=0)["choices"] == best


def test_a_front_end_may_send_every_engines_fields(served):
    common = {"prompt": PROMPT, "max_tokens": 8, "seed": 1, "logprobs": 2}
    unused = {"adaptive_target": -0.01, "adaptive_decay": 0.9, "min_keep": 0, "n_probs": 2, "length_penalty": 0.5}
    unused |= {"mirostat": 0, "mirostat_tau": 5, "repeat_last_n": 0, "custom_token_bans": "", "grammar": ""}
    unused |= {"logit_bias": [], "sampler_priority": [], "reasoning_budget_tokens": -1, "enable_deepconf": False}
    assert served.whole(COMPLETIONS, **common, **unused)["choices"] == served.whole(COMPLETIONS, **common)["choices"]


def test_a_default_number_of_choices_is_counted_in_their_indices(served, monkeypatch):
    monkeypatch.setitem(served.service.sampling_defaults, "n", 2)
    choices = served.whole(COMPLETIONS, prompt=["a", "b"], max_tokens=1)["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]


def test_only_requests_with_the_same_salt_share_a_prefix(served):
    def cached(**salt):
        reply = served.whole(COMPLETIONS, prompt=tiny.prompt(40, seed=91)["prompt_token_ids"], max_tokens=1, **salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached(cache_salt="a")] == [0, 0, 32]


def test_tokens_can_be_named_by_their_ids(served):
    asked = {"max_tokens": 3, "ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (completion,) = served.whole(COMPLETIONS, prompt="Hi", logprobs=0, **asked)["choices"]
    names = [f"token_id:{token}" for token in completion["token_ids"]]
    assert (
        completion["logprobs"]["tokens"] == [next(iter(top)) for top in completion["logprobs"]["top_logprobs"]] == names
    )
    (chat,) = served.whole(CHAT, messages=HELLO, logprobs=True, **asked)["choices"]
    assert [each["token"] for each in chat["logprobs"]["content"]] == [
        f"token_id:{token}" for token in chat["token_ids"]
    ]


def test_usage_can_come_with_every_chunk_under_the_clients_own_id(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = served.chunks(
        COMPLETIONS, prompt=[5, 6], max_tokens=3, ignore_eos=True, stream_options=options, request_id="r"
    )
    counts = [(chunk["id"], chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]) for chunk in chunks]
    assert counts == [("cmpl-r", 2, made) for made in (1, 2, 3, 3)]


def test_truncation_can_keep_the_start(served):
    asked = {"truncate_prompt_tokens": 3, "truncation_side": "right", "echo": True, "max_tokens": 0}
    choices = served.whole(COMPLETIONS, prompt=["abcdef" * 99, "ab"], **asked)["choices"]
    assert [choice["text"] for choice in choices] == ["abc", "ab"]
