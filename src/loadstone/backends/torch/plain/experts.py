"""A mixture of experts. A slot is one of a token's choices."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from loadstone.backends.torch.matrices.matrix import Matrix, chunks
from loadstone.backends.torch.matrices.stacks import Bank, ExpertStack
from loadstone.backends.torch.plain.products import multiply, narrowed, product
from loadstone.backends.torch.plain.rows import activate
from loadstone.model.spec import Activation


def mix(
    x: Tensor, scores: Tensor, stack: ExpertStack, active: int, normalised: bool, first: int, activation: Activation
) -> Tensor:
    """What the stack's experts, which are those from `first` on, add to each token. Ties go to the lower number."""
    result = torch.empty((len(x), stack.width), dtype=torch.float32, device=x.device)
    for chunk in token_chunks(len(x), stack, active):
        chosen = scores[chunk].sort(dim=1, descending=True, stable=True).indices[:, :active]
        shares = scores[chunk].softmax(1).gather(1, chosen)
        if normalised:
            shares /= shares.sum(1, keepdim=True)
        if stack.scales is not None:
            shares *= stack.scales[chosen]
        experts = chosen - first
        is_absent = (experts < 0) | (experts >= stack.count)
        experts = experts.masked_fill_(is_absent, stack.count).flatten()
        through = partial(_gathered, experts) if stack.can_be_captured("plain", len(x)) else _grouped(experts, stack)
        inputs = x[chunk, None].expand(-1, active, -1).flatten(0, 1)
        gates, ups = _biased(through(inputs, stack.rising, 2 * stack.inner), stack.rising_biases, experts).chunk(2, 1)
        outputs = through(activate(gates, ups, activation, torch.float32), stack.falling, stack.width)
        outputs = _biased(outputs, stack.falling_biases, experts)
        result[chunk] = outputs.unflatten(0, (-1, active)).mul_(shares.masked_fill_(is_absent, 0)[:, :, None]).sum(1)
    return result


def token_chunks(tokens: int, stack: ExpertStack, active: int) -> list[slice]:
    """Each reads the experts again, so they are as long as two chunks of weights allow."""
    return chunks(tokens, active * max(2 * stack.inner, stack.width) // 2)


def _biased(x: Tensor, biases: Tensor | None, experts: Tensor) -> Tensor:
    return x if biases is None else x.add_(biases[experts.clamp(max=len(biases) - 1)])


def _gathered(experts: Tensor, x: Tensor, banks: Sequence[Bank], width: int) -> Tensor:
    """Each slot takes a copy of its expert, so the host need not know which that is."""
    result = torch.zeros((len(x), width), dtype=torch.float32, device=x.device)
    for bank in banks:
        matrix, outputs = bank.matrix, result[:, bank.outputs]
        places = torch.nn.functional.pad(bank.places, (0, 1), value=-1)[experts]
        is_here, places = (places >= 0)[:, None], places.clamp(min=0)
        inputs, factors = narrowed(
            x if matrix.order is None else x.gather(1, matrix.order[places].long()), matrix.dtype
        )
        for chunk in chunks(bank.rows, len(x) * matrix.columns):
            rows = matrix.data.unflatten(0, (-1, bank.rows))[places, chunk]
            weights = matrix.values(rows.flatten(0, 1), matrix.dtype).unflatten(0, (len(x), -1))
            sums = product(inputs[:, None], weights, result.new_empty((len(x), 1, weights.shape[1])))[:, 0]
            outputs[:, chunk] = (sums if factors is None else sums * factors).where(is_here, outputs[:, chunk])
    return result


def _grouped(experts: Tensor, stack: ExpertStack) -> Callable[[Tensor, Sequence[Bank], int], Tensor]:
    """Each expert is read once, for all its slots. This waits for the device."""
    counts = torch.bincount(experts.cpu(), minlength=stack.count + 1).tolist()
    slots_of = experts.argsort(stable=True).split(counts)

    def through(x: Tensor, banks: Sequence[Bank], width: int) -> Tensor:
        result = torch.zeros((len(x), width), dtype=torch.float32, device=x.device)
        for bank in banks:
            for place, expert in enumerate(bank.experts):
                if counts[expert]:
                    result[slots_of[expert], bank.outputs] = multiply(x[slots_of[expert]], _member(bank, place))
        return result

    return through


def _member(bank: Bank, place: int) -> Matrix:
    whole = bank.matrix
    rows, order = whole.data[place * bank.rows :][: bank.rows], None if whole.order is None else whole.order[place]
    return Matrix(rows, whole.dtype, whole.layout, whole.levels, order)
