"""Matches a large convolution whose result is stored, as by cuDNN. In inference, one pass runs all that follows."""

from torch import Tensor

from fusion_backend.pattern import POINTWISE, Call, CallSequence, SequencePattern, size_hint

from ...common.checks import Refusal
from ..convolution import CONVOLUTIONS, why_not_channels_last
from ..reading import NORMS, needs_statistics
from .limits import check_images, is_large
from .plain import lacks_bias, stored
from .reading import FOLLOWING, TURNS
from .source import Source

_SUMS = "sum", "mean", "adaptive_avg_pool3d"


def starts(call: Call) -> bool:
    return is_large(call) and not call.result.requires_grad


def check(sequence: CallSequence) -> str | None:
    first = sequence.calls[0]
    try:
        check_images(first)
        Source(first.result, None, first.arguments["bias"]).check(sequence)
    except Refusal as refusal:
        return str(refusal)
    return None


def slower(sequence: CallSequence) -> str | None:
    first, *following = sequence.calls
    if all(x.name in (POINTWISE, *TURNS) or (x.name in NORMS and not needs_statistics(x)) for x in following):
        return "Inductor makes one pass of pointwise code too"
    if size_hint(first.result.stride(1)) == 1:
        return None
    if _turns(first):
        return why_not_channels_last(first, saves_passes=True)
    is_by_channel = all(x.name in (POINTWISE, *NORMS, *_SUMS) for x in following)
    return "Inductor's norms and sums are as fast where each channel is contiguous" if is_by_channel else None


def _turns(call: Call) -> bool:
    """In 3-D, Inductor keeps the model's layout too. cuDNN often copies channels-last images there all the same."""
    return call.result.dim() < 5


def rewrite(sequence: CallSequence, x: Tensor) -> Tensor:
    first = sequence.calls[0]
    images, bias = stored(first, x, _turns(first)), first.arguments["bias"] if lacks_bias(first, x) else None
    return Source(images.squeeze(2) if x.dim() == 3 else images, None, bias).rewrite(sequence)


PATTERN = SequencePattern("conv_norm", CONVOLUTIONS, FOLLOWING, check, rewrite, slower, starts=starts)
