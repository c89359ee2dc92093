"""What the ops compute. A chain is a list of stages, each `after(pool(before(norm(x))))` with every part optional.

Images are batches in two or three dimensions.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import Expression, vjp

from ..common.tensors import DTYPES, dtype_name

IDENTITY = Expression.parse("(x) return x")
MAX_WINDOW = 16
MAX_PIXELS = 1 << 31

_RISING = {"asinh", "atan", "erf", "hardsigmoid", "hardtanh", "relu", "sigmoid", "tanh"}


class Norm(NamedTuple):
    """`(x + input_bias - mean) / sqrt(variance + eps) * weight + bias`, without the terms that are None.

    The statistics are [samples, groups] for a group norm. All else has a value for each channel, but the input bias of
    a group norm may also be [samples, channels].
    """

    input_bias: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def by_sample(self) -> bool:
        return self.input_bias is not None and self.input_bias.dim() == 2


class Operands(NamedTuple):
    """What a stage's first activation may read beside x, under these names."""

    residual: Tensor | None = None  # of x's shape; the stage then has no pool
    slope: Tensor | None = None  # a value for each channel


class Incoming(NamedTuple):
    """What a stage's backward pass is handed."""

    grad: Tensor
    grad_skip: Tensor | None = None
    choices: Tensor | None = None  # where in its window a sliding pool found each maximum


@dataclass(frozen=True)
class Stage:
    dtype: torch.dtype  # of the result
    norm: Literal["given", "batch", "group"] = "given"  # where the statistics come from, if there are any
    groups: int = 0
    eps: float = 0.0
    momentum: float | None = None  # if it updates running statistics
    before: Expression = IDENTITY  # of x, and of any `Operands`
    pool: Literal["max", "mean"] = "max"
    window: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = ()  # only for a pool that slides: it overlaps, pads or leaves gaps, and has no `after`
    padding: tuple[int, ...] = (0, 0)  # of a sliding pool
    counts_padding: bool = True  # in an average
    ceil_mode: bool = False
    after: Expression = IDENTITY
    skip: torch.dtype | None = None  # if what goes into the pool is a result too
    ordered: bool = True  # whether the moments must be summed in a fixed order
    tuned_samples: int | None = None  # for a dynamic batch, the one size that chooses the kernels

    @property
    def pools(self) -> bool:
        return math.prod(self.window) > 1 or self.slides

    @property
    def slides(self) -> bool:
        return bool(self.stride)

    @property
    def chooses(self) -> bool:
        """Whether its backward pass needs `choices`."""
        return self.slides and self.pool == "max"

    @property
    def is_simple(self) -> bool:
        """Whether each window of x alone gives one result, and there is no other."""
        return len(self.before.inputs) == 1 and not self.slides and self.skip is None

    @property
    def full_before(self) -> Expression:
        """As a function of x and of all operands."""
        return Expression.join(("x", *Operands._fields), self.before)

    @property
    def adds_residual(self) -> bool:
        """Whether the norm's result and the residual have the same gradient."""
        of_x, of_residual, *_ = vjp(self.full_before).outputs
        return "residual" in self.before.inputs and of_x == of_residual

    @property
    def is_unpooled_group(self) -> bool:
        """Whether the group kernel can run it together with the stage before."""
        return self.norm == "group" and not self.pools and self.is_simple

    @property
    def is_idle(self) -> bool:
        """Whether it does nothing after its norm."""
        return not self.pools and self.before == self.after == IDENTITY

    @property
    def is_monotone(self) -> bool:
        """Whether its pool may come first, and pick each window's largest or smallest x."""
        return self.pools and self.pool == "max" and self.is_simple and _rises(self.before)

    def unpooled(self) -> Stage:
        """What is left of a monotone stage once the extremes are picked."""
        return replace(self, window=(1, 1))

    def window_in(self, x: Tensor) -> tuple[int, ...]:
        """With a size for each of the images' dimensions."""
        return (1,) * (x.dim() - 2 - len(self.window)) + self.window

    def pooled_shape(self, x: Tensor) -> tuple[int, ...]:
        def length(n: int, window: int, stride: int, padding: int) -> int:
            last_start = 2 * padding - window  # from the end of the image, counted with the padding before it
            if self.ceil_mode:  # but no window starts in the padding
                last_start = min(last_start + stride - 1, padding - 1)
            return (n + (last_start + stride)) // stride

        window = self.window_in(x)
        stride, padding = (self.stride, self.padding) if self.slides else (window, [0] * len(window))
        return *x.shape[:2], *map(length, x.shape[2:], window, stride, padding)

    def statistics_shape(self, x: Tensor) -> tuple[int, ...]:
        return (x.shape[0], self.groups) if self.norm == "group" else (x.shape[1],)

    def group_size(self, x: Tensor) -> int:
        return x.shape[1] // self.groups if self.norm == "group" else 1

    def count(self, x: Tensor) -> int:
        """The number of elements behind each mean."""
        return math.prod(x.shape[2:]) * (self.group_size(x) if self.norm == "group" else x.shape[0])


def channels_last_format(x: Tensor) -> torch.memory_format:
    return torch.channels_last_3d if x.dim() == 5 else torch.channels_last


def is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=channels_last_format(x))


def _as_text(value: Expression | torch.dtype) -> str:
    return dtype_name(value) if isinstance(value, torch.dtype) else str(value)


def to_text(stages: Sequence[Stage]) -> str:
    return json.dumps([vars(stage) for stage in stages], default=_as_text)


@functools.lru_cache(maxsize=1024)
def from_text(text: str) -> tuple[Stage, ...]:
    parsers: dict[str, Callable[[Any], Any]] = {"dtype": DTYPES.__getitem__, "skip": DTYPES.get}
    parsers["window"] = parsers["stride"] = parsers["padding"] = tuple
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
