"""Which chains `fuse="auto"` leaves to Inductor.

The limits come from benchmarks/suites/conv_norm.py on an H100, and those in `_LEAST_ELEMENTS` from norm_blocks.py.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusion_backend.pattern import Call, CallSequence, size_hint

from .convolution import is_transposed
from .convolve import allows_tf32
from .reading import Chain, read

_FEW_ELEMENTS = 1 << 20  # of the images that go into the first stage
_SOME_ELEMENTS = 1 << 21
_MANY_ELEMENTS = 1 << 23
_FEW_CHANNELS = 16


class _Least(NamedTuple):
    """The elements from which a form is fused, with and without gradients. None is never."""

    training: int | None
    inference: int | None


# A chain has to meet the limit of each form that it has, and those for plain chains.
_LEAST_ELEMENTS = {
    "a residual": _Least(_SOME_ELEMENTS, _MANY_ELEMENTS),
    # Inductor folds the norm before it into this chain, which saves writing and reading the residual.
    "a residual that Inductor need not store": _Least(_MANY_ELEMENTS, None),
    # The residual and its gradient are turned, which costs more than the chain saves.
    "a residual in an NCHW model": _Least(None, None),
    "no convolution": _Least(_SOME_ELEMENTS, _SOME_ELEMENTS),
    # Inductor would fold the code that computes the input into its sums, but keeps the input for a backward pass.
    "an input that Inductor need not store": _Least(_MANY_ELEMENTS, None),
    "a group norm of an NCHW input": _Least(_MANY_ELEMENTS, _MANY_ELEMENTS),
    "another norm of an NCHW input": _Least(None, None),
    "a bias for each sample": _Least(_SOME_ELEMENTS, _SOME_ELEMENTS),
    "a skip": _Least(_MANY_ELEMENTS, _MANY_ELEMENTS),
    "slopes": _Least(_SOME_ELEMENTS, _MANY_ELEMENTS),
    # The activation is never written. Without gradients, Inductor need not write it either.
    "a pool that overlaps or pads": _Least(_SOME_ELEMENTS, None),
    "an instance norm's running statistics": _Least(_MANY_ELEMENTS, None),
    "1-D images": _Least(_MANY_ELEMENTS, _MANY_ELEMENTS),
    "3-D images": _Least(_MANY_ELEMENTS, None),
    "1-D or 3-D images and no pool": _Least(None, None),
}


def _forms(sequence: CallSequence, chain: Chain) -> Iterator[str]:
    images = sequence.calls[0].result
    if any(each.residual is not None for each in chain.operands):
        yield "a residual"
        if not sequence.operands_stored:
            yield "a residual that Inductor need not store"
        if size_hint(images.stride(1)) != 1:
            yield "a residual in an NCHW model"
    if not chain.convolution:
        yield "no convolution"
        if not sequence.input_stored:
            yield "an input that Inductor need not store"
        if size_hint(sequence.input.stride(1)) != 1:
            yield f"{'a group' if chain.stages[0].norm == 'group' else 'another'} norm of an NCHW input"
    if any(bias.dim() == 2 for bias in chain.biases):
        yield "a bias for each sample"
    if any(stage.skip for stage in chain.stages):
        yield "a skip"
    if any(each.slope is not None for each in chain.operands):
        yield "slopes"
    if any(stage.slides for stage in chain.stages):
        yield "a pool that overlaps or pads"
    if any(stage.norm == "group" and stage.momentum is not None for stage in chain.stages):
        yield "an instance norm's running statistics"
    if images.dim() != 4:
        yield f"{images.dim() - 2}-D images" if chain.stages[0].pools else "1-D or 3-D images and no pool"


def slower(sequence: CallSequence) -> str | None:
    chain, images, result = read(sequence.calls), sequence.calls[0].result, sequence.calls[-1].result
    first, *later = chain.stages
    elements = math.prod(map(size_hint, images.shape))
    if later and not (first.pools and first.is_simple and len(later) == 1 and later[0].is_unpooled_group):
        return "in this order, the kernels make more passes over the images than Inductor"
    if not first.pools and first.norm != "group" and not (first.norm == "batch" and result.requires_grad):
        return "without a pool, Inductor is as fast, except when it trains a batch norm"
    if not sequence.stored and not (first.pools and elements >= _MANY_ELEMENTS):
        return "Inductor can fold it into the code that follows"
    if elements < _FEW_ELEMENTS:
        return f"with fewer than {_FEW_ELEMENTS} elements, Inductor is as fast"
    run = "training" if result.requires_grad else "inference"
    for form in _forms(sequence, chain):
        least = getattr(_LEAST_ELEMENTS[form], run)
        if least is None:
            return f"with {form}, the kernels are not known to be faster in {run}"
        if elements < least:
            return f"with {form} and fewer than {least} elements, the kernels are not known to be faster"
    if chain.convolution and size_hint(images.stride(1)) != 1:
        return _layout_obstacle(chain.convolution, saves_passes=first.pools or first.norm == "group")
    return None


def _layout_obstacle(convolution: Call, saves_passes: bool) -> str | None:
    """Why a convolution that the model does not run channels-last is better left so."""
    given = convolution.arguments
    if not (allows_tf32() if convolution.result.dtype == torch.float32 else torch.backends.cudnn.enabled):
        return "channels-last convolutions are slower without cuDNN's tensor-core kernels"
    groups, (first, second) = size_hint(given["groups"]), map(size_hint, given["weight"].shape[:2])
    inputs = first if is_transposed(convolution) else second * groups
    if groups not in (1, inputs):
        return "a grouped convolution may be slower channels-last, and the model does not run it so"
    if inputs < _FEW_CHANNELS and not saves_passes:
        return f"with fewer than {_FEW_CHANNELS} input channels, the change to channels-last costs what it saves"
    return None
