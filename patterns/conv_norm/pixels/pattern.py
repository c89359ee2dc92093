"""Matches a large convolution in inference, with the pointwise code, work over the channels and pool after it."""

import math

from torch import Tensor

from fusion_backend.pattern import Call, CallSequence, Gpu, SequencePattern, is_dynamic, size_hint, stays_below

from ...common.checks import Refusal, why_not_dtypes
from ...common.sizes import power_of_two
from .. import pattern as chains
from ..convolution import CONVOLUTIONS, described, is_transposed
from ..stage import MAX_PIXELS
from .boxes import best_boxes
from .job import Job
from .op import MOST_CHANNELS, pixels_op
from .reading import FOLLOWING, Reading

FEWEST_ELEMENTS = 1 << 21  # of the convolution's result. A smaller one stays in the L2 cache.
# With so many channels in and out, and terms in each result, cuDNN gains more than the passes after it cost.
_CUDNN_CHANNELS, _CUDNN_TERMS = 64, 512


def starts(call: Call) -> bool:
    """With a window of 1, a convolution is a layer of `linear`."""
    images, given = call.result, call.arguments
    first, second, *window = map(size_hint, given["weight"].shape)
    taps, elements = math.prod(window), math.prod(map(size_hint, images.shape))
    stride = math.prod(size_hint(given["stride"][dim % len(given["stride"])]) for dim in range(len(window)))
    terms = first * taps // stride if is_transposed(call) else second * taps
    suits_cudnn = min(first, second) >= _CUDNN_CHANNELS and terms >= _CUDNN_TERMS
    return not (images.requires_grad or suits_cudnn) and taps > 1 and elements >= FEWEST_ELEMENTS


def _job(sequence: CallSequence, x: Tensor) -> tuple[Job, list[int]]:
    """With the dims of the op's result that the model's has."""
    first, *_ = sequence.calls
    filters, images = first.arguments["weight"], first.result
    if images.dim() != filters.dim():
        raise Refusal("the kernels take only batches of images")
    if reason := why_not_dtypes([x.dtype, filters.dtype]):
        raise Refusal(reason)
    if any(map(is_dynamic, (*x.shape[1:], *images.shape[1:]))):
        raise Refusal("the size of its images changes from call to call")
    if not (convolution := described(first)):
        raise Refusal("the convolution has groups, uneven padding, or options that change from call to call")
    if images.shape[1] > MOST_CHANNELS:
        raise Refusal(f"the kernel that convolves gives at most {MOST_CHANNELS} channels")
    if not all(stays_below(each.shape[0] * math.prod(each.shape[2:]), MAX_PIXELS) for each in (x, images)):
        raise Refusal("the kernels take fewer than 2^31 pixels")
    reading, samples = Reading(sequence.calls), size_hint(x.shape[0])
    tuned = power_of_two(samples) if is_dynamic(x.shape[0]) else samples
    dims, result = reading.dims, sequence.calls[-1].result
    # A convolution on the tensor cores that reads the result would otherwise need a copy.
    is_free = sequence.any_layout and result.dim() > 3 and not convolution.is_exact
    channels_last = 1 in dims and (is_free or size_hint(result.stride(dims.index(1))) == 1)
    return Job(x, filters, reading.operands, convolution, reading.tail, tuned, channels_last), dims


def check(sequence: CallSequence) -> str | None:
    try:
        job, _ = _job(sequence, sequence.input)
    except Refusal as refusal:
        return str(refusal)
    if not job.x.shape[1]:
        return "it is empty"
    if chains.convolves(sequence):
        return "a chain's own convolution is faster"
    has_room = best_boxes(Gpu.for_reports(job.x.device), job.problem)
    return None if has_room else "its filters and windows are too large for the kernel, or do not fit each other"


def rewrite(sequence: CallSequence, x: Tensor) -> Tensor:
    (x, filters, operands, convolution, tail, *options), dims = _job(sequence, x)
    y: Tensor = pixels_op(x, filters, operands, str(convolution), str(tail), *options)
    kept = sorted(dims)
    if gone := [dim for dim in range(y.dim()) if dim not in dims]:
        y = y.squeeze(gone)
    return y if dims == kept else y.permute([kept.index(dim) for dim in dims])


PATTERN = SequencePattern("conv_norm", CONVOLUTIONS, FOLLOWING, check, rewrite, starts=starts)
