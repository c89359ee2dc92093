"""Joins encoder layers of one kind into stacks, with the `cat` before the first and the token picked after the last."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fusion_backend.pattern import Gpu, Noise, Reading, Root, View, atoms, extent

from ..common.checks import Refusal
from ..common.tensors import dtype_name
from .parts import check_count, check_dtypes, given, within
from .read_layer import Layer, Stream, read_layer
from .stack import MAX_LAYERS, MAX_PIECES, Stack
from .stack_layout import choose_layout
from .stack_ops import encoder
from .stack_reference import draw


def readings(root: Root) -> Iterator[Reading]:
    """The deepest stack first."""
    last = read_layer(root.element, root.axes, root.device)
    if last is None or not within(root.axes, root.element.axes):
        return
    # A layer without a feed-forward block has its tables twice among the kernel's arguments, which have 32 KiB.
    heads = last.sublayers[0].heads
    most = MAX_LAYERS // 2 if len(last.sublayers) == 1 and heads and heads.rotation else MAX_LAYERS
    layers = [last]
    while len(layers) < most and (earlier := _before(layers[0], root.device)):
        layers.insert(0, earlier)
    for first in range(len(layers)):
        if pieces := _pieces(layers[first].input):
            yield _reading(root, layers[first:], pieces)


def _before(layer: Layer, device: torch.device) -> Layer | None:
    x, batch, tokens, width = layer.input
    try:
        earlier = read_layer(x, atoms(batch, tokens, width), device)
    except Refusal:  # which is reported at that layer
        return None
    if earlier is None or earlier.picked is not None or earlier.kind != layer.kind:
        return None
    return (
        earlier if all(atoms(a) == atoms(b) for a, b in zip(earlier.output[1:], layer.input[1:], strict=True)) else None
    )


def _pieces(stream: Stream) -> list[View] | None:
    """The input as [batch, tokens, width], in the pieces of a `cat` if those can be read in place."""
    joined = stream.x.pieces(stream.tokens) or []
    for pieces in (joined if len(joined) <= MAX_PIECES else [], [(stream.x, stream.tokens)]):
        views = given(x.view(stream.batch, tokens, stream.width) for x, tokens in pieces)
        whole = all(x.stored and within([*tokens, *stream.width], x.axes) for x, tokens in pieces)
        if whole and len(views) == len(pieces) and any(within(stream.batch, x.axes) for x, _ in pieces):
            return views
    return None


def _reading(root: Root, layers: Sequence[Layer], pieces: Sequence[View]) -> Reading:
    last, (_, batch, tokens, width) = layers[-1], layers[-1].output
    check_dtypes(x.dtype for x in pieces)
    check_count(batch, "sequences")
    tokens_first = bool(batch and tokens) and atoms(root.axes)[0] in atoms(tokens)
    lengths = tuple((int(x.shape[1]), dtype_name(x.dtype)) for x in pieces)
    stack = Stack(
        last.precision, last.sublayers, len(layers), lengths, dtype_name(root.dtype), last.picked, tokens_first
    )
    views = [x for layer in layers for x in layer.views]
    columns, mixed = int(extent(width)), [int(x.outer.shape[1]) for x in stack.tensors(views)[: len(last.sublayers)]]
    gpu = Gpu.for_reports(root.device)
    if not all(choose_layout(gpu, stack, 1 << 20, columns, mixed, back) for back in {False, root.requires_grad}):
        raise Refusal("the layer is fused in parts, since its heads do not fit in this GPU's shared memory")

    drawn = enumerate(x for layer in layers for x in layer.noise)
    noise = [Noise(view, partial(_draw, stack, *divmod(i, 2))) for i, view in drawn if view]

    distinct = list(dict.fromkeys(given(views)))  # layers share their masks and tables

    def rewrite(*tensors: Tensor) -> list[Tensor]:
        taken = dict(zip(distinct, tensors[len(pieces) :], strict=False))
        flat = [view and taken[view] for view in views]
        return [encoder(tensors[: len(pieces)], flat, str(stack), tensors[-1] if noise else None)]

    count = f"{len(layers)} layer{'s' * (len(layers) > 1)}"
    summary = f"{count} of width {columns}, {extent(batch)} x {stack.tokens} tokens"
    return Reading(summary, [*pieces, *distinct], [batch, tokens, width], rewrite, noise=noise)


def _draw(stack: Stack, sublayer: int, which: int, seed: Tensor, shape: Sequence[int]) -> Tensor:
    """The last layer may have only the token that is picked."""
    numbers = draw(stack, sublayer, which, seed, shape[0], shape[3])
    return numbers if shape[2] == stack.tokens else numbers.narrow(2, stack.picked or 0, 1)
