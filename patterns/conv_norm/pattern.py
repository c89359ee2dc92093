"""A convolution, and the norms, activations and pools that follow it. The convolution itself stays PyTorch's."""

import math
from dataclasses import replace

from torch import Tensor

from fusion_backend.pattern import CallSequence, SequencePattern, size_hint

from . import auto
from .chain import conv_norm
from .convolution import CONVOLUTIONS, convolve
from .reading import NORMS, POOLS, Refusal, read
from .stage import MAX_PIXELS, to_text


def check(sequence: CallSequence) -> str | None:
    try:
        read(sequence.calls)
    except Refusal as refusal:
        return str(refusal)
    samples, channels, *size = map(size_hint, sequence.calls[0].result.shape)
    pixels = samples * math.prod(size)
    if pixels * channels == 0:
        return "it is empty"
    return "the kernels take fewer than 2^31 pixels" if pixels >= MAX_PIXELS else None


def rewrite(sequence: CallSequence, x: Tensor) -> Tensor:
    chain = read(sequence.calls)
    tensors = [chain.bias, *[tensor for norm in chain.norms for tensor in norm][1:]]
    channels_last = sequence.any_layout or size_hint(sequence.calls[-1].result.stride(1)) == 1
    stages = [*chain.stages[:-1], replace(chain.stages[-1], dtype=sequence.read_as)]
    return conv_norm(convolve(chain.convolution, x), tensors, chain.running, to_text(stages), channels_last)


PATTERN = SequencePattern("conv_norm", CONVOLUTIONS, (*NORMS, *POOLS), check, rewrite, auto.slower)
