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


class Job(NamedTuple):
    x: Tensor
    filters: Tensor
    operands: Sequence[Tensor]
    convolution: Convolution
    tail: Tail
    samples: int  # that the kernel is tuned for
    channels_last: bool  # of the result

    @property
    def turns(self) -> bool:
        """Whether it writes channel by channel."""
        return not (self.channels_last or self.tail.total or self.tail.width == 1)

    @property
    def images(self) -> Tensor:
        return self.convolution.empty_result(self.x, self.filters)

    @property
    def problem(self) -> Problem:
        tail, convolution, images = self.tail, self.convolution, self.images
        window = tail.window if tail.pools or not convolution.transposed else convolution.stride
        cells = tail.pooled_size(images) if tail.pools else map(ceil_div, map(int, images.shape[2:]), window)
        pooled, results = (fragments_in(x.outputs[0].width) for x in (tail.before, tail.after))
        turned = (1 if tail.pools else window[-1]) * self.turns
        each_pixel = _instructions(tail.before) + _RESULT_INSTRUCTIONS * pooled
        moments = _MOMENTS_INSTRUCTIONS * results * (tail.total == "moments")
        return Problem(
            axes=(*[_FLAT] * (DIMS - len(window)), *convolution.axes(window, self.filters)),
            cells=padded(cells),
            samples=self.samples,
            quads=ceil_div(int(self.x.shape[1]) * images.itemsize, QUAD_BYTES),
            outputs=int(images.shape[1]),
            exact=convolution.is_exact,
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
