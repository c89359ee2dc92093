"""The kernel op that convolves and runs the first stage, for inference."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu, Launch, kernel_op, size_hint

from ..common.checks import requirement
from ..common.sizes import WARP, ceil_div
from ..common.tensors import DTYPES
from . import ops, plan, reference
from .layout import Layout
from .source import Source
from .stage import Norm, Operands, Stage, from_text, is_channels_last
from .tiling import WARPS, Axis, Problem, Tiling, best_tiling

_PACK = _LANES = 4  # as the tensor cores leave a fragment of results
_PACKET_BYTES = 16

_require = requirement("conv_norm")


class Convolution(NamedTuple):
    """With one group."""

    dtype: str  # of the factors and of the result
    transposed: bool
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    output_padding: Sequence[int]
    avoids_tf32: bool = False  # even where cuDNN may use it

    @staticmethod
    def parse(text: str) -> Convolution:
        return Convolution(*json.loads(text))

    def __str__(self) -> str:
        return json.dumps(self)

    def by_output(self, filters: Tensor) -> Tensor:
        return filters.transpose(0, 1) if self.transposed else filters

    def empty_result(self, x: Tensor, filters: Tensor) -> Tensor:
        def length(n: int, taps: int, stride: int, padding: int, dilation: int, extra: int) -> int:
            growth = dilation * (taps - 1) - 2 * padding
            return (n - 1) * stride + growth + extra + 1 if self.transposed else (n - growth - 1) // stride + 1

        size = map(length, x.shape[2:], filters.shape[2:], *self[2:6])
        return x.new_empty((x.shape[0], filters.shape[self.transposed], *size), dtype=DTYPES[self.dtype])

    def reference(self, x: Tensor, filters: Tensor) -> Tensor:
        """In float32, from rounded factors."""
        x, filters = (each.to(DTYPES[self.dtype]).float() for each in (x, filters))
        return torch.convolution(x, filters, None, *self[2:5], self.transposed, self.output_padding, 1)

    @property
    def is_exact(self) -> bool:
        """Whether it takes three products for float32's precision."""
        return self.dtype == "float32" and (self.avoids_tf32 or not allows_tf32())

    def axes(self, window: Sequence[int], filters: Tensor) -> list[Axis]:
        def axis(window: int, taps: int, stride: int, padding: int, dilation: int) -> Axis:
            steps = (1, -dilation, padding, stride) if self.transposed else (stride, dilation, -padding, 1)
            return Axis(window, taps, *steps)

        return list(map(axis, window, filters.shape[2:], *self[2:5]))


def takes(stage: Stage) -> bool:
    """Whether the kernel can do without the convolution's whole result."""
    return stage.is_monotone if stage.norm == "batch" else stage.norm == "given" and stage.pools and stage.is_simple


def allows_tf32() -> bool:
    """The launcher asks for a new plan when this changes."""
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.enabled and Gpu.allows_tf32(cudnn.conv.fp32_precision))


def problem(convolution: Convolution, stage: Stage, x: Tensor, filters: Tensor, images: Tensor) -> Problem:
    """`images` are like the convolution's result."""
    samples, outputs, *size = map(size_hint, images.shape)
    moments = stage.norm == "batch"
    cells = map(ceil_div, size, stage.window) if moments else map(size_hint, stage.pooled_shape(images)[2:])
    down, across = convolution.axes(stage.window, filters)
    per_register = 4 // x.itemsize if input_pack(x) > 1 else 1
    sizes = stage.tuned_samples or samples, tuple(cells), size_hint(x.shape[1]), outputs
    return Problem(down, across, *sizes, images.itemsize, convolution.is_exact, moments, per_register)


def input_pack(x: Tensor, pack: int | None = None) -> int:
    """The channels that one load takes: so many or a whole packet, if x lies so, and else one."""
    pack = pack or _PACKET_BYTES // x.itemsize
    multiples = x.shape[1], x.storage_offset(), x.stride(0), *x.stride()[2:]
    return pack if size_hint(x.stride(1)) == 1 and all(size_hint(n) % pack == 0 for n in multiples) else 1


class _Arguments(NamedTuple):
    x: Tensor
    filters: Tensor
    convolution: Convolution
    stage: Stage
    norm: Norm
    running: Sequence[Tensor | None]
    channels_last: bool

    @staticmethod
    def of(x: Tensor, filters: Tensor, convolution: str, stage: str, channels_last: bool, *tensors: Any) -> _Arguments:
        *norm, running_mean, running_variance = tensors
        parsed = Convolution.parse(convolution), from_text(stage)[0], Norm(*norm)
        return _Arguments(x, filters, *parsed, (running_mean, running_variance), channels_last)


def _fake(*arguments: Any) -> Sequence[Tensor]:
    x, filters, convolution, stage, norm, running, channels_last = _Arguments.of(*arguments)
    _require(x.dim() == filters.dim() == 4, "the kernel convolves batches of 2-D images")
    _require(x.shape[1] == filters.shape[not convolution.transposed], "the filters are for another number of channels")
    _require(x.dtype in CUDA_TYPES and filters.dtype in CUDA_TYPES, "there is no kernel for these dtypes")
    _require(takes(stage), "the stage needs the convolution's whole result")
    images = convolution.empty_result(x, filters)
    ops.check(stage, images, norm)
    if stage.norm == "batch":
        return ops.empty_statistics(stage, images, norm, *running)
    (result,) = ops.empty_forward(stage, images, norm, None, None, channels_last, False)
    return x.new_empty(0), x.new_empty(0), result


def _reference(*arguments: Any) -> Sequence[Tensor]:
    x, filters, convolution, stage, norm, running, _ = _Arguments.of(*arguments)
    images = convolution.reference(x, filters)
    if stage.norm == "batch":
        return reference.statistics(stage, images.to(DTYPES[convolution.dtype]), norm, *running)
    return x.new_empty(0), x.new_empty(0), reference.forward(stage, images, norm, Operands())[0]


def _layout(stage: Stage, tiling: Tiling) -> Layout:
    return Layout(
        pack=_PACK,
        lanes=_LANES,
        ahead=2 * tiling.down,
        threads=WARPS * WARP,
        blocks_per_sm=1,
        cell=stage.window,
        cells=tiling.problem.cells,
        segments=1,
        segment_cells=tiling.problem.samples * math.prod(tiling.problem.cells),
        chunk_channels=tiling.chunk,
        chunks=tiling.chunks,
        parts=tiling.parts,
    )


def _plan(gpu: Gpu, outputs: Sequence[Tensor], *arguments: Any) -> list[Launch]:
    x, filters, convolution, stage, norm, running, _ = _Arguments.of(*arguments)
    (mean, variance, output), images = outputs, convolution.empty_result(x, filters)
    its = problem(convolution, stage, x, filters, images)
    if (tiling := best_tiling(gpu, its)) is None:  # the rewrite has found one, and sizes do not change that
        raise ValueError("fusion::conv_norm_convolve has no tiling for these filters")
    tiling = replace(tiling, problem=its._replace(samples=x.shape[0]))
    layout = _layout(stage, tiling)
    rows = replace(layout, parts=tiling.parts * tiling.warps_down)
    partials = plan.partial_sums(rows, images, 2) if its.moments else (None, 0, 0, 0)

    source = Source.over(layout, stage, images, Norm(weight=norm.weight) if its.moments else norm, reads=x)
    source.add(*x.shape[2:])
    source.strided(convolution.by_output(filters), 4)
    source.add(tiling.tile_count)
    source.divisors(*tiling.tiles)
    source.images(output)
    source.add(*partials)
    source.define(Filter=filters.dtype, Factor=images.dtype, Output=output.dtype, kExact=its.exact)
    source.define(Down=str(its.down), Across=str(its.across), kInputs=its.inputs, kInputPack=input_pack(x))
    source.define(kDown=tiling.down, kAcross=tiling.across, kWarpsAcross=tiling.warps_across)
    source.define(kSliceSteps=tiling.slice_steps, kMoments=its.moments)
    source.define(kPacksOutput=is_channels_last(output) and its.outputs % _PACK == 0)
    launch = source.launch("convolve", layout.blocks, layout.threads, tiling.shared_bytes, tiling.work)
    if not its.moments:
        return [launch]
    statistics = Norm(norm.input_bias, mean, variance)
    return [launch, plan.finish_statistics(rows, partials, stage, images, statistics, *running)]


# Under a batch norm it gives what `statistics_op` would of the convolution's result. Else it gives two empty tensors
# and the stage's result.
convolve_op = kernel_op(
    "conv_norm_convolve(Tensor x, Tensor filters, str convolution, str stage, bool channels_last, "
    "Tensor? input_bias, Tensor? mean, Tensor? variance, Tensor? weight, Tensor? bias, "
    "Tensor(a!)? running_mean, Tensor(b!)? running_variance) -> (Tensor, Tensor, Tensor)",
    fake=_fake,
    reference=_reference,
    plan=_plan,
)
