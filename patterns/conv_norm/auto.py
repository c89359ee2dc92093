"""Which chains `fuse="auto"` leaves to Inductor. The limits come from benchmarks/conv_norm_sweep.py on an H100."""

import math
from typing import Any

import torch

from fusion_backend.pattern import Call, CallSequence, size_hint

from .convolution import is_transposed
from .reading import read

_FEW_ELEMENTS = 1 << 20  # of the convolution's result
_MANY_ELEMENTS = 1 << 23
_FEW_CHANNELS = 16


def slower(sequence: CallSequence) -> str | None:
    convolution, result = sequence.calls[0], sequence.calls[-1].result
    first, *later = read(sequence.calls).stages
    elements = math.prod(map(size_hint, convolution.result.shape))
    if later and not (first.pools and len(later) == 1 and later[0].is_unpooled_group):
        return "in this order, the kernels make more passes over the images than Inductor"
    if not first.pools and first.norm != "group" and not (first.norm == "batch" and result.requires_grad):
        return "without a pool, Inductor is as fast, except when it trains a batch norm"
    if not sequence.stored and not (first.pools and elements >= _MANY_ELEMENTS):
        return "Inductor can fold it into the code that follows"
    if elements < _FEW_ELEMENTS:
        return f"with fewer than {_FEW_ELEMENTS} elements, Inductor is as fast"
    if size_hint(convolution.result.stride(1)) != 1:
        return _layout_obstacle(convolution, saves_passes=first.pools or first.norm == "group")
    return None


def _layout_obstacle(convolution: Call, saves_passes: bool) -> str | None:
    """Why a convolution that the model does not run channels-last is better left so."""
    given = convolution.arguments
    cudnn: Any = torch.backends.cudnn
    if not cudnn.enabled or (convolution.result.dtype == torch.float32 and cudnn.conv.fp32_precision != "tf32"):
        return "channels-last convolutions are slower without cuDNN's tensor-core kernels"
    groups, (first, second) = size_hint(given["groups"]), map(size_hint, given["weight"].shape[:2])
    inputs = first if is_transposed(convolution) else second * groups
    if groups not in (1, inputs):
        return "a grouped convolution may be slower channels-last, and the model does not run it so"
    if inputs < _FEW_CHANNELS and not saves_passes:
        return f"with fewer than {_FEW_CHANNELS} input channels, the change to channels-last costs what it saves"
    return None
