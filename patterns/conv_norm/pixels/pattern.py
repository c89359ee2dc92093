"""Matches a large convolution. In inference, it takes the pointwise code, norms, pool and sums after it too."""

import math

from torch import Tensor

from fusion_backend.pattern import POINTWISE, Call, CallSequence, SequencePattern, size_hint

from ...common.checks import Refusal
from .. import pattern as chains
from ..convolution import CONVOLUTIONS, described
from .job import Filters
from .limits import checked, is_large
from .plain import beats_cudnn, convolve_plainly, why_not_plain
from .reading import FOLLOWING
from .source import Source, is_channels_last

# With so many channels in and out, and terms in each result, cuDNN gains more than the passes after it cost.
_CUDNN_CHANNELS, _CUDNN_TERMS = 64, 512


def starts(call: Call) -> bool:
    if call.result.requires_grad:
        return beats_cudnn(call)
    first, second, *window = map(size_hint, call.arguments["weight"].shape)
    its, taps = described(call), math.prod(window)
    terms = first * taps // math.prod(its.stride) if its and its.transposed else second * taps
    return is_large(call) and not (min(first, second) >= _CUDNN_CHANNELS and terms >= _CUDNN_TERMS)


def _source(call: Call, x: Tensor) -> Source:
    return Source(x, Filters(call.arguments["weight"], checked(call, x)), call.arguments["bias"])


def check(sequence: CallSequence) -> str | None:
    if len(sequence.calls) == 1:
        return why_not_plain(sequence.calls[0], sequence.input)
    try:
        _source(sequence.calls[0], sequence.input).check(sequence)
    except Refusal as refusal:
        return str(refusal)
    return "a chain's own convolution is faster" if chains.convolves(sequence) else None


def rewrite(sequence: CallSequence, x: Tensor) -> Tensor:
    first, *following = sequence.calls
    if following:
        return _source(first, x).rewrite(sequence)
    y, bias = convolve_plainly(first, x, is_channels_last(sequence, 1)), first.arguments["bias"]
    return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * (y.dim() - 2))


PATTERN = SequencePattern("conv_norm", CONVOLUTIONS, (POINTWISE, *FOLLOWING), check, rewrite, starts=starts, alone=True)
