"""The kernel ops of a patch convolution: itself, its transpose, and its parameters' gradients.

Images and maps are both flat, as [n, elements], and the weight is [channels, pixels]. The bias counts as one more
pixel, whose value in each image is its `scale`, or 1.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu, Launch, kernel_op

from ..common.sizes import WARP, ceil_div, fragments_in
from ..common.tensors import DTYPES, times
from ..rows.precision import FINE_FLOAT32, FRAGMENT_BYTES, PRECISIONS, Precision
from .source import Source, require
from .work import warps_work

_PRODUCT_WARPS, _TOTAL_WARPS = 8, 16
_TOTAL_BLOCKS = 128


class Tiling(NamedTuple):
    precision: str  # "float32", or anything that TF32 is good enough for
    dims: tuple[tuple[int, bool], ...]  # of an image: the size, and whether it counts patches rather than pixels
    channels: int
    channels_last: bool  # in a map

    def __str__(self) -> str:
        return json.dumps(self)

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> Tiling:
        precision, dims, *rest = json.loads(text)
        return Tiling(precision, tuple(map(tuple, dims)), *rest)

    @property
    def patches(self) -> int:
        return math.prod(size for size, counts in self.dims if counts)

    @property
    def pixels(self) -> int:
        return math.prod(size for size, counts in self.dims if not counts)

    @property
    def factors(self) -> Precision:
        return FINE_FLOAT32 if self.precision == "float32" else PRECISIONS["tf32"]

    def image(self, x: Tensor) -> Tensor:
        """A view as [n, *the patches' dims, *the pixels' dims]."""
        order = sorted(range(len(self.dims)), key=lambda dim: not self.dims[dim][1])
        return x.unflatten(1, [size for size, _ in self.dims]).permute(0, *(dim + 1 for dim in order))

    def maps(self, x: Tensor) -> Tensor:
        """A view as [n, channels, patches]."""
        return x.unflatten(1, (-1, self.channels)).mT if self.channels_last else x.unflatten(1, (self.channels, -1))

    def check(self, images: Tensor | None, maps: Tensor | None, weight: Tensor | None, *vectors: Tensor | None) -> int:
        """Gives the number of images. The vectors are the scale, and then the bias."""
        count = next(x for x in (images, maps) if x is not None).shape[0]
        shapes = [(count, self.patches * n) for n in (self.pixels, self.channels)]
        expected = *shapes, (self.channels, self.pixels), (count,), (self.channels,)
        for x, shape in zip((images, maps, weight, *vectors), expected, strict=False):
            require(x is None or (x.shape == shape and x.dtype in CUDA_TYPES), "a tensor does not fit the patches")
        return count


def _patches(tiling: Tiling, images: Tensor) -> Tensor:
    return tiling.image(images.float()).reshape(len(images), tiling.patches, tiling.pixels)


def _source(tiling: Tiling, count: int, **matrices: tuple[Tensor, int, bool]) -> Source:
    """Each of the `matrices` is a view as [n, ...], the number of dims that are its rows, and whether to transpose."""
    source = Source(Precision=tiling.factors.type)
    source.add(count)
    for name, (x, rows, transposed) in matrices.items():
        dims = [f"{size}, {stride}" for size, stride in zip(x.shape[1:], x.stride()[1:], strict=True)]
        indices = [f"Digits<{', '.join(part)}>" for part in (dims[:rows], dims[rows:])][:: -1 if transposed else 1]
        source.define(**{name: f"Matrices<{source.type_name(x.dtype)}, {', '.join(indices)}>"})
        source.add(x, x.stride(0))
    return source


def _add_vectors(source: Source, **vectors: Tensor | None) -> None:
    for name, x in vectors.items():
        source.define(**{name: torch.float32 if x is None else x.dtype})
        source.strided(x, 1)


def _image(tiling: Tiling, x: Tensor, transposed: bool = False) -> tuple[Tensor, int, bool]:
    return tiling.image(x), sum(counts for _, counts in tiling.dims), transposed


def _empty_convolution(images: Tensor, weight: Tensor, bias: Any, scale: Any, text: str, dtype: str) -> Tensor:
    tiling = Tiling.parse(text)
    count = tiling.check(images, None, weight, scale, bias)
    return images.new_empty(count, tiling.patches * tiling.channels, dtype=DTYPES[dtype])


def _convolution(images: Tensor, weight: Tensor, bias: Any, scale: Any, text: str, dtype: str) -> Tensor:
    tiling, maps = Tiling.parse(text), _empty_convolution(images, weight, bias, scale, text, dtype)
    offset = 0 if bias is None else bias.float()[:, None] * (1 if scale is None else scale[:, None, None])
    tiling.maps(maps).copy_(times(weight, _patches(tiling, images).mT) + offset)
    return maps


def plan_convolution(gpu: Gpu, maps: Tensor, images: Tensor, weight: Tensor, *more: Any) -> list[Launch]:
    (bias, scale, text, _), count = more, len(images)
    tiling = Tiling.parse(text)
    source = _source(
        tiling, count, A=(weight.expand(2, -1, -1), 1, False), B=_image(tiling, images), C=(tiling.maps(maps), 1, False)
    )
    source.define(kDots=False)
    _add_vectors(source, Bias=bias, Scale=scale)
    source.add(None)
    fragments = count * fragments_in(tiling.channels) * fragments_in(tiling.patches)
    work = warps_work(gpu, tiling.factors, fragments, fragments_in(tiling.pixels))
    return [source.launch("patch_product", (ceil_div(fragments, _PRODUCT_WARPS),), _PRODUCT_WARPS * WARP, work=work)]


def _empty_transpose(maps: Tensor, weight: Tensor, bias: Any, addend: Any, text: str) -> tuple[Tensor, Tensor]:
    tiling = Tiling.parse(text)
    count = tiling.check(None, maps, weight, addend, bias)
    images = maps.new_empty(count, tiling.patches * tiling.pixels, dtype=torch.float32)
    return images, images.new_empty(count)


def _transpose(maps: Tensor, weight: Tensor, bias: Any, addend: Any, text: str) -> tuple[Tensor, Tensor]:
    tiling, (images, dots) = Tiling.parse(text), _empty_transpose(maps, weight, bias, addend, text)
    tiling.image(images).copy_(times(tiling.maps(maps).mT, weight).view(tiling.image(images).shape))
    dots.copy_(
        (tiling.maps(maps).float().sum(2) * (0 if bias is None else bias)).sum(1) + (0 if addend is None else addend)
    )
    return images, dots


def plan_transpose(gpu: Gpu, outputs: Sequence[Tensor], maps: Tensor, weight: Tensor, *more: Any) -> list[Launch]:
    (bias, addend, text), (images, dots), count = more, outputs, len(maps)
    tiling = Tiling.parse(text)
    source = _source(
        tiling, count, A=(tiling.maps(maps), 1, True), B=(weight.expand(2, -1, -1), 1, True), C=_image(tiling, images)
    )
    source.define(kDots=True)
    _add_vectors(source, Bias=bias, Scale=addend)
    source.add(dots)
    fragments = count * fragments_in(tiling.patches) * fragments_in(tiling.pixels)
    work = warps_work(gpu, tiling.factors, fragments, fragments_in(tiling.channels))
    return [
        source.launch("patch_product", (count + ceil_div(fragments, _PRODUCT_WARPS),), _PRODUCT_WARPS * WARP, work=work)
    ]


def _empty_totals(maps: Tensor, images: Tensor, scale: Any, text: str, shares: int) -> tuple[Tensor, Tensor]:
    tiling = Tiling.parse(text)
    tiling.check(images, maps, None, scale)
    require(shares > 0, "the parameters' gradients need a share")
    weight = maps.new_empty(shares, tiling.channels, tiling.pixels, dtype=torch.float32)
    return weight, weight.new_empty(shares, tiling.channels)


def _totals(maps: Tensor, images: Tensor, scale: Any, text: str, shares: int) -> tuple[Tensor, Tensor]:
    tiling, (weight, bias) = Tiling.parse(text), _empty_totals(maps, images, scale, text, shares)
    weight.zero_()[0] = times(tiling.maps(maps), _patches(tiling, images)).sum(0)
    bias.zero_()[0] = (tiling.maps(maps).float().sum(2) * (1 if scale is None else scale[:, None])).sum(0)
    return weight, bias


def plan_totals(gpu: Gpu, outputs: Sequence[Tensor], maps: Tensor, images: Tensor, *more: Any) -> list[Launch]:
    (scale, text, shares), (weight, bias) = more, outputs
    tiling = Tiling.parse(text)
    factors = {"A": (tiling.maps(maps), 1, False), "B": _image(tiling, images, True)}
    source = _source(tiling, len(maps), **factors, C=(weight, 1, False))
    _add_vectors(source, Scale=scale)
    source.add(bias)
    grid = fragments_in(tiling.channels), fragments_in(tiling.pixels) + 1, shares
    warps = math.prod(grid) * _TOTAL_WARPS
    pairs = len(maps) * math.prod(map(fragments_in, (tiling.patches, tiling.channels, tiling.pixels)))
    work = warps_work(gpu, tiling.factors, warps, ceil_div(pairs, warps))
    return [source.launch("patch_totals", grid, _TOTAL_WARPS * WARP, _TOTAL_WARPS * FRAGMENT_BYTES["float"], work)]


def shares_for(tiling: Tiling, images: int) -> int:
    """As many as give each warp a few products, or about fill a GPU."""
    fragments = fragments_in(tiling.channels) * (fragments_in(tiling.pixels) + 1)
    return max(1, min(_TOTAL_BLOCKS // fragments, images * fragments_in(tiling.patches) // (4 * _TOTAL_WARPS)))


convolution_op = kernel_op(
    "attention_patches_convolution(Tensor images, Tensor weight, Tensor? bias, Tensor? scale, str tiling, str dtype) "
    "-> Tensor",
    fake=_empty_convolution,
    reference=_convolution,
    plan=plan_convolution,
)
# Gives the images, and for each the value of the bias's pixel plus the `addend`. Both are float32.
transpose_op = kernel_op(
    "attention_patches_transpose(Tensor maps, Tensor weight, Tensor? bias, Tensor? addend, str tiling) "
    "-> (Tensor, Tensor)",
    fake=_empty_transpose,
    reference=_transpose,
    plan=plan_transpose,
)
# Gives shares of the gradients of the weight and the bias, if the maps are that of the convolution's result.
totals_op = kernel_op(
    "attention_patches_totals(Tensor maps, Tensor images, Tensor? scale, str tiling, int shares) -> (Tensor, Tensor)",
    fake=_empty_totals,
    reference=_totals,
    plan=plan_totals,
)
