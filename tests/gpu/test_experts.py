import importlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from loadstone.backends.torch.matrices import load_experts, matrix
from loadstone.backends.torch.plain import experts as plain
from loadstone.backends.torch.triton import experts as triton_experts
from tests.gpu.weights import assert_near, random_tensor

WIDTH, ALL = 32, 6

# The interpreter also computes on the unwritten rows of experts that are elsewhere.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["plain", "triton"])
def mix(request):
    return importlib.import_module(f"loadstone.backends.torch.{request.param}.experts").mix


def random_experts(encodings, rng, reordered=False):
    """`encodings` has those of each expert's gate, up and down."""
    inner = 6 if {each[2] for each in encodings} == {"BF16"} else 32
    shapes = (inner, WIDTH), (inner, WIDTH), (WIDTH, inner)
    return [
        [random_tensor(each[role], *shape, rng, reordered and at != 1) for at, each in enumerate(encodings)]
        for role, shape in enumerate(shapes)
    ]


def expected_mix(x, scores, tensors, active, normalised, first, terms=None):
    gates, ups, downs = ([tensor.expected.astype(np.float64) for tensor in role] for role in tensors)
    result = np.zeros(x.shape)
    rising, falling, scales = terms or (np.zeros((len(ups), 2)), np.zeros(len(ups)), np.ones(scores.shape[1]))
    for token, (row, own) in enumerate(zip(x, scores, strict=True)):
        chosen = np.argsort(-own, kind="stable")[:active]
        shares = np.exp(own[chosen]) / np.exp(own[chosen] if normalised else own).sum()
        for expert, share in zip(chosen - first, shares, strict=True):
            if 0 <= expert < len(ups):
                gate, up = np.stack([gates[expert] @ row, ups[expert] @ row]) + rising[expert].reshape(2, -1)
                own = downs[expert] @ (gate * (1 + np.tanh(gate / 2)) / 2 * up) + falling[expert]
                result[token] += share * scales[first + expert] * own
    return result


def check(mix, tensors, tokens, place, dtype, rng, normalised=True, first=0, size=1.0, scores=None, terms=None):
    stack = load_experts(*tensors, place, dtype)
    if terms:
        rising, falling, scales = (torch.tensor(each, dtype=torch.float32, device=place) for each in terms)
        stack = replace(stack, rising_biases=rising, falling_biases=falling, scales=scales)
    for count in tokens:
        x = torch.tensor(rng.normal(0, size, (count, 2 * WIDTH)), dtype=torch.float32).to(place)[:, WIDTH:]
        rated = rng.integers(-2, 3, (count, ALL)) if scores is None else np.tile(scores, (count, 1))
        on_device = torch.tensor(np.hstack([rated, rated + 9]), dtype=torch.float32, device=place).chunk(2, 1)[0]
        result = mix(x, on_device, stack, 3, normalised, first, "silu")
        expected = expected_mix(x.cpu().double().numpy(), rated, tensors, 3, normalised, first, terms)
        assert_near(result, expected, dtype, roundings=4)


@pytest.mark.parametrize("encoding", ["BF16", "Q4_0"])
def test_tokens_go_through_their_best_experts(mix, encoding, place, dtype, rng):
    check(mix, random_experts([[encoding] * 3] * ALL, rng), [0, 1, 5], place, dtype, rng)


def test_a_rank_adds_only_its_own_experts(mix, place, rng):
    tensors = random_experts([["BF16"] * 3] * 2, rng)
    check(mix, tensors, [2, 5], place, torch.float32, rng, normalised=False, first=3)
    check(mix, tensors, [1, 5], place, torch.float32, rng, first=3, scores=[2, 2, 2, 1, 1, 1])


def test_packed_experts_with_biases_and_scales(mix, place, rng):
    terms = rng.normal(size=(3, 64)), rng.normal(size=(3, WIDTH)), rng.uniform(0.5, 2, ALL)
    check(mix, random_experts([["MXFP4"] * 3] * 3, rng), [1, 5], place, torch.float32, rng, first=2, terms=terms)


def test_a_long_prompt_may_crowd_a_few_experts(mix, place, rng, monkeypatch):
    monkeypatch.setattr(matrix, "CHUNK_VALUES", 20 * 3 * WIDTH // 2)
    monkeypatch.setattr(triton_experts, "_BLOCK", 16)
    tensors = random_experts([["BF16"] * 3] * 3, rng)
    check(mix, tensors, [21], place, torch.float16, rng, scores=[1, -9, 0, *[-9] * 30, 2])


def test_experts_may_differ_in_encoding_and_column_order(mix, place, rng):
    grouped = "INT4_G32_F16"
    mixed = random_experts([["Q4_0", "BF16", "BF16"], ["BF16"] * 3, ["Q4_0"] * 3], rng)
    for tensors in (mixed, random_experts([[grouped] * 3] * 3, rng, reordered=True)):
        check(mix, tensors, [1, 5], place, torch.float16, rng, scores=[1, 2, 0, -1, -1, -1])


def test_float16_has_the_range_of_float32(mix, place, rng):
    check(mix, random_experts([["BF16"] * 3] * ALL, rng), [1, 5], place, torch.float16, rng, size=1e6)


@pytest.mark.parametrize(("tokens", "spoilt"), [(2, slice(4, 5)), (5, slice(None))])
def test_a_score_that_is_not_a_number_spoils_its_own_token_alone(mix, tokens, spoilt, place, rng):
    tensors = random_experts([["BF16"] * 3] * ALL, rng)
    x, scores = (rng.normal(size=(tokens, columns)).astype(np.float32) for columns in (WIDTH, ALL))
    scores[0, spoilt] = np.nan
    stack = load_experts(*tensors, place, torch.float16)
    result = mix(torch.tensor(x, device=place), torch.tensor(scores, device=place), stack, 3, False, 0, "silu")
    assert result[0].isnan().all()
    assert_near(result[1:], expected_mix(x[1:], scores[1:], tensors, 3, False, 0), torch.float16, roundings=4)


def test_what_plain_torch_says_can_be_captured_never_waits_for_the_device(rng):
    stack = load_experts(*random_experts([["INT4_G32_F16"] * 3] * 3, rng, True), torch.device("meta"), torch.float16)

    def run(tokens):
        x, scores = (torch.empty((tokens, columns), device="meta") for columns in (WIDTH, ALL))
        return plain.mix(x, scores, stack, 3, True, 0, "silu")

    most = max(tokens for tokens in range(100) if stack.can_be_captured("plain", tokens))
    assert run(most).shape == (most, WIDTH)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        run(most + 1)
