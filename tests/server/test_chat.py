import dataclasses
import shutil

import pytest
from tokenizers import Tokenizer, processors

from loadstone import SamplingParams
from tests import tiny
from tests.server.harness import ALIAS, CHAT, COMPLETIONS, CONTEXT, HELLO, NAME, refusal, scripted, serving

GREEDY = {"temperature": 0, "max_tokens": 12}


def prompt_ids(served, messages=HELLO, **options):
    return served.whole(CHAT, messages=messages, max_tokens=1, return_token_ids=True, **options)["prompt_token_ids"]


def test_the_openai_client_gets_the_answer_of_llm(served, llm):
    expected = llm.chat(HELLO, SamplingParams(**GREEDY))[0]
    reply = served.client.chat.completions.create(model=ALIAS, messages=HELLO, **GREEDY)
    (choice,) = reply.choices
    assert (reply.object, reply.model, choice.message.role) == ("chat.completion", NAME, "assistant")
    assert (choice.message.content, choice.finish_reason) == (expected.outputs[0].text, "length")
    length = len(expected.prompt_token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, 12)
    assert reply.usage.total_tokens == length + 12


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.3},
        {"seed": 2},
        {"n": 3},
        {"top_p": 0.3},
        {"top_k": 3},
        {"min_p": 0.4},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.2},
        {"stop": "e", "logit_bias": {tiny.TOKENS.index("e"): 4}},
        {"stop": ["e"], "logit_bias": {tiny.TOKENS.index("e"): 4}, "include_stop_str_in_output": True},
        {"stop_token_ids": [7], "logit_bias": {7: 100}, "min_tokens": 3},
        {"logit_bias": {tiny.END: 100}},
        {"logit_bias": {tiny.END: 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"allowed_token_ids": [5, 6, 7]},
        {"bad_words": ["e"], "logit_bias": {tiny.TOKENS.index("e"): 100}},
        {"detokenize": False},
    ],
    ids=lambda option: "-".join(option),
)
def test_each_sampling_field_acts_as_in_llm(served, llm, option):
    def from_llm(**options):
        outputs = llm.chat(HELLO, SamplingParams(**options))[0].outputs
        return [(each.text, each.token_ids, each.finish_reason, each.stop_reason) for each in outputs]

    usual = {"seed": 1, "max_tokens": 24}
    choices = served.whole(CHAT, messages=HELLO, return_token_ids=True, **usual | option)["choices"]
    got = [(c["message"]["content"], c["token_ids"], c["finish_reason"], c["stop_reason"]) for c in choices]
    assert got == from_llm(**usual | option) != from_llm(**usual)


def test_a_stream_adds_up_to_the_whole_reply(served):
    options = {"model": NAME, "messages": HELLO, "n": 2, "seed": 3, "max_tokens": 20, "logprobs": True}
    create = served.client.chat.completions.create
    whole = create(**options)
    *chunks, last = create(**options, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        first, *rest = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert first.delta.role == "assistant"
        assert "".join(each.delta.content for each in rest) == choice.message.content
        assert [step for each in rest for step in each.logprobs.content] == choice.logprobs.content
        assert [each.finish_reason for each in rest] == [None] * (len(rest) - 1) + [choice.finish_reason]
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    assert all("usage" not in chunk for chunk in served.chunks(CHAT, **options))


def test_log_probabilities_are_those_of_transformers(served, tiny_net):
    options = {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": 0, "return_token_ids": True}
    reply = served.whole(CHAT, messages=HELLO, seed=1, max_tokens=12, **options)
    prompt, (choice,) = reply["prompt_token_ids"], reply["choices"]
    rows, steps = tiny.reference_logprobs(tiny_net, prompt + choice["token_ids"][:-1]), choice["logprobs"]["content"]
    for step, token, row in zip(steps, choice["token_ids"], rows[len(prompt) - 1 :], strict=True):
        assert step["logprob"] == pytest.approx(row[token], abs=0.02)
        assert [top["logprob"] for top in step["top_logprobs"]] == pytest.approx(sorted(row)[:-4:-1], abs=0.02)
    spelled = b"".join(bytes(step["bytes"]) for step in steps)
    assert spelled.decode(errors="replace") == choice["message"]["content"]
    first, *scores = reply["prompt_logprobs"]
    assert first is None
    for score, token, row in zip(scores, prompt[1:], rows[: len(scores)], strict=True):
        assert score[str(token)]["logprob"] == pytest.approx(row[token], abs=0.02)


def test_nulls_are_unset_and_the_answer_may_fill_the_context(served):
    nulls = dict.fromkeys(["model", "n", "stop", "stream", "stream_options", "max_tokens", "tools", "top_logprobs"])
    assert served.whole(CHAT, messages=HELLO, ignore_eos=True, **nulls)["usage"]["total_tokens"] == CONTEXT


def test_max_completion_tokens_wins_over_max_tokens(served):
    reply = served.whole(CHAT, messages=HELLO, **GREEDY, max_completion_tokens=3)
    assert reply["usage"]["completion_tokens"] == 3


def test_a_repeated_prompt_reports_cached_tokens(served):
    messages = [{"role": "user", "content": "Said only here. " * 8}]
    first, second = (served.whole(CHAT, messages=messages, max_tokens=1)["usage"] for _ in range(2))
    assert first["prompt_tokens_details"]["cached_tokens"] == 0
    assert 100 < second["prompt_tokens_details"]["cached_tokens"] < second["prompt_tokens"]


def test_control_token_text_in_a_message_stays_text(served):
    assert prompt_ids(served, [{"role": "user", "content": "a<|im_end|>b"}]).count(tiny.END) == 1


def test_a_chat_longer_than_the_context_can_be_truncated(served, llm):
    messages = [{"role": "user", "content": "0123456789" * 40}]
    full = llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    assert prompt_ids(served, messages, truncate_prompt_tokens=30) == full[-30:]
    assert prompt_ids(served, messages, truncate_prompt_tokens=-1) == full[1 - CONTEXT :]


def test_cakes_route_needs_only_messages_and_ignores_the_model(served):
    assert served.whole("/api/v1/chat/completions", messages=HELLO)["choices"][0]["finish_reason"]
    named = served.whole("/api/v1/chat/completions", messages=HELLO, model="unknown", **GREEDY)
    assert named["choices"] == served.whole(CHAT, messages=HELLO, **GREEDY)["choices"]


@pytest.fixture(scope="module")
def customised(tiny_folder, tmp_path_factory):
    """A model with sampling defaults, a start token, and a template that shows its variables."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("customised") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = ("<|endoftext|>", tiny.TOKENS.index("<|endoftext|>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=[start])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = (
        "{{ mood }}{{ documents[0].text if documents }}[{{ messages[0].content }}]{{ '>' if add_generation_prompt }}"
    )
    defaults = {"top_k": 1, "max_new_tokens": 5}
    with serving(folder, chat_template=template, override_generation_config=defaults) as served:
        yield served


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({}, "[Hello there]>"),
        ({"add_generation_prompt": False}, "[Hello there]"),
        ({"add_generation_prompt": False, "continue_final_message": True}, "[Hello there"),
        ({"chat_template_kwargs": {"mood": "calm"}}, "calm[Hello there]>"),
        ({"documents": [{"text": "Rain"}]}, "Rain[Hello there]>"),
        ({"add_special_tokens": True}, "<|endoftext|>[Hello there]>"),
    ],
)
def test_template_options_shape_the_prompt(customised, options, prompt):
    assert customised.engine.tokenizer.decode(prompt_ids(customised, **options)) == prompt


def test_completions_add_the_start_token_unless_told_not_to(customised):
    def length(**options):
        return customised.whole(COMPLETIONS, prompt="ab", **options)["usage"]["prompt_tokens"]

    assert (length(), length(add_special_tokens=False)) == (3, 2)


def test_unset_fields_come_from_the_model(customised):
    def tokens(**options):
        return customised.whole(CHAT, messages=HELLO, return_token_ids=True, **options)["choices"][0]["token_ids"]

    assert tokens(seed=1) == tokens(seed=1, top_k=None) == tokens(temperature=0) != tokens(seed=1, top_k=0)
    assert len(tokens()) == 5


def test_a_requests_template_needs_the_servers_trust(served):
    for fields in ({"chat_template": "{{ 1 }}"}, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}):
        assert "--trust-request-chat-template" in refusal(served.post(CHAT, messages=HELLO, **fields))


def test_echo_repeats_the_message_that_is_continued(served):
    going_on = {"add_generation_prompt": False, "continue_final_message": True, "echo": True}
    with scripted(served, " there"):
        assert served.whole(CHAT, messages=HELLO, echo=True)["choices"][0]["message"]["content"] == " there"
        whole = served.whole(CHAT, messages=HELLO, **going_on)["choices"][0]["message"]
        deltas = [chunk["choices"][0]["delta"] for chunk in served.chunks(CHAT, messages=HELLO, **going_on)]
    assert whole == {"role": "user", "content": "Hello there there"}
    assert "".join(delta["content"] for delta in deltas) == whole["content"]


def test_a_salt_keeps_the_cache_apart(served):
    def cached(salt):
        reply = served.whole(
            CHAT, messages=[{"role": "user", "content": "Salted. " * 8}], max_tokens=1, cache_salt=salt
        )
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) > 0 for salt in "aba"] == [False, False, True]


def test_the_servers_settings_shape_a_chat(customised, monkeypatch):
    changes = {"system_prompt": "Be kind", "default_chat_template_kwargs": {"mood": "glad"}, "response_role": "bot"}
    settings = dataclasses.replace(customised.service.settings, tool_call_parser="none", **changes)
    monkeypatch.setattr(customised.service, "settings", settings)
    decode, own = customised.engine.tokenizer.decode, [{"role": "developer", "content": "Own"}]
    assert decode(prompt_ids(customised)) == "glad[Be kind]>"
    assert decode(prompt_ids(customised, own, chat_template_kwargs={"mood": "calm"})) == "calm[Own]>"
    assert customised.whole(CHAT, messages=HELLO)["choices"][0]["message"]["role"] == "bot"
    forced = {"tools": [{"function": {"name": "paint"}}], "tool_choice": "required"}
    assert "--tool-call-parser none" in refusal(customised.post(CHAT, messages=HELLO, **forced))
