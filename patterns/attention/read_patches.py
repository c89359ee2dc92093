"""Reads a linear layer on the flattened result of a patch convolution."""

from collections.abc import Iterator

from torch import Tensor

from fusion_backend.pattern import Reading, Root, atoms, extent

from ..common.checks import Refusal
from ..common.tensors import dtype_name
from .parts import Affine, affines, check_dtypes, given, in_places, same, view_of, within, without
from .patch_kernels import Tiling
from .patches import patches

_MAX_PIXELS = 1 << 19  # keeps the grid of the weight's gradient within 65,535 blocks across


def readings(root: Root) -> Iterator[Reading]:
    for projection in affines(root.element, root.device):
        if projection.x.call == "conv2d" and within(root.axes, root.element.axes):
            for convolution in affines(projection.x, root.device):
                rows = without(root.axes, projection.columns)
                flattened = within(convolution.columns, projection.summed) and convolution.x.stored
                if flattened and same(without(convolution.x.axes, convolution.summed, projection.summed), rows):
                    yield from _reading(root, convolution, projection)


def _reading(root: Root, convolution: Affine, projection: Affine) -> Iterator[Reading]:
    rows, channels = without(root.axes, projection.columns), atoms(convolution.columns)
    image = without(convolution.x.axes, rows)
    pixels, places = without(image, projection.summed), without(image, convolution.summed)
    static = all(isinstance(extent(axes), int) for axes in (image, channels, projection.columns))
    if not (static and places and same([*places, *channels], projection.summed)):
        return
    channels_last = without(projection.weight.axes, projection.columns)[0] in places
    views = [
        convolution.x.view(rows, image),
        convolution.weight.view(channels, pixels),
        view_of(convolution.bias, channels),
        projection.weight.view(projection.columns, [*places, *channels] if channels_last else [*channels, *places]),
        view_of(projection.bias, projection.columns),
    ]
    check_dtypes([root.dtype, *(x.dtype for x in given(views))])
    dims = tuple((int(axis.size), axis in places) for axis in image)
    tiling = Tiling(projection.precision, dims, int(extent(channels)), channels_last)
    if tiling.pixels > _MAX_PIXELS:
        raise Refusal(f"a patch has {tiling.pixels} values, above the limit of {_MAX_PIXELS}")
    images, outputs = extent(rows), int(extent(projection.columns))
    # From here on, the folded weight is smaller than the maps. A batch that changes may grow.
    folds = tiling.pixels < tiling.channels and (
        not isinstance(images, int) or images * tiling.channels >= outputs * tiling.pixels
    )

    def rewrite(*tensors: Tensor) -> list[Tensor]:
        return [patches(*in_places(views, tensors), str(tiling), dtype_name(root.dtype), folds)]

    summary = f"{images} images of {tiling.patches} patches, {tiling.pixels} → {tiling.channels} → {outputs}"
    yield Reading(summary, given(views), [rows, projection.columns], rewrite)
