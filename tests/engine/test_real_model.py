"""A real model from the hub, against transformers in float32."""

import pytest
import torch
import transformers

from loadstone import LLM, SamplingParams
from tests import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [{"role": "system", "content": "Answer in French."}, {"role": "user", "content": "Décris Zürich 🦙"}],
    [
        {"role": "user", "content": "Write a function that reverses a list."},
        {"role": "assistant", "content": "def reverse(items):\n    return items[::-1]"},
        {"role": "user", "content": "Now do it without slicing, and explain each line. " * 30},
    ],
]


@pytest.fixture(scope="module")
def llm():
    return LLM(MODEL)


def test_greedy_chats_match_transformers(llm):
    net = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    results = llm.chat(CHATS, SamplingParams(temperature=0, max_tokens=64, ignore_eos=True, logprobs=0))
    for chat, result in zip(CHATS, results, strict=True):
        answer = result.outputs[0]
        assert result.prompt_token_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
        expected = tiny.reference_logprobs(net, result.prompt_token_ids + answer.token_ids[:-1])[-64:]
        for token, got, row in zip(answer.token_ids, answer.logprobs, expected, strict=True):
            assert got[token].logprob == pytest.approx(row[token], abs=0.05)
            assert row[token] > row.max() - 0.05


def test_an_answer_is_sensible_and_ends_by_itself(llm):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    answer = llm.chat(chat, SamplingParams(temperature=0, max_tokens=200))[0].outputs[0]
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
