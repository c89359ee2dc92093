"""Reads an encoder layer from its output back to its input, and then the layers before it. stack.py has the form."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from fusion_backend.pattern import Axis, Element, View, atoms, extent

from .parts import (
    Affine,
    Axes,
    Refusal,
    affines,
    check_dtypes,
    either_way,
    given,
    is_readable,
    same,
    view_of,
    within,
    without,
)
from .read_core import Core, read_core
from .stack import MAX_HIDDEN, MAX_WIDTH, Heads, Place, Sublayer, Tensors, covers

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

    @property
    def kind(self) -> Any:
        """Equal for layers that one kernel can repeat."""
        tensors = [x and (x.dtype, x.shape if len(x.shape) < 4 else None) for x in self.views]
        return self.precision, self.sublayers, tensors


class _Residual(NamedTuple):
    """`x + outer(...)`, and the norm after that."""

    x: Element
    outer: Affine
    norm: Any


class _Read(NamedTuple):
    sublayer: Sublayer
    tensors: Tensors
    precisions: set[str]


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
    return Layer(precision, tuple(each.sublayer for each in read), views, start, end._replace(x=y), picked)


def _residuals(y: Element, device: torch.device) -> Iterator[_Residual]:
    norm = y.layer_norm()
    for x, branch in either_way(norm.x if norm else y, "add"):
        sums = [(x, affines(branch, device))]
        sums += [(first, affines(product, device, branch)) for first, product in either_way(x, "add")]
        for stream, layers in sums:
            for outer in layers:
                if norm is None or same(norm.over, outer.columns):
                    yield _Residual(stream, outer, norm)


def _normed(
    residual: _Residual, inner: Affine, rows: Sequence[Axes], middle: Any
) -> tuple[Sublayer, View | None, View | None] | None:
    """The sublayer and its norm's parameters, if `inner` reads the residual or a norm of it."""
    stream, before = residual.x.view(*rows, residual.outer.columns), inner.x.layer_norm()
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
    if norm is None:
        return Sublayer("nowhere", 0.0, middle), None, None
    if not (is_readable(norm.gain, width) and is_readable(norm.shift, width)):
        return None
    return Sublayer(where, norm.eps, middle), view_of(norm.gain, width), view_of(norm.shift, width)


def _outer(outer: Affine, inputs: Axes) -> tuple[View | None, View | None]:
    return outer.weight.view(outer.columns, inputs), view_of(outer.bias, outer.columns)


def _feed_forward(residual: _Residual, axes: Axes, device: torch.device) -> _Read | None:
    outer, queue, found = residual.outer, [residual.outer.x], dict[Element, Affine]()
    for x in queue:
        if inner := next((each for each in affines(x, device) if same(each.columns, outer.summed)), None):
            found[x] = inner
        elif x.function and len(queue) < _MAX_STEPS:
            queue += x.operands
        elif x.number() is None:
            return None
    if len(found) != 1:
        return None
    ((hidden, inner),) = found.items()
    activation = outer.x.expression({"x": hidden})
    normed = _normed(residual, inner, [without(axes, outer.columns)], activation)
    if normed is None or not activation.differentiates("x"):
        return None
    weight, bias = inner.weight.view(outer.summed, inner.summed), view_of(inner.bias, outer.summed)
    tensors = Tensors([weight], [bias], *_outer(outer, outer.summed), *normed[1:])
    return _Read(normed[0], tensors, {inner.precision, outer.precision})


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
    heads = without(outer.summed, core.values)
    sizes = core.size, core.size, core.values
    projections = [
        next((each for each in affines(x, device) if same(each.columns, [*heads, *size])), None)
        for x, size in zip(core[:3], sizes, strict=True)
    ]
    q, k, v = projections
    if q is None or k is None or v is None:
        return None

    batch = without(axes, core.queries, outer.columns)
    keys, asked = k.x.view(batch, core.keys, k.summed), q.x.view(batch, core.queries, q.summed)
    if keys is None or keys != v.x.view(batch, core.keys, v.summed):
        return None
    if not all(isinstance(extent(each), int) for each in (core.keys, outer.columns, outer.summed, *sizes)):
        raise Refusal("the layer is fused in parts, since its tokens or widths change from call to call")
    places = range(int(extent(core.keys))) if keys != asked else ()
    picked = next((i for i in places if k.x.at(core.keys, i).view(batch, (), k.summed) == asked), None)
    if keys != asked and picked is None:
        return None

    packing = _packing([q, k, v], heads, sizes, core)
    normed = packing and _normed(residual, q, [batch, core.queries], packing[0])
    operands = [x.view(batch, heads, core.queries, core.keys) for x in core.operands]
    if not (packing and normed and all(operands) and core.scores.function.differentiates("product")):
        return None
    if any(x.requires_grad for x in given(operands)):
        raise Refusal("the layer is fused in parts, since its scores read a tensor that needs a gradient")
    tensors = Tensors(*packing[1:], *_outer(outer, [*heads, *core.values]), *normed[1:], operands)
    before = k.x.layer_norm() if normed[0].norm == "before" else None
    start = Stream(before.x if before else k.x, batch, core.keys, k.summed)
    read = _Read(normed[0], tensors, {each.precision for each in (q, k, v, outer)})
    return read, start, Stream(residual.x, batch, core.queries, outer.columns), picked


def _step(axes: Axes, strides: Mapping[Axis, Any], otherwise: int) -> int | None:
    """The stride of the axes as one, if they have one."""
    own = atoms(axes)
    if any(strides[outer] != strides[inner] * inner.size for outer, inner in pairwise(own)):
        return None
    return int(strides[own[-1]]) if own else otherwise


def _packing(
    projections: Sequence[Affine], heads: Axes, sizes: Sequence[Axes], core: Core
) -> tuple[Heads, list[View], list[View | None]] | None:
    """Where q, k and v lie among the rows of whole weights, and those weights and their biases."""
    size, places, distinct = int(extent(core.size)), [], list[tuple[View, View | None]]()
    for layer, its_size in zip(projections, sizes, strict=True):
        found = [x.enclosing(layer.columns) for x in (layer.weight, layer.bias) if x]
        if None in found or extent(its_size) != size:
            return None
        (weight, rows, start, strides), *of_bias = filter(None, found)
        stride = _step(heads, strides, size)
        if stride is None or _step(its_size, strides, 1) != 1:
            return None
        if any((other.size, *where) != (rows.size, start, strides) for _, other, *where in of_bias):
            return None
        (whole,) = given([weight.view([rows], layer.summed)])
        pair = whole, next((bias.view([other]) for bias, other, _, _ in of_bias), None)
        distinct += [pair] * (pair not in distinct)
        places.append(Place(distinct.index(pair), start, stride))
    result = Heads(int(extent(heads)), size, core.scores, tuple(places))
    weights, biases = [weight for weight, _ in distinct], [bias for _, bias in distinct]
    alike = len({x.dtype for x in weights}) == 1 and len({x.dtype for x in given(biases)}) <= 1
    return (result, weights, biases) if alike and covers(result, [int(x.shape[0]) for x in weights]) else None
