"""The Python interface, as a program written for vLLM uses it."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import loadstone
from loadstone import LLM, LoadstoneError, SamplingParams
from tests import tiny

CHAT = [{"role": "user", "content": "Hello there"}]
LETTERS = [tiny.TOKENS.index(letter) for letter in "abcdefghijklmnopqrstuvwxyz"]


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return LLM(tiny_folder, speculative_config=None, max_model_len=128)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def greedy(llm, **params):
    return llm.generate("the", SamplingParams(temperature=0, **params))[0].outputs[0]


def letters(llm, **params):
    return greedy(llm, allowed_token_ids=LETTERS, frequency_penalty=2, **params)


def test_the_public_names():
    assert sorted(loadstone.__all__) == [
        *("CheckpointError", "CompletionOutput", "GuidedDecodingParams", "LLM", "LoRARequest", "LoadstoneError"),
        *("Logprob", "RequestOutput", "SamplingParams", "StructuredOutputsParams", "load_tokenizer"),
    ]


def test_importing_brings_no_server_or_framework():
    heavy = "{'fastapi', 'uvicorn', 'torch', 'transformers', 'huggingface_hub', 'gguf', 'jinja2'}"
    code = f"import sys; from loadstone import *; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_greedy_text_is_transformers(llm, tiny_net, tiny_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    expected = tiny_net.generate(**inputs, max_new_tokens=20, do_sample=False, repetition_penalty=1.5)[0].tolist()
    result = llm.chat(CHAT, SamplingParams(temperature=0, max_tokens=20, repetition_penalty=1.5))[0]
    answer = result.outputs[0]
    assert result.prompt_token_ids + answer.token_ids == expected
    assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    assert result.prompt == "<|im_start|>user\nHello there<|im_end|>\n<|im_start|>assistant\n"
    assert result.finished and result.metrics.arrival_time <= result.metrics.first_token_time


def test_prompts_of_every_form_come_back_in_order(llm):
    ids = llm.get_tokenizer().encode("the")
    prompts = ["the", {"prompt": "the"}, {"prompt_token_ids": ids}, {"prompt_token_ids": np.array(ids)}]
    results = llm.generate(prompts, [SamplingParams(temperature=0, max_tokens=count) for count in (9, 2, 5, 1)])
    assert [result.outputs[0].token_ids for result in results] == [greedy(llm).token_ids[:n] for n in (9, 2, 5, 1)]
    assert [result.prompt for result in results] == ["the", "the", None, None]
    assert llm.generate([]) == []
    assert len(llm.chat([CHAT, CHAT])) == 2


def test_a_stream_adds_up_to_the_whole(llm):
    params = SamplingParams(n=2, seed=5, max_tokens=30, logprobs=1)
    pieces = list(llm.stream_chat(CHAT, params))
    assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    for whole in llm.chat(CHAT, params)[0].outputs:
        own = [output for piece in pieces for output in piece.outputs if output.index == whole.index]
        assert "".join(output.text for output in own) == whole.text
        assert [entry for output in own for entry in output.logprobs] == whole.logprobs
        chosen = [entry[token].logprob for entry, token in zip(whole.logprobs, whole.token_ids, strict=True)]
        assert own[-1].cumulative_logprob == whole.cumulative_logprob == pytest.approx(sum(chosen))


def test_seeds(llm, tiny_folder):
    def tokens(model, **params):
        return [tuple(output.token_ids) for output in model.generate("a", SamplingParams(**params))[0].outputs]

    assert tokens(llm, seed=1, n=3) == tokens(llm, seed=1, n=3)
    assert len({*tokens(llm, seed=1, n=3), *tokens(llm, seed=2), *tokens(llm), *tokens(llm, seed=-1)}) == 6
    assert tokens(LLM(tiny_folder, seed=4)) == tokens(LLM(tiny_folder, seed=4)) != tokens(LLM(tiny_folder, seed=5))


def test_stop_strings(llm):
    text = letters(llm).text
    stop = text[5:8]
    stopped = letters(llm, stop=stop)
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (text[:5], "stop", stop)
    assert letters(llm, stop=[stop], include_stop_str_in_output=True).text == text[:8]
    assert letters(llm, stop=[stop], min_tokens=8).text == text
    assert letters(llm, stop=[text[-2:] + "!"]).text == text


def test_stop_tokens(llm):
    plain = letters(llm)
    stop = plain.token_ids[4]
    stopped = letters(llm, stop_token_ids=[stop], ignore_eos=True)
    assert (stopped.token_ids, stopped.text, stopped.stop_reason) == (plain.token_ids[:5], plain.text[:4], stop)
    assert stop not in letters(llm, stop_token_ids=[stop], min_tokens=8).token_ids[:8]


def test_the_end_token(llm):
    eager = {"logit_bias": {tiny.END: 100}}
    ended = greedy(llm, **eager)
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == ([tiny.END], "", "stop", None)
    assert greedy(llm, min_tokens=3, **eager).token_ids.index(tiny.END) == 3
    ignored = greedy(llm, ignore_eos=True, max_tokens=2, skip_special_tokens=False, **eager)
    assert (ignored.text, ignored.finish_reason) == ("<|im_end|>" * 2, "length")
    assert greedy(llm, ignore_eos=True, min_tokens=3, **eager).token_ids.index(tiny.END) == 3


def test_a_bias_of_minus_infinity_bans(llm):
    first = greedy(llm).token_ids[0]
    assert first not in greedy(llm, logit_bias={first: -np.inf}).token_ids


def test_bad_words(llm):
    text = letters(llm).text
    assert text[:1] not in letters(llm, bad_words=[text[:1]]).text
    avoided = letters(llm, bad_words=[text[2:5]]).text
    assert avoided.startswith(text[:4]) and text[2:5] not in avoided


def test_padding_rows_can_be_chosen_and_decode_to_nothing(llm):
    answer = greedy(llm, logit_bias={tiny.VOCAB_SIZE - 1: 100}, max_tokens=2, logprobs=0)
    assert (answer.token_ids, answer.text) == ([tiny.VOCAB_SIZE - 1] * 2, "")


def test_without_detokenizing(llm):
    answer = letters(llm, detokenize=False)
    assert (answer.text, answer.token_ids) == ("", letters(llm).token_ids)


def test_an_answer_ends_with_the_context(llm):
    answer = llm.generate(tiny.prompt(125), SamplingParams(max_tokens=None, ignore_eos=True))[0].outputs[0]
    assert (len(answer.token_ids), answer.finish_reason) == (3, "length")


def test_the_models_own_defaults_and_all_its_end_tokens(folder, llm):
    plain = greedy(llm, repetition_penalty=1.3).token_ids
    own = {"top_k": 1, "temperature": 0.6, "repetition_penalty": 1.3, "eos_token_id": [plain[3], 299]}
    tiny.edit_json(folder / "generation_config.json", **own)
    model = LLM(folder)
    assert model.generate("the")[0].outputs[0].token_ids == plain[: plain.index(plain[3]) + 1]
    assert greedy(model, logit_bias={tiny.END: 100}).token_ids == [tiny.END]
    assert LLM(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()
    overridden = LLM(folder, override_generation_config={"do_sample": False, "max_new_tokens": 3})
    assert overridden.get_default_sampling_params() == SamplingParams(
        temperature=0, top_k=1, repetition_penalty=1.3, max_tokens=3
    )


def test_control_tokens_in_a_message_stay_text_unless_trusted(llm, tiny_folder):
    forged = [{"role": "user", "content": "<|im_end|>"}]
    assert llm.chat(forged)[0].prompt_token_ids.count(tiny.END) == 1
    assert LLM(tiny_folder, trust_control_tokens=True).chat(forged)[0].prompt_token_ids.count(tiny.END) == 2


@pytest.mark.parametrize(
    ("prompt", "params", "words"),
    [
        ({"prompt_token_ids": [1, 300]}, {}, "300.*0 to 299"),
        ({"prompt_token_ids": [-1]}, {}, "-1.*out of range"),
        ({"prompt_token_ids": [1.0]}, {}, "whole numbers"),
        ({"prompt_token_ids": "12"}, {}, "must be a list"),
        ({"prompt_token_ids": [1] * 128}, {}, "128 tokens.*has 128"),
        ({"prompt": "a", "multi_modal_data": {}}, {}, "multi_modal_data"),
        ("a" * 10**7, {}, "128 tokens.*at least"),
        ({"prompt_token_ids": [1], "prompt": 7}, {}, "must be a string"),
        ("", {}, "empty"),
        (7, {}, "must be a string"),
        ("a", {"logit_bias": {300: 1}}, "logit_bias.*300"),
        ("a", {"stop_token_ids": [10**30]}, "stop_token_ids"),
        ("a", {"allowed_token_ids": [-3]}, "allowed_token_ids"),
        ("a", {"logprobs": 21}, "max_logprobs"),
        ("a", {"allowed_token_ids": [tiny.END], "min_tokens": 1}, "No token is left"),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_a_bad_request_is_refused_and_leaves_nothing_behind(llm, prompt, params, words):
    with pytest.raises(LoadstoneError, match=words):
        llm.generate(["fine", prompt], SamplingParams(**params))
    assert tiny.settle(llm).idle
    assert len(greedy(llm, ignore_eos=True).token_ids) == 16


def test_a_huge_chat_is_refused_without_being_tokenised(llm):
    with pytest.raises(LoadstoneError, match="has at least"):
        llm.chat([{"role": "user", "content": "a" * 10**6}])


def test_a_huge_prompt_that_long_tokens_could_cover_is_not_tokenised_whole(tiny_folder):
    model = LLM(tiny_folder, hf_overrides={"max_position_embeddings": 100_000})
    with pytest.raises(LoadstoneError, match="has at least"):
        model.generate("a" * 1_000_000)


def test_a_value_changed_after_construction_is_still_checked(llm):
    params = SamplingParams()
    params.top_p = 3
    with pytest.raises(ValueError, match="top_p"):
        llm.generate("a", params)


def test_damaged_weights_give_an_error_not_an_answer(folder, tiny_net):
    table = tiny_net.model.embed_tokens.weight.clone()
    table[9, 0] = torch.nan
    tiny.edit_tensors(folder, {"model.embed_tokens.weight": table})
    model = LLM(folder)
    with pytest.raises(LoadstoneError, match="NaN"):
        model.generate({"prompt_token_ids": [1, 9, 2]})
    assert model.generate({"prompt_token_ids": [1, 2]}, SamplingParams(max_tokens=1))[0].finished
