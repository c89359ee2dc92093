"""The arguments of the op, and the sizes that decide how its kernel is cut."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from fusion_backend.pattern import RowProgram

from ...common.sizes import ceil_div, fragments_in
from ...rows.code_size import expression_instructions
from ..convolve import Convolution
from ..tiling import QUAD_BYTES, Axis
from .boxes import Problem
from .tail import Tail

DIMS = 3  # of the kernel's images

_FLAT = Axis(1, 1, 1, 1, 0, 1)  # for a dim that the images lack
_REDUCE_INSTRUCTIONS, _RESULT_INSTRUCTIONS, _MOMENTS_INSTRUCTIONS = 12, 24, 48  # for each fragment


class Filters(NamedTuple):
    weight: Tensor
    convolution: Convolution


class Job(NamedTuple):
    x: Tensor
    filters: Filters | None  # None if x is a convolution's result already
    operands: Sequence[Tensor]
    tail: Tail
    samples: int  # that the kernel is tuned for
    channels_last: bool  # of the result

    @property
    def turns(self) -> bool:
        """Whether it writes channel by channel."""
        return not (self.channels_last or self.tail.total or self.tail.width == 1)

    @property
    def images(self) -> Tensor:
        return self.filters.convolution.empty_result(self.x, self.filters.weight) if self.filters else self.x

    @property
    def problem(self) -> Problem:
        tail, images, window = self.tail, self.images, self.tail.window
        axes, quads, exact = [_FLAT._replace(window=n) for n in window], 0, False
        if self.filters:
            weight, convolution = self.filters
            window = convolution.stride if convolution.transposed and not tail.pools else window
            axes, exact = convolution.axes(window, weight), convolution.is_exact
            quads = ceil_div(int(self.x.shape[1]) * images.itemsize, QUAD_BYTES)
        cells = tail.pooled_size(images) if tail.pools else map(ceil_div, map(int, images.shape[2:]), window)
        pooled, results = (fragments_in(x.outputs[0].width) for x in (tail.before, tail.after))
        turned = (1 if tail.pools else window[-1]) * self.turns
        each_pixel = _instructions(tail.before) + _RESULT_INSTRUCTIONS * pooled
        moments = _MOMENTS_INSTRUCTIONS * results * (tail.total == "moments")
        return Problem(
            axes=(*[_FLAT] * (DIMS - len(window)), *axes),
            cells=padded(cells),
            samples=self.samples,
            quads=quads,
            outputs=int(images.shape[1]),
            exact=exact,
            is_half=images.itemsize == 2,
            operands=len(self.operands),
            turned=turned,
            held=8 * (pooled if tail.pools else results * max(0, turned - 1)),
            summed=4 * results * tail.sums,
            instructions=math.prod(window) * each_pixel + _instructions(tail.after) + moments,
        )


def _instructions(program: RowProgram) -> float:
    maps = (fragments_in(x.result.width) * expression_instructions(x.expression) for x in program.find("map"))
    return sum(maps) + sum(fragments_in(x.operands[0].width) for x in program.find("reduce")) * _REDUCE_INSTRUCTIONS


def padded(sizes: Iterable[int]) -> tuple[int, ...]:
    return (*[1] * DIMS, *sizes)[-DIMS:]
