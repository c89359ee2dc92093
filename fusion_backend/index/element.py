"""What a reader sees of the graph: one element of a tensor, as a function of the reader's own axes.

Views are gone: an element of a reshape or a slice is an element of what that was made from.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..expression.expression import Builder, Expression, Operand, constant
from ..expression.functions import FUNCTIONS, ROUNDINGS
from ..graph import sizes
from ..graph.naming import describe
from ..graph.trace import CONVOLUTIONS, aten_name
from ..runtime.plan import Gpu
from .axes import Axes, Axis, Index, atoms, extent, unreshaped
from .steps import is_unsteady
from .terms import Indexed, Term
from .uses import between
from .view import View

VIEWS = ("reshape", "broadcast_reshape", "slice")
CHEAP = (*VIEWS, "cat", "stack", "position", "size")  # to compute again, as pointwise ops are


class Product(NamedTuple):
    """The sum of `left * right` over `summed`, which are new axes. The factors come before a cast to `precision`."""

    left: Element
    right: Element
    summed: Axes
    precision: str  # "float64", "float32", "tf32", "float16" or "bfloat16"


class Softmax(NamedTuple):
    x: Element
    over: Axes
    kind: str  # "plain"; "safe", which gives zeros for a row of -inf; or "unshifted", which may overflow


class LayerNorm(NamedTuple):
    x: Element
    over: Axes
    gain: Element | None
    shift: Element | None
    eps: float


class Dropout(NamedTuple):
    x: Element
    noise: Element
    probability: float


class Element:
    """Each method that asks for a form gives None if the element has another."""

    def __init__(self, term: Term, index: Sequence[Index]) -> None:
        self.term, self._index = term, tuple(index)
        while term.op in VIEWS and (found := _behind_view(term, index)) is not None:
            term, index = term.operands[0].term, found
            if all(x.is_view_of(size) for x, size in zip(index, term.sizes, strict=True)):
                self.term, self._index = term, tuple(index)

    @staticmethod
    def of(term: Term) -> Element:
        return Element(term, [Index.over([Axis(sizes.simplified(size))]) for size in term.sizes])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Element) and self.view(*self.groups) == other.view(*self.groups)

    def __hash__(self) -> int:
        return hash(self.term)

    def __str__(self) -> str:
        """Names the model's call, for a reason in the report."""
        return describe(self.term.node)

    @property
    def function(self) -> str | None:
        """The function of an `Expression` that gives this element from its `operands`."""
        return self.term.op if self.term.op in FUNCTIONS else None

    @property
    def operands(self) -> list[Element]:
        return [self._operand(x) for x in self.term.operands] if self.function else []

    @property
    def call(self) -> str:
        """The name of the model's ATen call."""
        return aten_name(self.term.node.target)

    @property
    def dtype(self) -> torch.dtype:
        return self.term.dtype

    @property
    def stored(self) -> bool:
        """Whether the model has a tensor with these values, which a replacement could read."""
        return bool(self.term.holders or self.term.repeaters)

    @property
    def groups(self) -> list[Axes]:
        """The atoms along each of the tensor's dims, outermost in memory first."""
        order = memory_order(self.term)
        return [group for i in order if (group := tuple(self._index[i].strides))]

    @property
    def axes(self) -> Axes:
        return atoms(*self.groups)

    def number(self) -> float | None:
        """If symbolic sizes decide the number, this adds a guard."""
        if self.term.op == "size":
            return float(self.term.summed[0])
        return float(self.term.detail) if self.term.op == "const" else None

    def position(self) -> Axes | None:
        """The axes that the element counts through from zero, as in a causal mask."""
        return self._whole(1) if self.term.op == "position" else None

    def must_be_read(self, product: Element) -> bool:
        """Whether a kernel with that product, which took a step of its own copy, could disagree with PyTorch."""
        return is_unsteady(self.term) and product.term not in between([self.term], set())

    def follows(self, call: str) -> bool:
        """Whether the model's call is made on the result of that one. This looks behind calls that have no form."""
        return any(aten_name(node.target) == call for node in self.term.node.all_input_nodes)

    def summand(self) -> Element | None:
        """What a sum adds up. It has new axes for the summed ones."""
        summed = tuple(Axis(sizes.simplified(size)) for size in self.term.summed)
        return self._operand(self.term.operands[0], summed) if self.term.op == "sum" else None

    def product(self, device: torch.device) -> Product | None:
        term, summed = self.term, tuple(Axis(sizes.simplified(size)) for size in self.term.summed)
        if term.op == "sum":
            inner = self._operand(term.operands[0], summed)
        elif term.matrix_product:
            inner = self
        else:
            return None
        if inner.function != "mul":
            return None
        dtype = min(term.dtype, inner.dtype, key=lambda dtype: dtype.itemsize)
        left, right = (x.operands[0] if x.function == ROUNDINGS.get(dtype, "") else x for x in inner.operands)
        return Product(left, right, summed, precision_of(term, dtype, device))

    def softmax(self) -> Softmax | None:
        """Also if it is written with `exp` and `sum`."""
        if self.term.op == "softmax":
            count, kind = self.term.detail
            over, x = self._whole(count), self._operand(self.term.operands[0])
            return None if over is None else x._shifted_softmax(over) or Softmax(x, over, kind)
        if self.function != "div":
            return None
        power, total = self.operands
        if power.function != "exp" or not (over := power._reduced_by(total, "sum")):
            return None
        (x,) = power.operands
        return x._shifted_softmax(over) or Softmax(x, over, "unshifted")

    def layer_norm(self) -> LayerNorm | None:
        if self.term.op != "layer_norm" or not (over := self._whole(self.term.detail[0])):
            return None
        x, gain, shift = map(self._operand, self.term.operands)
        return LayerNorm(
            x, over, None if gain.number() == 1 else gain, None if shift.number() == 0 else shift, self.term.detail[1]
        )

    def dropout(self) -> Dropout | None:
        """Unless its numbers have to be eager's."""
        if self.function != "drop":
            return None
        x, noise, probability = self.operands
        return Dropout(x, noise, float(probability.term.detail))

    def pieces(self, along: Sequence[Axis]) -> list[tuple[Element, Axes]] | None:
        """What a `cat` or a `stack` joins along these axes, each piece with the axes that it has in their place."""
        if self.term.op not in ("cat", "stack") or self._whole(1) != atoms(along):
            return None
        lengths = self.term.detail or [1] * len(self.term.operands)
        if any(not isinstance(length, int) and not length.is_number for length in lengths):
            return None
        found: list[tuple[Element, Axes]] = []
        for piece, length in zip(self.term.operands, lengths, strict=True):
            own = (Axis(int(length)),) if length != 1 else ()
            index = Index.over(own), *self._index[1:]
            found.append((Element(piece.term, [index[i] for i in piece.axes]), own))
        return found

    def at(self, axes: Sequence[Axis], place: int) -> Element:
        """The element with these axes held at one place, counted through all of them."""
        counters = {axis: place // int(stride) % int(axis.size) for axis, stride in Index.over(atoms(axes)).steps}
        return Element(
            self.term,
            [
                Index(
                    x.offset + sum(counters.get(axis, 0) * stride for axis, stride in x.strides.items()),
                    tuple(step for step in x.strides.items() if step[0] not in counters),
                )
                for x in self._index
            ],
        )

    def sliced(self, axes: Sequence[Axis], start: int, step: int, new: Sequence[Axis]) -> Element | None:
        """The element with new axes in the place of these. They count through every `step`-th place from `start` on."""
        old = atoms(axes)
        found = unreshaped([Index.over(new).scaled(step, start)], [extent(old)], [axis.size for axis in old])
        if found is None:
            return None
        places, index = dict(zip(old, found, strict=True)), []
        for x in self._index:
            parts = [places.get(axis, Index.over([axis])).scaled(stride) for axis, stride in x.strides.items()]
            index.append(Index(x.offset + sum(y.offset for y in parts), tuple(z for y in parts for z in y.steps)))
        return Element(self.term, index)

    def source(self) -> Element | None:
        """The same values, if they all come from one piece of a `cat` or a `stack`, or at fixed steps from a repeat."""
        term, index = self.term, list(self._index)
        if term.op == "take":
            axis, places = term.detail
            found = _behind_take(index[axis], places)
            return found and Element(term.operands[0].term, [*index[:axis], found, *index[axis + 1 :]])
        if term.op not in ("cat", "stack"):
            return None
        first, start = sizes.simplified(index[0].offset), 0
        span = sum((axis.size - 1) * stride for axis, stride in index[0].strides.items())
        for piece, length in zip(term.operands, term.detail or [1] * len(term.operands), strict=True):
            if not (isinstance(first, int) and (isinstance(length, int) or length.is_number)):
                break
            if start <= first and sizes.at_most(first + span + 1, start + int(length)):
                index[0] = index[0].scaled(1, -start)
                return Element(piece.term, [index[i] for i in piece.axes])
            start += int(length)
        return None

    def enclosing(self, axes: Sequence[Axis]) -> tuple[Element, Axis, int, Mapping[Axis, sizes.Size]] | None:
        """If these axes pick from one dim: an element of all that dim, its axis, and their offset and strides in it."""
        for i, x in enumerate(self._index):
            if x.strides.keys() == set(atoms(axes)) and axes:
                whole = Axis(sizes.simplified(self.term.sizes[i]))
                index = *self._index[:i], Index.over([whole]), *self._index[i + 1 :]
                return Element(self.term, index), whole, int(x.offset), x.strides
        return None

    def view(self, *groups: Sequence[Axis]) -> View | None:
        """The values with one dim for each group, or None if they depend on other axes too."""
        return View.of(self.term, self._index, groups)

    def expression(self, inputs: Mapping[str, Element | None]) -> Expression:
        """The pointwise code between the inputs and this element. Every way down must end at one, or at a number."""
        builder = Builder()
        written: dict[Element, Operand] = {x: name for name, x in inputs.items() if x}

        def write(x: Element) -> Operand:
            if x not in written:
                if x.function:
                    written[x] = builder.call(x.function, *map(write, x.operands))
                elif (number := x.number()) is not None:
                    written[x] = constant(number)
                elif source := x.source():
                    written[x] = write(source)
                else:
                    raise ValueError(f"{x} is neither pointwise nor one of the inputs")
            return written[x]

        return builder.finish(list(inputs), [write(self)])

    def _operand(self, x: Indexed, summed: Axes = ()) -> Element:
        index = *self._index, *(Index.over([axis]) for axis in summed)
        return Element(x.term, [index[i] for i in x.axes])

    def _whole(self, count: int) -> Axes | None:
        """The atoms along the term's first axes, unless they leave some places out."""
        whole = all(x.covers(size) for x, size in zip(self._index[:count], self.term.sizes, strict=False))
        return atoms(*(x.strides for x in self._index[:count])) if whole else None

    def _shifted_softmax(self, over: Axes) -> Softmax | None:
        """The softmax of this element, if that is another less its maximum."""
        if self.function != "sub":
            return None
        x, largest = self.operands
        largest = largest.operands[0] if largest.function == "detach" else largest
        shifted = over and set(x._reduced_by(largest, "amax", "max")) == set(atoms(over))
        return Softmax(x, over, "plain") if shifted else None

    def _reduced_by(self, other: Element, *ops: str) -> Axes:
        """The axes over which `other` reduces this element, if it does."""
        if other.term.op not in ops:
            return ()
        summed = tuple(map(Axis, other.term.summed))
        inner = other._operand(other.term.operands[0], summed)
        kept = other.axes
        over, its_over = (tuple(axis for axis in x.axes if axis not in kept) for x in (self, inner))
        same = sizes.equal(extent(over), extent(summed)) and self.view(kept, over) == inner.view(kept, its_over)
        return over if same else ()


def is_convolution(product: Term) -> bool:
    return product.matrix_product and aten_name(product.node.target) in CONVOLUTIONS


def precision_of(product: Term, dtype: torch.dtype, device: torch.device) -> str:
    """How the model multiplies, if it does so in `dtype`."""
    matmul = product.matrix_product and dtype == torch.float32 and (device.type == "cuda" or Gpu.is_assumed())
    cudnn: Any = torch.backends.cudnn
    library = cudnn.conv if is_convolution(product) and cudnn.enabled else torch.backends.cuda.matmul
    if matmul and Gpu.allows_tf32(library.fp32_precision):
        return "tf32"
    return str(dtype).removeprefix("torch.")


def memory_order(term: Term) -> list[int]:
    """The term's axes, outermost first."""
    if not term.holders:
        return list(range(len(term.sizes)))
    holder = term.holders[0]
    return sorted(range(len(term.sizes)), key=lambda i: -sizes.size_hint(holder.meta.strides[holder.dims[i]]))


def _behind_take(index: Index, places: Sequence[int]) -> Index | None:
    """Where those of the places that the index picks lie, if that is at fixed strides."""
    distinct = len(set(places))
    if distinct < len(places) and len(places) % distinct == 0:  # this cuts off the axis that only repeats
        repeats = len(places) // distinct
        unreshaped([index], [len(places)], (distinct, repeats) if places[0] == places[1] else (repeats, distinct))
    first = int(index.offset)
    pairs, steps = [(first, places[first])], []
    for axis, stride in index.strides.items():
        step = places[first + int(stride)] - places[first]
        pairs = [(at + i * int(stride), place + i * step) for at, place in pairs for i in range(int(axis.size))]
        steps += [(axis, step)] * bool(step)
    is_regular = all(step > 0 for _, step in steps) and all(places[at] == place for at, place in pairs)
    return Index(places[first], tuple(steps)) if is_regular else None


def _behind_view(term: Term, index: Sequence[Index]) -> list[Index] | None:
    """The same elements, as an index into the view's operand."""
    (operand,) = term.operands
    if term.op == "slice":
        axis, start, step, length = term.detail
        size, given = sizes.simplified(operand.term.sizes[axis]), list(index)
        if start < 0 and not isinstance(size, int):
            return None
        along = given.pop(axis) if length != 1 else Index(0, ())
        given.insert(axis, along.scaled(step, max(0, start + size) if start < 0 else start))
        return given
    by_place = dict(zip(operand.axes, operand.term.sizes, strict=True))
    original = term.summed or [by_place[i] for i in range(len(by_place))]
    if sizes.example(math.prod(original)) == 0:
        return None
    found = unreshaped(index, term.sizes, original)
    return found and [found[i] for i in operand.axes]
