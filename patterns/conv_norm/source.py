"""Collects a kernel's arguments and its config.h. The structs that the arguments fill are in cuda_kernels/conv_norm."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusion_backend.pattern import vjp

from ..common.config import FamilyConfig
from ..common.sizes import ceil_div
from ..common.tensors import dtype_of
from .layout import Layout
from .stage import MAX_PIXELS, Norm, Operands, Stage, is_channels_last

_NO_FRAMES = (1, 1), (1, 1), (0, 0)


class Source(FamilyConfig):
    family = "conv_norm"

    @staticmethod
    def over(
        its: Layout, stage: Stage, x: Tensor, norm: Norm, streams: bool = False, reads: Tensor | None = None
    ) -> Source:
        """For a kernel that passes over x, or computes it from what it `reads`.

        Its first arguments are the `Grid`, what it reads and the `StageNorm`.
        """
        reads = x if reads is None else reads
        size, pooled, cell, cells = map(_in_3d, (x.shape[2:], stage.pooled_shape(x)[2:], its.cell, its.cells))
        if x.shape[0] * max(math.prod(size), math.prod(pooled)) >= MAX_PIXELS:
            raise ValueError("fusion::conv_norm takes images with fewer than 2^31 pixels in all")
        source = Source(x.shape[1], *size, *pooled)
        source.divisors(*cells)
        source.add(its.segment_cells, its.chunk_channels)
        source.divisors(its.chunks, its.parts)
        source.images(reads)
        source.norm("StageNorm", stage, x, norm)
        source.define(
            Input=reads.dtype,
            kThreads=its.threads,
            kBlocksPerSm=its.blocks_per_sm,
            kLanes=its.lanes,
            kPack=its.pack,
            kAhead=its.ahead,
            kStreams=streams,
            kTurnsInput=not is_channels_last(x),
            kVolumes=x.dim() == 5,
            kWindowDepth=cell[0],
            kWindowHeight=cell[1],
            kWindowWidth=cell[2],
            kRagged=any(n * k > length for n, k, length in zip(cells, cell, size, strict=True)),
            kSkips=stage.skip is not None,
            kMonotone=stage.is_monotone,
            kAverages=stage.pools and stage.pool == "mean",
            before=stage.full_before,
            before_vjp=vjp(stage.full_before),
            after=stage.after,
            after_vjp=vjp(stage.after),
        )
        return source

    def divisors(self, *values: int) -> None:
        for value in values:
            shift = 31 + (value - 1).bit_length()
            self.add(value, ceil_div(1 << shift, value), shift)

    def images(self, x: Tensor | None) -> None:
        """Adds an `ImageTensor`."""
        self.strided(None if x is None else x[:, :, *[None] * (5 - x.dim())], 5)

    def operands(self, operands: Operands) -> None:
        residual, slope = operands
        self.images(residual)
        self.values(Slope=slope)
        self.define(Residual=torch.float32 if residual is None else residual.dtype, kResidual=residual is not None)
        self.define(kTurnsResidual=residual is not None and not is_channels_last(residual))

    def frames(self, stage: Stage) -> None:
        """Defines what sliding.cuh needs."""
        window, stride, padding = (stage.window, stage.stride, stage.padding) if stage.slides else _NO_FRAMES
        self.define(kSlides=stage.slides, kCountsPadding=stage.counts_padding)
        self.define(kFrameHeight=window[0], kStrideDown=stride[0], kPaddingTop=padding[0])
        self.define(kFrameWidth=window[1], kStrideAcross=stride[1], kPaddingLeft=padding[1])

    def values(self, **tensors: Tensor | None) -> None:
        """Adds a `Strided` vector for each, and gives its element's type that name."""
        self.define(**{name: self._vector(x) for name, x in tensors.items()})

    def norm(self, name: str, stage: Stage, x: Tensor, norm: Norm) -> None:
        bias, sample_stride = norm.input_bias, 0
        if bias is not None and norm.by_sample:
            bias, sample_stride = bias[0], bias.stride(0)
        types = ", ".join(map(self._vector, norm._replace(input_bias=bias)))
        self.define(**{name: f"Norm<{types}, {str(norm.by_sample).lower()}>"})
        self.divisors(stage.group_size(x))
        self.add(stage.groups, float(stage.eps), sample_stride)

    def _vector(self, x: Tensor | None) -> str:
        self.strided(None if x is None else x.view(-1), 1)
        return self.type_name(dtype_of(x))


def _in_3d(sizes: Sequence[int]) -> tuple[int, ...]:
    return (1, *sizes)[-3:]
