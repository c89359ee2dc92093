"""Collects a kernel's arguments and its config.h. The structs that the arguments fill are in cuda_kernels/conv_norm."""

from __future__ import annotations

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Argument, Expression, Kernel, Launch, device_function, vjp

from .layout import Layout, ceil_div
from .stage import MAX_PIXELS, Norm, Stage


class Source:
    def __init__(self, *arguments: Argument) -> None:
        self._arguments, self._lines = list(arguments), list[str]()

    @staticmethod
    def over(its: Layout, stage: Stage, x: Tensor, norm: Norm, streams: bool = False) -> Source:
        """For a kernel that passes over x. Its first arguments are the `Grid`, x and the `StageNorm`."""
        samples, channels, height, width = x.shape
        if samples * height * width >= MAX_PIXELS:
            raise ValueError("fusion::conv_norm takes images with fewer than 2^31 pixels in all")
        source = Source(channels, height, width, *stage.pooled_shape(x)[2:], *_divisor(its.down), *_divisor(its.across))
        source.add(its.segment_cells, its.slab_channels, *_divisor(its.slabs), *_divisor(its.parts), x)
        source.norm("StageNorm", stage, x, norm)
        source.define(
            Input=x.dtype,
            kThreads=its.threads,
            kBlocksPerSm=its.blocks_per_sm,
            kLanes=its.lanes,
            kPack=its.pack,
            kAhead=its.ahead,
            kStreams=streams,
            kWindowHeight=stage.window[0],
            kWindowWidth=stage.window[1],
            kRagged=its.down * stage.window[0] > height or its.across * stage.window[1] > width,
            kMonotone=stage.is_monotone,
            kAverages=stage.pools and stage.pool == "mean",
            before=stage.before,
            before_vjp=vjp(stage.before),
            after=stage.after,
            after_vjp=vjp(stage.after),
        )
        return source

    def add(self, *arguments: Argument) -> None:
        self._arguments += arguments

    def define(self, **definitions: torch.dtype | Expression | int) -> None:
        for name, value in definitions.items():
            if isinstance(value, torch.dtype):
                self._lines.append(f"using {name} = {CUDA_TYPES[value]};")
            elif isinstance(value, Expression):
                self._lines.append(device_function(name, value))
            else:
                self._lines.append(f"constexpr auto {name} = {str(value).lower()};")

    def values(self, **tensors: Tensor | None) -> None:
        """Adds a `Values` for each, and gives its element's type that name."""
        self._lines += [f"using {name} = {self._vector(x)};" for name, x in tensors.items()]

    def norm(self, name: str, stage: Stage, x: Tensor, norm: Norm) -> None:
        self._lines.append(f"using {name} = Norm<{', '.join(map(self._vector, norm))}>;")
        self.add(*_divisor(stage.group_size(x)), stage.groups, float(stage.eps))

    def launch(self, name: str, blocks: int, threads: int, shared_bytes: int = 0) -> Launch:
        kernel = Kernel(f"conv_norm/{name}.cu", f"conv_norm_{name}", "\n".join([*self._lines, ""]))
        return Launch(kernel, (blocks,), threads, self._arguments, shared_bytes)

    def _vector(self, x: Tensor | None) -> str:
        self.add(x, 0 if x is None else x.view(-1).stride(0))
        return "void" if x is None else CUDA_TYPES[x.dtype]


def _divisor(value: int) -> tuple[int, int, int]:
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift
