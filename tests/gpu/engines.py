import os
from unittest import mock

from loadstone import LLM, SamplingParams
from tests.gpu.hardware import DEVICE, ON_GPU

SCORED = SamplingParams(seed=1, max_tokens=8, ignore_eos=True, logprobs=5)
EXACT = 0.01  # The cache is 16-bit.
TOLERANCES = {"float32": EXACT, "float16": 0.04, "bfloat16": 0.3}


def load(model, kernels="triton" if ON_GPU else "torch", **settings):
    """Several processes share a GPU in these tests, so each takes little of it."""
    small = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 64, "threads": 1}
    with mock.patch.dict(os.environ, LOADSTONE_GPU_KERNELS=kernels):
        return LLM(model, **{"backend": "torch", "device": DEVICE, **small, **settings})


def natively(model, **settings):
    return LLM(model, backend="native", threads=1, **settings)


def answers(llm, prompts, chosen=None, params=SCORED):
    return [result.outputs[0] for result in llm.generate(prompts, params, lora_request=chosen)]


def assert_alike(outputs, expected, tolerance=EXACT):
    """Rounding may tip one draw in many, after which the two have nothing to compare."""
    compared = 0
    for ours, theirs in zip(outputs, expected, strict=True):
        for index, (row, other) in enumerate(zip(ours.logprobs, theirs.logprobs, strict=True)):
            shared = row.keys() & other.keys()
            assert len(shared) >= 4 and max(abs(row[each].logprob - other[each].logprob) for each in shared) < tolerance
            compared += 1
            if ours.token_ids[index] != theirs.token_ids[index]:
                break
    assert compared >= 0.7 * sum(len(each.token_ids) for each in expected)
