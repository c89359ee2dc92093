"""A convolution, and the norms, activations and pools that follow it. The convolution itself stays PyTorch's."""

import math

import torch
from torch import Tensor

from fusion_backend.pattern import CallSequence, SequencePattern, size_hint

from . import auto
from .chain import conv_norm
from .reading import CONVOLUTIONS, NORMS, POOLS, Refusal, read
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
    chain, result = read(sequence.calls), sequence.calls[-1].result

    # Tensor cores want channels last, and cuDNN would otherwise copy to that layout and back.
    def laid_out(tensor: Tensor) -> Tensor:
        return tensor.to(chain.convolution.result.dtype, memory_format=torch.channels_last)

    weight, _, *options = chain.convolution.arguments.values()
    y = chain.convolution.op(laid_out(x), laid_out(weight), None, *options)

    norms = [chain.norms[0]._replace(bias=chain.bias), *chain.norms[1:]]
    channels_last = sequence.any_layout or size_hint(result.stride(1)) == 1
    y, *statistics = conv_norm(y, [tensor for norm in norms for tensor in norm], to_text(chain.stages), channels_last)
    for update, *found in zip(chain.updates, statistics[::2], statistics[1::2], strict=True):
        for running, value in zip(update[:2], found, strict=True):
            if running is not None:
                running.copy_((1 - update.momentum) * running.float() + update.momentum * value)
    return y


PATTERN = SequencePattern("conv_norm", CONVOLUTIONS, (*NORMS, *POOLS), check, rewrite, auto.slower)
