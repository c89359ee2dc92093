"""What follows a convolution: a row program on each pixel, a pool, another program, and a sum over the image."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import RowProgram, interpret
from fusion_backend.rows.text import parse, recipe

from ...common.tensors import DTYPES


class Tail(NamedTuple):
    """Each program takes the pixels and then its operands, which have a value for each channel or for all.

    An operand with rows stands for a tensor with a row for each sample.
    """

    before: RowProgram
    after: RowProgram
    window: Sequence[int]  # of the pool, with a 1 for each dim if there is none
    pool: str  # "max" or "sum"
    total: str | None  # "sum", "mean", or "moments" for the channels' means and then their variances
    dtype: str

    @staticmethod
    def parse(text: str) -> "Tail":
        before, after, window, *others = json.loads(text)
        return Tail(parse(before), parse(after), tuple(window), *others)

    def __str__(self) -> str:
        return json.dumps([recipe(self.before), recipe(self.after), *self[2:]])

    @property
    def pools(self) -> bool:
        return math.prod(self.window) > 1

    @property
    def sums(self) -> int:
        """Over the image, for each channel."""
        return 2 if self.total == "moments" else bool(self.total)

    def operand_shapes(self, samples: int) -> list[tuple[int, ...]]:
        return [x.sized(samples) for program in (self.before, self.after) for x in program.inputs[1:]]

    @property
    def width(self) -> int:
        return self.after.outputs[0].width

    def pooled_size(self, images: Tensor) -> list[int]:
        return [int(n) // each for n, each in zip(images.shape[2:], self.window, strict=True)]

    def empty_result(self, images: Tensor, channels_last: bool) -> Tensor:
        """`images` are like the convolution's result."""
        size = [1] * len(self.window) if self.total else self.pooled_size(images)
        order = (0, *range(2, images.dim()), 1) if channels_last else tuple(range(images.dim()))
        shape = images.shape[0], self.width * max(1, self.sums), *size
        return torch.empty_permuted(shape, order, dtype=DTYPES[self.dtype], device=images.device)

    def reference(self, images: Tensor, operands: Sequence[Tensor]) -> Tensor:
        count = len(self.before.inputs) - 1
        y = _on_pixels(self.before, images, operands[:count])
        for dim, size in enumerate(self.window, 2):
            y = (torch.amax if self.pool == "max" else torch.sum)(y.unfold(dim, size, size), -1)
        y = _on_pixels(self.after, y, operands[count:])
        dims = list(range(2, y.dim()))
        if self.total == "moments":
            return torch.cat(torch.var_mean(y.double(), dims, correction=0, keepdim=True)[::-1], 1)
        return y.mean(dims, keepdim=True) if self.total == "mean" else y.sum(dims, keepdim=True) if self.total else y


def _on_pixels(program: RowProgram, images: Tensor, operands: Sequence[Tensor]) -> Tensor:
    pixels = images.movedim(1, -1)
    rows = pixels.flatten(0, -2)
    count = math.prod(images.shape[2:])
    spread = (x.repeat_interleave(count, 0) if x.dim() == 2 else x for x in operands)
    (y,) = interpret(program, [rows, *spread], [len(rows)])
    return y.unflatten(0, pixels.shape[:-1]).movedim(-1, 1)
