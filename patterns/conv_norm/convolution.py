"""Runs the model's convolution without its bias, in the way that is fastest: on our kernel, or in cuDNN."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.pattern import Call, Gpu, size_hint

from ..common.sizes import FRAGMENT
from ..common.tensors import dtype_name
from .convolve import Convolution, allows_tf32, problem, takes
from .stage import Stage, channels_last_format
from .tiling import Problem, best_tiling

CONVOLUTIONS = ("convolution", *(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)))

_MAX_GROWTH = 1.25  # of the pixels; a plain convolution multiplies the padding too
_IN_2D: dict[str, Any] = {
    "conv1d": torch.conv2d,
    "conv_transpose1d": torch.conv_transpose2d,
    "convolution": torch.convolution,
}
_FOR_ONE_ROW = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}

# What cuDNN and a pass over its result achieve on a multiprocessor of an H200, in a microsecond.
_BYTES, _HALF_PRODUCTS, _EXACT_PRODUCTS = 24e3, 2.6e6, 0.2e6
_SAVED_LAUNCHES_US = 6
_MARGIN = 1.1


def is_transposed(call: Call) -> bool:
    return call.name.startswith("conv_transpose") or bool(call.arguments.get("transposed"))


def as_images(x: Tensor) -> Tensor:
    """Gives 1-D images one row, since PyTorch has no channels-last layout for them."""
    return x.unsqueeze(2) if x.dim() == 3 else x


def own_convolution(call: Call, stage: Stage, x: Tensor) -> Convolution | None:
    """For inference, if our kernel can run it with the stage that follows, and is faster than cuDNN and a pass."""
    filters = call.arguments["weight"]
    if x.dim() != 4 or not takes(stage) or 0 in map(size_hint, x.shape) or not (convolution := described(call)):
        return None
    gpu, its = Gpu.for_reports(x.device), problem(convolution, stage, x, filters, call.result)
    if (tiling := best_tiling(gpu, its)) is None or tiling.spills:
        return None
    return convolution if _MARGIN * tiling.microseconds < _cudnn_microseconds(gpu, its, x) else None


def _cudnn_microseconds(gpu: Gpu, its: Problem, x: Tensor) -> float:
    """A low estimate, with the pass over the result and any copy of x to channels-last."""
    cells = its.samples * math.prod(its.cells) * its.outputs
    read = math.prod(map(size_hint, x.shape)) * its.factor_bytes / _BYTES
    written = cells * its.down.window * its.across.window * its.factor_bytes / _BYTES
    products = cells * its.inputs * len(its.down.offsets) * len(its.across.offsets)
    rate = _EXACT_PRODUCTS if its.exact else 2 * _HALF_PRODUCTS / its.factor_bytes
    turning = 2 * read * (size_hint(x.stride(1)) != 1)
    return (turning + max(products / rate, read + written) + written) / gpu.multiprocessors + _SAVED_LAUNCHES_US


def described(call: Call) -> Convolution | None:
    given, shape = call.arguments, call.arguments["weight"].shape

    def for_each_dim(name: str) -> list[Any]:
        values = given.get(name, [0])
        return [values[dim % len(values)] for dim in range(len(shape) - 2)]

    stride, padding, dilation, extra = map(for_each_dim, ("stride", "padding", "dilation", "output_padding"))
    if given["padding"] in ("valid", "same"):
        both_sides = [
            d * (taps - 1) * (given["padding"] == "same") for d, taps in zip(dilation, shape[2:], strict=True)
        ]
        padding = [None if n % 2 else n // 2 for n in both_sides]
    numbers = given["groups"], *shape, *stride, *padding, *dilation, *extra
    if not all(isinstance(n, int) for n in numbers) or given["groups"] != 1:
        return None
    return Convolution(dtype_name(call.result.dtype), is_transposed(call), stride, padding, dilation, extra)


def why_not_channels_last(call: Call, saves_passes: bool) -> str | None:
    """Why a convolution that the model runs in NCHW is better left so."""
    given = call.arguments
    if not (allows_tf32() if call.result.dtype == torch.float32 else torch.backends.cudnn.enabled):
        return "channels-last convolutions are slower without cuDNN's tensor-core kernels"
    groups, (first, second) = size_hint(given["groups"]), map(size_hint, given["weight"].shape[:2])
    inputs = first if is_transposed(call) else second * groups
    if groups not in (1, inputs):
        return "a grouped convolution may be slower channels-last, and the model does not run it so"
    if inputs < FRAGMENT and not saves_passes:
        return f"with fewer than {FRAGMENT} input channels, the change to channels-last costs what it saves"
    return None


def keeps_bias(call: Call) -> bool:
    """cuDNN rounds a 16-bit result before the bias is added, and the CPU's convolution after that.

    Rounding elsewhere than eager does would put other values across an activation's kink, which moves their gradients.
    """
    return call.arguments["bias"] is not None and call.result.dtype.itemsize == 2 and not call.result.is_cuda


def convolve(call: Call, x: Tensor, turns: bool = True) -> Tensor:
    """In cuDNN. If it `turns` them, all is channels-last: for tensor cores, cuDNN would copy to that and back."""

    def laid_out(tensor: Tensor) -> Tensor:
        images = as_images(tensor)
        return images.to(call.result.dtype, memory_format=channels_last_format(images) if turns else None)

    (_, weight), _, *options = call.arguments.items()
    bias = call.arguments["bias"].to(call.result.dtype) if keeps_bias(call) else None
    if x.dim() == 3:
        return _IN_2D[call.name](laid_out(x), laid_out(weight), bias, *(_with_row(*each) for each in options))
    if x.dim() == 4 and (padding := _plain_padding(call, x)):
        return F.conv2d(laid_out(x), laid_out(weight.flip(2, 3).transpose(0, 1)), bias, padding=padding)
    filters = laid_out(weight)
    is_turned = size_hint(weight.shape[1]) > 1 and size_hint(weight.stride(1)) > size_hint(filters.stride(1))
    if is_turned and x.dim() == 5 and not call.result.requires_grad:
        filters = filters.as_strided(filters.shape, filters.stride())  # or Inductor makes both copies contiguous
    return call.op(laid_out(x), filters, bias, *(value for _, value in options))


def _with_row(name: str, value: Any) -> Any:
    return [_FOR_ONE_ROW[name], *value] if isinstance(value, list | tuple) else value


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
