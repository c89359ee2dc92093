"""What other families ask of the linear kernels. None of it is differentiable."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import Expression

from .ops import backward_op, forward_op
from .program import Program, Step, Term, Total

_PLAIN = Expression.parse("(y) return y")
_BIASED = Expression.parse("(y, a0) t0 = add(y, a0); return t0")


class Sum(NamedTuple):
    """`left.T @ right`, or `left.sum(0)` without `right`. It gets the dtype and the layout of `like`."""

    like: Tensor
    left: Tensor
    right: Tensor | None = None


def product(precision: str, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`."""
    inputs = [x, weight] if bias is None else [x, weight, bias]
    numbers, (outputs, depth) = tuple(range(len(inputs))), map(int, weight.shape)
    step = Step(outputs, (Term(0, 1, 0, depth),), numbers[2:], _PLAIN if bias is None else _BIASED, (3,), (dtype,))
    result: Tensor = forward_op(inputs, str(Program(precision, numbers, (step,), (3,))))[0]
    return result


def sums(precision: str, wanted: Sequence[Sum]) -> list[Tensor]:
    """Sums over the same rows, side by side."""
    inputs = {id(x): x for each in wanted for x in each[1:] if x is not None}
    number = {key: i for i, key in enumerate(inputs)}
    totals = tuple(
        Total(number[id(left)], (), like.dtype)
        if right is None
        else Total(number[id(left)], (number[id(right)],), like.dtype, bool(like.stride(0) < like.stride(1)))
        for like, left, right in wanted
    )
    program = Program(precision, tuple(number.values()), (), (), totals)
    return list(backward_op(list(inputs.values()), str(program), True)) if wanted else []
