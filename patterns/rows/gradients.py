"""Gives the gradients of a program's inputs the shapes and the layouts that autograd expects."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fusion_backend.pattern import RowProgram, Value


def by_columns(program: RowProgram, tracked: Mapping[Value, Tensor]) -> list[Value]:
    """The weights among these that are stored by columns."""
    weights = {each.operands[0] for each in program.find("matmul")}
    return [x for x, tensor in tracked.items() if x in weights and x.shape[0] != 1 and tensor.stride(-2) == 1]


def summed_to(x: Value, shape: Sequence[int], y: Value, grad: Tensor) -> Tensor:
    """The gradient `y` of an input `x` that was broadcast. Either may have a first dim for an ensemble's networks."""
    rank = max(len(x.shape), len(y.shape))

    def padded(sizes: Sequence[int], own: int) -> tuple[int, ...]:
        return *sizes[: len(sizes) - own], *[1] * (rank - own), *sizes[len(sizes) - own :]

    if grad.dim() == len(y.shape):
        return (grad.expand(1, -1) if grad.dim() < len(shape) else grad).sum_to_size(shape)
    return grad.view(padded(grad.shape, len(y.shape))).sum_to_size(padded(shape, len(x.shape))).view(shape)
