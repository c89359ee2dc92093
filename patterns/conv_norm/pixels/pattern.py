"""Matches a large convolution. In inference, it takes the pointwise code, norms, pool and sums after it too."""

import math
from collections.abc import Callable

from torch import Tensor

from fusion_backend.pattern import Call, CallSequence, SequencePattern, size_hint

from ...common.checks import Refusal
from .. import pattern as chains
from ..convolution import CONVOLUTIONS, described
from . import op
from .job import Job
from .limits import checked, fitted, is_large, tuned_samples
from .plain import beats_cudnn, convolve_plainly, why_not_plain
from .reading import FOLLOWING, Reading
from .tail import Tail

# With so many channels in and out, and terms in each result, cuDNN gains more than the passes after it cost.
_CUDNN_CHANNELS, _CUDNN_TERMS = 64, 512
STORED_BYTES = 4.0  # of a norm's input, that a multiprocessor writes and then reads twice in one cycle


def starts(call: Call) -> bool:
    if call.result.requires_grad:
        return beats_cudnn(call)
    first, second, *window = map(size_hint, call.arguments["weight"].shape)
    its, taps = described(call), math.prod(window)
    terms = first * taps // math.prod(its.stride) if its and its.transposed else second * taps
    return is_large(call) and not (min(first, second) >= _CUDNN_CHANNELS and terms >= _CUDNN_TERMS)


def _is_channels_last(sequence: CallSequence, channels: int) -> bool:
    """A convolution on the tensor cores that reads the result would otherwise need a copy."""
    first, result = sequence.calls[0], sequence.calls[-1].result
    is_free = sequence.any_layout and result.dim() > 3 and not checked(first, sequence.input).is_exact
    return is_free or size_hint(result.stride(channels)) == 1


def _read(sequence: CallSequence, x: Tensor, moments: Callable[[Job, Tensor], Tensor]) -> tuple[Job, Reading]:
    """`moments` is given each job that finds those of a norm's input, and a tensor like that."""
    first = sequence.calls[0]
    convolution = checked(first, x)

    def job(tail: Tail, operands: list[Tensor], channels_last: bool = False) -> Job:
        return Job(x, first.arguments["weight"], operands, convolution, tail, tuned_samples(x), channels_last)

    reading = Reading(sequence.calls, lambda tail, operands, normed: moments(job(tail, operands), normed))
    channels_last = 1 in reading.dims and _is_channels_last(sequence, reading.dims.index(1))
    return job(reading.tail, reading.operands, channels_last), reading


def _checked_moments(job: Job, normed: Tensor) -> Tensor:
    boxes, size = fitted(job), job.samples * math.prod(normed.shape[1:]) * normed.itemsize
    if boxes.work.cycles * boxes.gpu.multiprocessors * STORED_BYTES > size:
        raise Refusal("convolving once more for its statistics would take longer than storing the images")
    return job.tail.empty_result(job.images, False)


def check(sequence: CallSequence) -> str | None:
    if len(sequence.calls) == 1:
        return why_not_plain(sequence.calls[0], sequence.input)
    try:
        fitted(_read(sequence, sequence.input, _checked_moments)[0])
    except Refusal as refusal:
        return str(refusal)
    return "a chain's own convolution is faster" if chains.convolves(sequence) else None


def rewrite(sequence: CallSequence, x: Tensor) -> Tensor:
    first, *following = sequence.calls
    if not following:
        y, bias = convolve_plainly(first, x, _is_channels_last(sequence, 1)), first.arguments["bias"]
        return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * (y.dim() - 2))
    job, reading = _read(sequence, x, lambda its, _: op.run(its))
    y, dims, kept = op.run(job), reading.dims, sorted(reading.dims)
    for statistic, value in reading.writes:
        statistic.copy_(value)
    if gone := [dim for dim in range(y.dim()) if dim not in dims]:
        y = y.squeeze(gone)
    return y if dims == kept else y.permute([kept.index(dim) for dim in dims])


PATTERN = SequencePattern("conv_norm", CONVOLUTIONS, FOLLOWING, check, rewrite, starts=starts, alone=True)
