"""Reads an encoder layer from its output back to its input, and then the layers before it. stack.py has the form."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fusion_backend.pattern import Element, View, atoms, extent

from ..common.checks import Refusal
from .packing import alike, attention_parts, hidden_parts, projection
from .parts import (
    Affine,
    Axes,
    affines,
    check_dtypes,
    either_way,
    given,
    is_readable,
    noise_view,
    same,
    view_of,
    within,
    without,
)
from .read_core import read_core
from .read_rotation import read_rotation
from .read_row_norm import RowNorm, row_norm
from .stack import MAX_HIDDEN, MAX_WIDTH, Sublayer, Tensors

_MAX_STEPS = 64  # of an activation


class Stream(NamedTuple):
    """An element of the residual stream, and the roles of its axes."""

    x: Element
    batch: Axes
    tokens: Axes
    width: Axes

    def view(self) -> View | None:
        return self.x.view(self.batch, self.tokens, self.width)


class Layer(NamedTuple):
    precision: str
    sublayers: tuple[Sublayer, ...]
    views: Sequence[View | None]  # their `Tensors`, flat
    input: Stream
    output: Stream
    picked: int | None  # the only token that the output has
    noise: Sequence[View | None]  # for each sublayer's `dropouts`, as [batch, heads, tokens, columns]

    @property
    def kind(self) -> Any:
        """Equal for layers that one kernel can repeat."""
        tensors = [x and (x.dtype, x.shape if len(x.shape) < 4 else None) for x in self.views]
        return self.precision, self.sublayers, tensors


class _Noise(NamedTuple):
    x: Element
    heads: Axes
    columns: Axes


class _Residual(NamedTuple):
    """`x + dropout(outer(...))`, and the norm after that."""

    x: Element
    outer: Affine
    norm: RowNorm | None
    dropout: Any

    @property
    def noise(self) -> _Noise | None:
        return _Noise(self.dropout.noise, (), self.outer.columns) if self.dropout else None


class _Read(NamedTuple):
    sublayer: Sublayer
    tensors: Tensors
    precisions: set[str]
    noise: Sequence[_Noise | None]


def read_layer(y: Element, axes: Axes, device: torch.device) -> Layer | None:
    """`axes` are those of y, in the order that the batch should have."""
    for residual in _residuals(y, device):
        if found := _attention(residual, axes, device):
            return _layer(y, [found[0]], *found[1:])
        if feed_forward := _feed_forward(residual, axes, device):
            for earlier in _residuals(residual.x, device):
                width = atoms(earlier.outer.columns) == atoms(residual.outer.columns)
                if width and (found := _attention(earlier, axes, device)):
                    return _layer(y, [found[0], feed_forward], *found[1:])
    return None


def _layer(y: Element, read: Sequence[_Read], start: Stream, end: Stream, picked: int | None) -> Layer:
    precision, *others = set().union(*(each.precisions for each in read))
    views = [x for each in read for x in each.tensors.flat()]
    check_dtypes([y.dtype, *(x.dtype for x in given(views))])
    if others:
        raise Refusal("the layer is fused in parts, since its products differ in precision")
    width, hidden = extent(end.width), max(each.tensors.outer.shape[1] for each in read)
    for name, size, limit in (("width", width, MAX_WIDTH), ("hidden width", hidden, MAX_HIDDEN)):
        if size > limit:
            raise Refusal(f"the layer is fused in parts, since its {name} of {size} is above the limit of {limit}")
    noise = [x and noise_view(x.x, end.batch, x.heads, end.tokens, x.columns) for each in read for x in each.noise]
    return Layer(precision, tuple(each.sublayer for each in read), views, start, end._replace(x=y), picked, noise)


def _residuals(y: Element, device: torch.device) -> Iterator[_Residual]:
    norm = row_norm(y)
    for x, branch in either_way(norm.x if norm else y, "add"):
        dropout = branch.dropout()
        sums = [(x, affines(dropout.x if dropout else branch, device), dropout)]
        sums += [(first, affines(product, device, branch), None) for first, product in either_way(x, "add")]
        for stream, layers, its_dropout in sums:
            for outer in layers:
                if norm is None or same(norm.over, outer.columns):
                    yield _Residual(stream, outer, norm, its_dropout)


def _normed(
    residual: _Residual, inner: Affine, rows: Sequence[Axes], middle: Any
) -> tuple[Sublayer, View | None, View | None] | None:
    """The sublayer and its norm's parameters, if `inner` reads the residual or a norm of it."""
    stream, before = residual.x.view(*rows, residual.outer.columns), row_norm(inner.x)
    if stream is None:
        return None
    if stream == inner.x.view(*rows, inner.summed):
        norm, width, where = residual.norm, residual.outer.columns, "after"
    elif (
        before
        and not residual.norm
        and same(before.over, inner.summed)
        and stream == before.x.view(*rows, inner.summed)
    ):
        norm, width, where = before, inner.summed, "before"
    else:
        return None
    kind = Sublayer("nowhere", 0.0, middle, output_dropout=residual.dropout.probability if residual.dropout else 0.0)
    if norm is None:
        return kind, None, None
    if not (is_readable(norm.gain, width) and is_readable(norm.shift, width)):
        return None
    kind = kind._replace(norm=where, eps=norm.eps, centres=norm.centres, gain_offset=norm.gain_offset)
    return kind, view_of(norm.gain, width), view_of(norm.shift, width)


def _outer(outer: Affine, inputs: Axes) -> tuple[View | None, View | None]:
    return outer.weight.view(outer.columns, inputs), view_of(outer.bias, outer.columns)


def _feed_forward(residual: _Residual, axes: Axes, device: torch.device) -> _Read | None:
    outer, dropout = residual.outer, residual.outer.x.dropout()
    queue, found = [dropout.x if dropout else outer.x], dict[Element, Affine]()
    for x in queue:
        if inner := next((each for each in affines(x, device) if same(each.columns, outer.summed)), None):
            found[x] = inner
        elif x.function and len(queue) < _MAX_STEPS:
            queue += x.operands
        elif x.number() is None:
            return None
    rows = without(axes, outer.columns)
    if not 0 < len(found) <= 2 or len({x.x.view(rows, x.summed) for x in found.values()}) > 1:
        return None
    parts, weights, biases = hidden_parts(found, outer.summed)
    activation = queue[0].expression(dict(zip(("x", "gate"), parts, strict=False)))
    normed = _normed(residual, found[parts[0]], [rows], activation)
    if normed is None or not all(map(activation.differentiates, activation.inputs)) or not alike(weights, biases):
        return None
    tensors = Tensors(weights, biases, *_outer(outer, outer.summed), *normed[1:])
    kind = normed[0]._replace(hidden_dropout=dropout.probability if dropout else 0.0)
    noise = _Noise(dropout.noise, (), outer.summed) if dropout else None
    return _Read(kind, tensors, {x.precision for x in (outer, *found.values())}, [noise, residual.noise])


def _attention(
    residual: _Residual, axes: Axes, device: torch.device
) -> tuple[_Read, Stream, Stream, int | None] | None:
    """The sublayer, its input and its output, and the token that the output is picked at."""
    outer = residual.outer
    try:
        core = read_core(outer.x, device)
    except Refusal:  # which the core's own reader reports
        return None
    if core is None or not within(core.values, outer.summed):
        return None
    heads, batch = without(outer.summed, core.values), without(axes, core.queries, outer.columns)
    sizes = core.size, core.size, core.values
    found = [projection(x, heads, size, device) for x, size in zip(core[:3], sizes, strict=True)]
    if rotated := found[2] and not any(found[:2]) and read_rotation(core, batch, heads, device):
        found[:2] = rotated.q, rotated.k
    if len(projections := list(filter(None, found))) < len(found):
        return None

    q, k, v = (x.layer for x in projections)
    keys, asked = k.x.view(batch, core.keys, k.summed), q.x.view(batch, core.queries, q.summed)
    if keys is None or keys != v.x.view(batch, core.keys, v.summed):
        return None
    if not all(isinstance(extent(each), int) for each in (core.keys, outer.columns, outer.summed, *sizes)):
        raise Refusal("the layer is fused in parts, since its tokens or widths change from call to call")
    places = range(int(extent(core.keys))) if keys != asked else ()
    picked = next((i for i in places if k.x.at(core.keys, i).view(batch, (), k.summed) == asked), None)
    if keys != asked and picked is None:
        return None

    packing = attention_parts(projections, heads, sizes, core)
    middle = packing and packing[0]._replace(rotation=rotated.rotation if rotated else None)
    normed = packing and _normed(residual, q, [batch, core.queries], middle)
    operands = [x.view(batch, heads, core.queries, core.keys) for x in core.operands]
    if not (packing and normed and all(operands) and core.scores.function.differentiates("product")):
        return None
    if any(x.requires_grad for x in given(operands)):
        raise Refusal("the layer is fused in parts, since its scores read a tensor that needs a gradient")
    operands += rotated.tables if rotated else ()
    tensors = Tensors(*packing[1:], *_outer(outer, [*heads, *core.values]), *normed[1:], operands)
    before = row_norm(k.x) if normed[0].norm == "before" else None
    start = Stream(before.x if before else k.x, batch, core.keys, k.summed)
    noise = _Noise(core.noise, heads, core.keys) if core.noise else None
    read = _Read(normed[0], tensors, {each.precision for each in (q, k, v, outer)}, [noise, residual.noise])
    return read, start, Stream(residual.x, batch, core.queries, outer.columns), picked
