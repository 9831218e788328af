from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import tiny
from tests.checkpoint.adapters import save_adapter
from tests.server.harness import NAME, serving, wait_until

MODELS = [NAME, "poems", "sql"]


@pytest.fixture(scope="module")
def nets():
    return {name: tiny.network("qwen2") for name in MODELS}


@pytest.fixture(scope="module")
def served(tiny_folder, nets, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in MODELS[1:]}
    save_adapter(nets["poems"], folders["poems"], tiny_folder)
    save_adapter(nets["sql"], folders["sql"], tiny_folder, target_modules="all-linear")
    with serving(tiny_folder, lora_modules=folders) as served:
        yield served


def complete(served, model, prompt, **extra):
    return served.client.completions.create(
        model=model, prompt=prompt, max_tokens=1, temperature=0, logprobs=0, extra_body=extra
    )


def test_model_chooses_the_adapter_within_one_batch(served, nets, gate):
    prompt = tiny.prompt(20)["prompt_token_ids"]
    with ThreadPoolExecutor(4) as pool:
        pool.submit(complete, served, NAME, [1])
        wait_until(lambda: gate.steps)
        replies = pool.map(lambda model: complete(served, model, prompt), MODELS)
        wait_until(lambda: served.engine.waiting == len(MODELS))
        gate.opened.set()
    assert gate.steps == [1, len(MODELS)]
    scores = []
    for model, reply in zip(MODELS, replies, strict=True):
        scores += reply.choices[0].logprobs.token_logprobs
        assert reply.model == model
        assert scores[-1] == pytest.approx(tiny.reference_logprobs(nets[model], prompt)[-1].max(), abs=0.003)
        assert reply.choices == complete(served, model, prompt).choices
    assert min(abs(scores[index] - scores[index - 1]) for index in range(len(scores))) > 0.01


def test_the_cache_is_hit_only_within_one_adapter_and_salt(served):
    prompt = tiny.prompt(70)["prompt_token_ids"]
    asks = [*((model, {}) for model in MODELS), ("sql", {"cache_salt": "one"}), ("sql", {"cache_salt": "two"})]
    replies = [complete(served, model, prompt, **extra) for model, extra in asks * 2]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0] * 5 + [64] * 5


def test_adapters_are_listed_and_chat(served):
    assert set(MODELS) <= {model.id for model in served.client.models.list()}
    ask = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "temperature": 0, "logprobs": True}
    replies = [served.client.chat.completions.create(model=model, **ask) for model in MODELS]
    assert [reply.model for reply in replies] == MODELS
    assert len({reply.choices[0].logprobs.content[0].logprob for reply in replies}) == len(MODELS)
    with pytest.raises(openai.NotFoundError, match="poems, sql"):
        served.client.chat.completions.create(model="prose", **ask)
