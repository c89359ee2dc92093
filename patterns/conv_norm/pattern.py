"""Norms, activations and pools, and any convolution before them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fusion_backend.pattern import POINTWISE, CallSequence, SequencePattern, is_dynamic, size_hint, stays_below

from ..common.checks import Refusal, why_not_dtypes
from .chain import conv_norm, convolving
from .convolution import CONVOLUTIONS, as_images, own_convolution, why_not_channels_last
from .pixels.limits import tuned_samples
from .pixels.plain import lacks_bias, stored
from .reading import NORMS, POOLS, read
from .stage import MAX_PIXELS, channels_last_format, to_text


def check(sequence: CallSequence) -> str | None:
    if sequence.calls[0].name not in CONVOLUTIONS and (reason := why_not_dtypes([sequence.input.dtype])):
        return reason
    try:
        read(sequence.calls)
    except Refusal as refusal:
        return str(refusal)
    shapes = [call.result.shape for call in sequence.calls]
    if 0 in map(size_hint, shapes[0]):
        return "it is empty"
    pixels = max((samples * math.prod(size) for samples, _, *size in shapes), key=size_hint)
    return None if stays_below(pixels, MAX_PIXELS) else "the kernels take fewer than 2^31 pixels"


def slower(sequence: CallSequence) -> str | None:
    """What estimates do not see: Inductor chooses one layout for the whole graph, and cuDNN's speed depends on it."""
    chain, images = read(sequence.calls), sequence.calls[0].result
    if size_hint(images.stride(1)) == 1:
        return None
    if any(each.residual is not None for each in chain.operands):
        return "in an NCHW model, turning the residual and its gradient costs more than the chain saves"
    if not chain.convolution:
        return None if chain.stages[0].norm == "group" else "Inductor may keep the input of this norm channels-last"
    first = chain.stages[0]
    return why_not_channels_last(chain.convolution, saves_passes=first.pools or first.norm == "group")


def convolves(sequence: CallSequence) -> bool:
    """Whether these calls, in inference, are a chain whose first stage runs in a convolution of our own."""
    if any(call.name not in (POINTWISE, *NORMS, *POOLS) for call in sequence.calls[1:]) or check(sequence):
        return False
    stages = read(sequence.calls).stages
    return bool(stages and own_convolution(sequence.calls[0], stages[0], sequence.input))


def _total(biases: Sequence[Tensor]) -> Tensor | None:
    return sum(biases[1:], biases[0].float()) if len(biases) > 1 else next(iter(biases), None)


def rewrite(sequence: CallSequence, x: Tensor) -> list[Tensor]:
    chain = read(sequence.calls)
    stages = [*chain.stages[:-1], replace(chain.stages[-1], dtype=sequence.read_as)]
    if is_dynamic(x.shape[0]):
        stages = [replace(stage, tuned_samples=tuned_samples(x)) for stage in stages]
    tensors = list[Tensor | None]()
    for norm, (residual, slope) in zip(chain.norms, chain.operands, strict=True):
        tensors += norm
        tensors.append(None if residual is None else as_images(residual))
        tensors.append(None if slope is None else slope.expand(sequence.calls[0].result.shape[1]))

    channels_last = sequence.any_layout or size_hint(sequence.calls[-1].result.stride(1)) == 1
    trains = any(call.result.requires_grad for call in sequence.calls)
    own = own_convolution(chain.convolution, stages[0], x) if chain.convolution and not trains else None
    is_added = chain.convolution and not own and not lacks_bias(chain.convolution, x)
    tensors[0] = _total(chain.biases[1:] if is_added else chain.biases)
    arguments = tensors, chain.running, to_text(stages), channels_last
    if chain.convolution and own:
        return list(convolving(x, chain.convolution.arguments["weight"], str(own), *arguments))

    images = stored(chain.convolution, x) if chain.convolution else as_images(x)
    if not chain.convolution and stages[0].pools:
        images = images.contiguous(memory_format=channels_last_format(images))
    return [y.squeeze(2) if x.dim() == 3 else y for y in conv_norm(images, *arguments)]


PATTERN = SequencePattern(
    "conv_norm", (*CONVOLUTIONS, *NORMS), (*NORMS, *POOLS), check, rewrite, slower, led=NORMS, sharing=POOLS
)
