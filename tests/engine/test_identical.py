"""Results are bit-identical however the work is arranged. Each test compares with the plain run."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadstone import LLM, SamplingParams
from loadstone.backends.native.machine import INSTRUCTION_SETS
from tests import tiny

SHARED = tiny.prompt(100)["prompt_token_ids"]
PROMPTS = [
    *(tiny.prompt(length) for length in (1, 31, 32, 33, 250, 520)),
    *({"prompt_token_ids": SHARED + tail} for tail in ([], [5] * 28, [9] * 70)),
]
PARAMS = [
    SamplingParams(max_tokens=40, ignore_eos=True, logprobs=5, **chosen)
    for chosen, _ in zip(
        itertools.cycle(
            [
                {"temperature": 0},
                {"seed": 1, "top_p": 0.9, "repetition_penalty": 1.2, "n": 2},
                {"seed": 2, "prompt_logprobs": 2},
                {"seed": 3, "frequency_penalty": 0.5},
            ]
        ),
        PROMPTS,
        strict=False,
    )
]
PAGE_BYTES = 2 * 2 * 2 * 64 * 32 * 2  # layers, keys and values, heads, head size, tokens, bytes


def essence(results):
    return [(result.prompt_logprobs, result.outputs) for result in results]


def one_by_one(llm):
    return [llm.generate(prompt, params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def load(request, tmp_path_factory):
    encodings = itertools.cycle(tiny.COMMON_ENCODINGS)
    path = tmp_path_factory.mktemp("mixed") / "model.gguf"
    tiny.save_gguf(tiny.network("qwen3", head_dim=64, **tiny.WIDE), path, lambda name: next(encodings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOADSTONE_KERNELS", request.param)
        yield lambda **settings: LLM(path, **settings)


@pytest.fixture(scope="module")
def plain(load):
    return essence(one_by_one(load(threads=1, enable_prefix_caching=False, max_num_batched_tokens=1024)))


@pytest.mark.parametrize(
    "settings",
    [{"threads": 1}, {"threads": 2}, {"threads": 5}, {"max_num_batched_tokens": 7}, {"max_num_batched_tokens": 100}],
    ids=str,
)
def test_in_a_batch(load, plain, settings):
    assert essence(load(**settings).generate(PROMPTS, PARAMS)) == plain


def test_from_the_prefix_cache(load, plain):
    llm = load()
    first, second = one_by_one(llm), one_by_one(llm)
    assert essence(first) == essence(second) == plain
    assert [result.num_cached_tokens for result in first] == [0, 0, 0, 0, 0, 0, 0, 96, 96]
    # The last token is always computed, and so is all of a prompt that is scored.
    assert [result.num_cached_tokens for result in second] == [0, 0, 0, 32, 224, 512, 0, 96, 160]


@pytest.mark.parametrize("caching", [False, True])
def test_preempted(load, plain, caching):
    llm = load(kv_cache_memory_bytes=18 * PAGE_BYTES, enable_prefix_caching=caching, max_num_batched_tokens=64)
    assert essence(llm.generate(PROMPTS, PARAMS)) == plain
    assert llm._engine.preemptions > 0


def test_called_from_many_threads(load, plain):
    with ThreadPoolExecutor(4) as pool:
        assert essence(results[0] for results in pool.map(load().generate, PROMPTS, PARAMS)) == plain
