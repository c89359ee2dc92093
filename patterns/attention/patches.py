"""`fusion::attention_patches`: a patch convolution, and a projection of all that it gives for an image.

Both are linear. So for many images, the convolution's transpose first folds the two weights into one, which then
projects the images as they lie. The maps are never made, and most of the arithmetic goes too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import composite_op, size_hint
from fusion_backend.rows.ir import FACTOR_DTYPES

from ..common.tensors import DTYPES, dtype_name, needs_grad
from ..rows import calls
from .patch_kernels import Tiling, convolution_op, shares_for, totals_op, transpose_op


def _forward(text: str, dtype: str, folds: bool, images: Tensor, *parameters: Any) -> tuple[Tensor, Tensor]:
    """The result, and the folded weight or else the maps."""
    precision, (weight, bias, projection, projection_bias) = Tiling.parse(text).precision, parameters
    if folds:
        folded, projection_bias = transpose_op(projection, weight, bias, projection_bias, text)
        return calls.product(precision, DTYPES[dtype], images, folded, projection_bias), folded
    maps = convolution_op(images, weight, bias, None, text, dtype_name(FACTOR_DTYPES[precision]))
    return calls.product(precision, DTYPES[dtype], maps, projection, projection_bias), maps


def _parameter_grads(maps: Tensor, images: Tensor, scale: Tensor | None, text: str) -> list[Tensor]:
    count = shares_for(Tiling.parse(text), size_hint(maps.shape[0]))
    shares = totals_op(maps, images, scale, text, count)
    totals = calls.sums("float32", [calls.Sum(x, x.flatten(1)) for x in shares]) if count > 1 else shares
    return [total.view(x.shape[1:]) for total, x in zip(totals, shares, strict=True)]


class _Patches(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, dtype: str, folds: bool, *tensors: Any) -> Tensor:
        result, between = _forward(text, dtype, folds, *tensors)
        ctx.text, ctx.folds = text, folds
        images, weight, bias, projection, _ = tensors
        reads_weight = folds or ctx.needs_input_grad[3]  # saving a tensor that eager does not read costs a copy of it
        ctx.save_for_backward(between, images, weight if reads_weight else None, bias if folds else None, projection)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        """The compiler drops the calls whose results are not needed, but their kernels would still be built."""
        between, images, weight, bias, projection = ctx.saved_tensors
        text, precision, for_images = ctx.text, Tiling.parse(ctx.text).precision, ctx.needs_input_grad[3]
        if ctx.folds:
            grad_images = calls.product(precision, images.dtype, grad, between.T) if for_images else None
            grad_folded, grad_projection_bias = calls.sums(
                precision, [calls.Sum(between, grad, images), calls.Sum(between, grad)]
            )
            grad_projection = convolution_op(
                grad_folded, weight, bias, grad_projection_bias, text, dtype_name(projection.dtype)
            )
            of_convolution = _parameter_grads(projection, grad_folded, grad_projection_bias, text)
        else:
            # The maps' gradient is gone before the projection's, which is the largest tensor, is made.
            grad_maps = calls.product(precision, between.dtype, grad, projection.T)
            grad_images = transpose_op(grad_maps, weight, None, None, text)[0] if for_images else None
            of_convolution = _parameter_grads(grad_maps, images, None, text)
            sums = [calls.Sum(projection, grad, between), calls.Sum(projection, grad)]
            grad_projection, grad_projection_bias = calls.sums(precision, sums)
        grads = None, None, None, grad_images, *of_convolution, grad_projection, grad_projection_bias
        return tuple(x if needed else None for x, needed in zip(grads, ctx.needs_input_grad, strict=True))


def _patches(*arguments: Any) -> Tensor:
    tensors, options = arguments[:5], arguments[5:]
    if needs_grad(*tensors):
        return _Patches.apply(*options, *tensors)
    return _forward(*options, *tensors)[0]


patches = composite_op(
    "attention_patches(Tensor images, Tensor weight, Tensor? bias, Tensor projection, Tensor? projection_bias, "
    "str tiling, str dtype, bool folds) -> Tensor",
    _patches,
)
