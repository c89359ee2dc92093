"""Calls the model's convolution without its bias, in the way that cuDNN runs it fastest."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.pattern import Call, size_hint

# Only the first three are fused. The others are matched to say so.
CONVOLUTIONS = ("conv2d", "conv_transpose2d", "convolution", "conv1d", "conv3d", "conv_transpose1d", "conv_transpose3d")

_MAX_GROWTH = 1.25  # of the pixels; a plain convolution multiplies the padding too


def is_transposed(call: Call) -> bool:
    return call.name == "conv_transpose2d" or bool(call.arguments.get("transposed"))


def convolve(call: Call, x: Tensor) -> Tensor:
    """The result is channels-last. Tensor cores want that layout, and cuDNN would otherwise copy to it and back."""

    def laid_out(tensor: Tensor) -> Tensor:
        return tensor.to(call.result.dtype, memory_format=torch.channels_last)

    weight, _, *options = call.arguments.values()
    if padding := _plain_padding(call, x):
        return F.conv2d(laid_out(x), laid_out(weight.flip(2, 3).transpose(0, 1)), padding=padding)
    return call.op(laid_out(x), laid_out(weight), None, *options)


def _plain_padding(call: Call, x: Tensor) -> Sequence[int]:
    """With stride 1, a transposed convolution is a plain one with this padding, for which cuDNN has faster kernels."""
    given = call.arguments
    if not is_transposed(call):
        return ()
    ones, zeros = [given["groups"], *given["stride"], *given["dilation"]], given["output_padding"]
    window, padding = given["weight"].shape[2:], (given["padding"][0], given["padding"][-1])
    if not all(isinstance(n, int) for n in (*ones, *zeros, *window, *padding)) or set(ones) != {1} or any(zeros):
        return ()
    before, after = (math.prod(map(size_hint, each.shape[2:])) for each in (x, call.result))
    plain = [k - 1 - p for k, p in zip(window, padding, strict=True)]
    return plain if min(plain) >= 0 and after <= _MAX_GROWTH * before else ()
