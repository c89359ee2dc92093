"""Finds the whole weights that hold a sublayer's inner parts: q, k and v, or the two inputs of a gated activation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from fusion_backend.pattern import Axis, Element, View, atoms, extent

from .heads import Heads, Place
from .parts import Affine, Axes, affines, given, view_of, within, without
from .read_core import Core


class Projection(NamedTuple):
    """A linear layer that has some rows of a whole weight and bias. Its columns take `steps` through those."""

    layer: Affine
    whole: tuple[View, View | None]
    start: int
    steps: Mapping[Axis, Any]

    @property
    def strides(self) -> dict[Axis, Any]:
        """By atom. Reading another projection may have cut the axes since."""
        cut = ((atoms([axis]), step) for axis, step in self.steps.items())
        return {axis: step * extent(own[i + 1 :]) for own, step in cut for i, axis in enumerate(own)}

    def widened(self, size: Axes) -> Projection:
        """With all the rows of each head, which start at its first."""
        return self._replace(steps={**self.steps, **{axis: extent(size[i + 1 :]) for i, axis in enumerate(size)}})

    def has(self, part: Projection, heads: Axes, columns: Axes, start: int, step: int) -> bool:
        """Whether the part is the same layer, with every `step`-th row of each head from `start` on."""
        rows = without(self.layer.x.axes, self.layer.summed)
        inputs = {x.layer.x.view(rows, x.layer.summed) for x in (self, part)}
        same_heads = all(self.strides.get(axis) == part.strides.get(axis) for axis in atoms(heads))
        in_place = (part.whole, part.start, _step(columns, part.strides, step)) == (
            self.whole,
            self.start + start,
            step,
        )
        return len(inputs) == 1 and self.layer.precision == part.layer.precision and same_heads and in_place


def projection(y: Element, heads: Axes, size: Axes, device: torch.device) -> Projection | None:
    """y as a linear layer with these columns. It may be repeated along the heads."""
    while source := y.source():
        y = source
    for layer in affines(y, device):
        if layer.summed and within(size, layer.columns) and within(layer.columns, [*heads, *size]):
            return _slice(layer)
    return None


def _step(axes: Axes, strides: Mapping[Axis, Any], otherwise: int) -> int | None:
    """The stride of the axes as one, if they have one. It is zero along those that the rows lack."""
    own = atoms(axes)
    if any(strides.get(outer, 0) != strides.get(inner, 0) * inner.size for outer, inner in pairwise(own)):
        return None
    return int(strides.get(own[-1], 0)) if own else otherwise


def attention_parts(
    projections: Sequence[Projection], heads: Axes, sizes: Sequence[Axes], core: Core
) -> tuple[Heads, list[View], list[View | None]] | None:
    """Where q, k and v lie among the rows of whole weights, and those weights and their biases."""
    size, own, distinct = int(extent(core.size)), atoms(heads), list(dict.fromkeys(x.whole for x in projections))
    weights, biases = [weight for weight, _ in distinct], [bias for _, bias in distinct]
    if any(extent(its) != size or _step(its, x.strides, 1) != 1 for x, its in zip(projections, sizes, strict=True)):
        return None
    for cut in reversed(range(len(own) + 1)):  # between the axes of the groups and those within one
        places = []
        for x in projections:
            stride, step = _step(own[:cut], x.strides, size), _step(own[cut:], x.strides, 0)
            if stride is not None and step is not None:
                places.append(Place(distinct.index(x.whole), x.start, stride, step))
        result = Heads(int(extent(own)), size, core.scores, tuple(places), int(extent(own[cut:])))
        if alike(weights, biases) and result.covers([int(x.shape[0]) for x in weights]):
            return result, weights, biases
    return None


def hidden_parts(found: Mapping[Element, Affine], hidden: Axes) -> tuple[list[Element], list[View], list[View | None]]:
    """An activation's inputs in order, with their weights and biases. Two halves of one layer give that one's."""
    slices = {x: _slice(layer) for x, layer in found.items()}
    halves = {x: each for x, each in slices.items() if each and _step(hidden, each.strides, 1) == 1}
    if len(halves) == 2:
        parts, size = sorted(halves, key=lambda x: halves[x].start), extent(hidden)
        (weight, bias), *others = {each.whole for each in halves.values()}
        if not others and weight.shape[0] == 2 * size and [halves[x].start for x in parts] == [0, size]:
            return parts, [weight], [bias]
    weights = given(x.weight.view(hidden, x.summed) for x in found.values())
    return list(found), weights, [view_of(x.bias, hidden) for x in found.values()]


def _slice(layer: Affine) -> Projection | None:
    found = [x.enclosing(layer.columns) for x in (layer.weight, layer.bias) if x]
    if None in found:
        return None
    (weight, rows, start, strides), *of_bias = filter(None, found)
    if any((other.size, *where) != (rows.size, start, strides) for _, other, *where in of_bias):
        return None
    (whole,) = given([weight.view([rows], layer.summed)])
    return Projection(layer, (whole, next((bias.view([other]) for bias, other, _, _ in of_bias), None)), start, strides)


def alike(weights: Sequence[View], biases: Sequence[View | None]) -> bool:
    return len({x.dtype for x in weights}) == 1 and len({x.dtype for x in given(biases)}) <= 1
