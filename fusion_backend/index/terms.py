"""The vocabulary that patterns are matched in: tensors in index notation.

A term is a function of some axes. It has no axes of size 1 and none that it is only broadcast along,
and their order carries no meaning. So transposes, unsqueezes and expands leave no trace, and `z @ w`,
`F.linear(z, w[None])` and `(w * z).sum(-1)` are all the sum of a product. Equal terms are one object.

Ops: "leaf" (anything unknown), "const", "size", "noise", "sum", "stack", "cat", "slice", "reshape",
"broadcast_reshape", the pointwise ones, and those that the other files of the vocabulary describe.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from ..expression.functions import FUNCTIONS
from ..graph.sizes import Size, simplified, symbolic
from ..graph.trace import TensorMeta


class Indexed(NamedTuple):
    """A term with a label for each of its axes."""

    term: Term
    axes: tuple[Any, ...]

    def relabelled(self, labels: Mapping[Any, Any] | Sequence[Any]) -> Indexed:
        return Indexed(self.term, tuple(labels[axis] for axis in self.axes))

    def operands(self, summed: tuple[Any, ...] = ()) -> list[Indexed]:
        """The operands of a pointwise term or a sum, under these labels."""
        return [operand.relabelled(self.axes + summed) for operand in self.term.operands]


_Scaling = tuple[str, tuple[Indexed, ...]]  # "neg", "mul" or "div", and its constant


@dataclass(frozen=True, eq=False)
class Holder:
    """A node whose tensor has a term's values, with no broadcasting."""

    node: fx.Node
    meta: TensorMeta
    dims: tuple[int, ...]  # the tensor's dim for each of the term's axes, counted from the end
    version: int  # the number of writes to its memory before it has those values
    computes: bool  # false for views and copies of another holder


@dataclass(eq=False, repr=False)
class Term:
    op: str
    operands: tuple[Indexed, ...]  # labelled by position: the term's own axes, then the summed ones
    sizes: tuple[Size, ...]
    summed: tuple[Size, ...]
    dtype: torch.dtype
    detail: Any
    serial: int  # above that of every operand
    stretch: int
    node: fx.Node  # where it first came up
    users: list[Term] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    repeaters: list[Holder] = field(default_factory=list)  # like holders, but with further dims that repeat the values
    readers: list[fx.Node] = field(default_factory=list)  # live nodes that use it and have no term of their own
    live: bool = False
    differentiated: bool = False  # whether a gradient may reach it
    matrix_product: bool = False  # whether an op such as `mm` computes it. With an inner size of 1, it is a "mul".

    @property
    def pointwise(self) -> bool:
        return self.op in FUNCTIONS or self.op == "unknown"

    @property
    def passes_gradients(self) -> bool:
        return self.op != "detach" and self.dtype.is_floating_point

    @property
    def producers(self) -> list[Holder]:
        """The nodes to replace, if something else is to compute this term."""
        return [holder for holder in self.holders if holder.computes]


class Terms:
    """Makes the terms of one graph. New terms belong to the current `node` and `stretch`."""

    def __init__(self, has_images: bool = False) -> None:
        self.has_images = has_images  # so that pixels are not taken for points
        self.all: list[Term] = []
        # The value of each node that is understood, and of each other one as it was first read. The labels are dims.
        self.computed: dict[fx.Node, Indexed] = {}
        self.leaves: dict[fx.Node, Indexed] = {}
        self.arguments: dict[fx.Node, dict[fx.Node, Indexed]] = {}  # of the calls that have no term, as they read them
        self.node: fx.Node
        self.stretch = 0
        self.apart = False  # whether they stay apart from equal terms of other nodes
        self._known: dict[Hashable, Term] = {}

    def value(self, node: fx.Node) -> Indexed | None:
        return self.computed.get(node) or self.leaves.get(node)

    def make(
        self,
        op: str,
        operands: Sequence[Indexed],
        sizes: Sequence[Size],
        dtype: torch.dtype,
        detail: Hashable = None,
        summed: Sequence[Size] = (),
    ) -> Term:
        key = (
            op,
            tuple(operands),
            dtype,
            detail,
            len(sizes),
            self.stretch,
            self.node if self.apart and operands else None,
        )
        if key not in self._known:
            term = Term(
                op, tuple(operands), tuple(sizes), tuple(summed), dtype, detail, len(self.all), self.stretch, self.node
            )
            for operand in dict.fromkeys(operand.term for operand in operands):
                operand.users.append(term)
            self.all.append(term)
            self._known[key] = term
        return self._known[key]

    def const(self, value: float) -> Indexed:
        return Indexed(self.make("const", (), (), torch.float32, repr(float(value))), ())

    def size(self, value: Any) -> Indexed:
        """A number that symbolic sizes decide. It stands as the term's summed size."""
        return Indexed(self.make("size", (), (), torch.float32, symbolic(value), [value]), ())

    def count(self, size: Size) -> Indexed:
        size = simplified(size)
        return self.const(size) if isinstance(size, int) else self.size(size)

    def pointwise(self, op: str, operands: Sequence[Indexed], dtype: torch.dtype, detail: Hashable = None) -> Indexed:
        axes = _axes_of(operands)
        position = {axis: i for i, axis in enumerate(axes)}
        term = self.make(op, [x.relabelled(position) for x in operands], list(axes.values()), dtype, detail)
        return Indexed(term, tuple(axes))

    def sum(
        self, operand: Indexed, over: Sequence[Any], dtype: torch.dtype, op: str = "sum", detail: Hashable = None
    ) -> Indexed:
        """Sums, or reduces with another op, over those of the operand's axes that are in `over`."""
        axes = _axes_of([operand])
        kept, summed = [axis for axis in axes if axis not in over], [axis for axis in axes if axis in over]
        if not summed:
            return operand
        inner = operand.relabelled({axis: i for i, axis in enumerate(kept + summed)})
        term = self.make(op, [inner], [axes[a] for a in kept], dtype, detail, [axes[a] for a in summed])
        return Indexed(term, tuple(kept))

    def along(
        self, op: str, operands: Sequence[Indexed], over: Sequence[Any], dtype: torch.dtype, detail: Hashable
    ) -> Indexed:
        """An op that mixes values along some axes, which come first. The term's detail starts with their number."""
        own = _axes_of(operands)
        axes = {axis: own[axis] for axis in over} | own
        position = {label: i for i, label in enumerate(axes)}
        term = self.make(
            op, [x.relabelled(position) for x in operands], list(axes.values()), dtype, (len(over), detail)
        )
        return Indexed(term, tuple(axes))

    def exchange(
        self,
        op: str,
        operands: Sequence[Indexed],
        over: Sequence[Any],
        new: Mapping[Any, Size],
        dtype: torch.dtype,
        detail: Hashable,
    ) -> Indexed:
        """An op that has `new` axes for some of its operands', which stand as its summed ones. Else as `along`."""
        given = _axes_of(operands)
        axes = {**new, **{axis: size for axis, size in given.items() if axis not in over}}
        position, summed = {label: i for i, label in enumerate([*axes, *over])}, [given[axis] for axis in over]
        labelled = [x.relabelled(position) for x in operands]
        return Indexed(self.make(op, labelled, list(axes.values()), dtype, (len(new), detail), summed), tuple(axes))

    def gather(self, x: Indexed, axis: Any, index: Indexed) -> Indexed:
        """Picks along an axis of `x` that the index lacks. It stands as the term's summed one."""
        axes = _axes_of([x, index])
        size, position = axes.pop(axis), {label: i for i, label in enumerate([*axes, axis])}
        operands = [y.relabelled(position) for y in (x, index)]
        return Indexed(self.make("gather", operands, list(axes.values()), x.term.dtype, None, [size]), tuple(axes))

    def stack(self, operands: Sequence[Indexed], axis: Any, dtype: torch.dtype) -> Indexed:
        axes = {axis: len(operands), **_axes_of(operands)}
        position = {label: i for i, label in enumerate(axes)}
        term = self.make("stack", [x.relabelled(position) for x in operands], list(axes.values()), dtype)
        return Indexed(term, tuple(axes))

    def cat(self, operands: Sequence[Indexed], axis: Any, lengths: Sequence[Size], dtype: torch.dtype) -> Indexed:
        """Joins the operands along the result's first axis. The detail has their lengths, since they may lack it."""
        axes = {axis: 0, **_axes_of(operands)} | {axis: sum(lengths)}
        position = {label: i for i, label in enumerate(axes)}
        pieces = [x.relabelled(position) for x in operands]
        return Indexed(self.make("cat", pieces, list(axes.values()), dtype, tuple(map(symbolic, lengths))), tuple(axes))

    def factorings(self, total: Indexed) -> Iterator[Indexed]:
        """The ways to take one factor out of a sum: sum(s * w * u) is s * sum(w * u) if s is the same throughout.

        Which form a pattern needs depends on what it has captured, so neither is the normal one.
        """
        self.node, self.stretch, dtype = total.term.node, total.term.stretch, total.term.dtype
        summed = tuple(object() for _ in total.term.summed)

        def splits(x: Indexed) -> Iterator[tuple[str, Indexed, Indexed]]:
            if x.term.op not in ("mul", "div"):
                return
            operands = x.operands()
            for side in (0, 1):
                factor, other = operands[side], operands[1 - side]
                if set(summed).isdisjoint(factor.axes):
                    if x.term.op == "mul" or side == 1:
                        yield x.term.op, factor, other
                elif x.term.op == "mul" or side == 0:
                    for op, inner, rest in splits(factor):
                        yield op, inner, self.pointwise(x.term.op, [other, rest] if side else [rest, other], dtype)

        for op, factor, rest in list(splits(total.operands(summed)[0])):
            self.node, self.stretch = total.term.node, total.term.stretch
            yield self.pointwise(op, [self.sum(rest, summed, dtype), factor], dtype)

    def regroupings(self, x: Indexed, op: str) -> list[list[Indexed]]:
        """Pairs whose sum or product is `x`, with its sign and constant factors gathered in one of the two.

        So a - b is a + (-b), and a * (b / 2) is (a / 2) * b. Pairs with the change on the left come first.
        """

        def changed(y: Indexed, changes: Sequence[_Scaling]) -> Indexed:
            self.node, self.stretch = x.term.node, x.term.stretch
            if y.term.dtype == torch.bool:  # a mask cannot be negated
                y = self.pointwise("real", [y], x.term.dtype)
            for change, constants in changes:
                y = self.pointwise(change, [y, *constants], x.term.dtype)
            return y

        pairs = []
        if (x.term.op, op) == ("sub", "add"):
            a, b = x.operands()
            pairs = [[changed(b, [("neg", ())]), a]]
        elif op == "mul":
            product, outer = _unscaled(x)
            if product.term.op == "mul":
                (a, of_a), (b, of_b) = map(_unscaled, product.operands())
                if changes := of_a + of_b + outer:
                    pairs = [[changed(a, changes), b], [changed(b, changes), a]]
        return pairs + [pair[::-1] for pair in pairs]

    def mark_live(self) -> None:
        for term in reversed(self.all):
            term.live = bool(term.readers) or any(user.live for user in term.users)
            term.differentiated |= any(x.differentiated and x.passes_gradients for x in term.users)


def _unscaled(x: Indexed) -> tuple[Indexed, list[_Scaling]]:
    """What is left of `x` without its sign and constant factors, and those, innermost first."""
    if x.term.op not in ("neg", "mul", "div"):
        return x, []
    operands = x.operands()
    rest, *constants = operands[::-1] if x.term.op == "mul" and operands[0].term.op == "const" else operands
    if any(factor.term.op != "const" for factor in constants):
        return x, []
    core, inner = _unscaled(rest)
    return core, [*inner, (x.term.op, tuple(constants))]


def _axes_of(operands: Sequence[Indexed]) -> dict[Any, Size]:
    """The operands' labels in order of appearance, with their sizes."""
    return {axis: size for x in operands for axis, size in zip(x.axes, x.term.sizes, strict=True)}
