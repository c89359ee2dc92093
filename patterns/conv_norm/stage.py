"""What the ops compute. A chain is a list of stages, each `after(pool(before(norm(x))))` with every part optional."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Expression

DTYPES = {str(dtype): dtype for dtype in CUDA_TYPES}
IDENTITY = Expression.parse("(x) return x")
MAX_WINDOW = 16
MAX_PIXELS = 1 << 31

_RISING = {"asinh", "atan", "erf", "hardsigmoid", "hardtanh", "relu", "sigmoid", "tanh"}


class Norm(NamedTuple):
    """`(x + bias - mean) / sqrt(variance + eps) * weight + shift`, without the terms that are None.

    The statistics are [samples, groups] for a group norm. All else has a value for each channel.
    """

    bias: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    weight: Tensor | None = None
    shift: Tensor | None = None


@dataclass(frozen=True)
class Stage:
    dtype: torch.dtype  # of the result
    norm: Literal["given", "batch", "group"] = "given"  # where the statistics come from, if there are any
    groups: int = 0
    eps: float = 0.0
    momentum: float | None = None  # if it updates running statistics
    before: Expression = IDENTITY
    pool: Literal["max", "mean"] = "max"
    window: tuple[int, int] = (1, 1)  # and the pool's stride
    ceil_mode: bool = False
    after: Expression = IDENTITY
    ordered: bool = True  # whether the moments must be summed in a fixed order

    @property
    def pools(self) -> bool:
        return self.window != (1, 1)

    @property
    def is_unpooled_group(self) -> bool:
        """Whether the group kernel can run it together with the stage before."""
        return self.norm == "group" and not self.pools

    @property
    def is_idle(self) -> bool:
        """Whether it does nothing after its norm."""
        return not self.pools and self.before == self.after == IDENTITY

    @property
    def is_monotone(self) -> bool:
        """Whether its pool may come first, and pick each window's largest or smallest x."""
        return self.pools and self.pool == "max" and _rises(self.before)

    def unpooled(self) -> Stage:
        """What is left of a monotone stage once the extremes are picked."""
        return replace(self, window=(1, 1))

    def pooled_shape(self, x: Tensor) -> tuple[int, ...]:
        sizes = ((n + (k - 1) * self.ceil_mode) // k for n, k in zip(x.shape[2:], self.window, strict=True))
        return *x.shape[:2], *sizes

    def statistics_shape(self, x: Tensor) -> tuple[int, ...]:
        return (x.shape[0], self.groups) if self.norm == "group" else (x.shape[1],)

    def group_size(self, x: Tensor) -> int:
        return x.shape[1] // self.groups if self.norm == "group" else 1

    def count(self, x: Tensor) -> int:
        """The number of elements behind each mean."""
        return x.shape[2] * x.shape[3] * (self.group_size(x) if self.norm == "group" else x.shape[0])


def to_text(stages: Sequence[Stage]) -> str:
    return json.dumps([vars(stage) for stage in stages], default=str)


@functools.lru_cache(maxsize=1024)
def from_text(text: str) -> tuple[Stage, ...]:
    parsers: dict[str, Callable[[Any], Any]] = {"dtype": DTYPES.__getitem__, "window": tuple}
    parsers["before"] = parsers["after"] = Expression.parse
    return tuple(
        Stage(**{name: parsers[name](x) if name in parsers else x for name, x in fields.items()})
        for fields in json.loads(text)
    )


def _rises(activation: Expression) -> bool:
    """Whether it never falls, has a finite slope, and has no slope where it makes ties.

    `clamp` fails the last test. It passes a gradient at its bounds, so there it matters which of the ties is picked.
    """
    rising: set[str | int] = {"x"}

    def is_constant(operand: str | int, positive: bool = False) -> bool:
        return operand != "x" and isinstance(operand, str) and (0 if positive else -1e30) < float(operand) < 1e30

    for i, (function, operands) in enumerate(activation.statements):
        x, *others = operands[::-1] if function in ("add", "mul") and is_constant(operands[0]) else operands
        if function in ("add", "sub"):
            rises = is_constant(others[0])
        elif function in ("mul", "div", "leaky_relu", "elu"):
            rises = all(is_constant(other, positive=True) for other in others)
        else:
            rises = function in _RISING
        if rises and x in rising:
            rising.add(i)
    return activation.outputs[0] in rising
