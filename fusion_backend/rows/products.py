"""Fits a network pattern's formula to a term, with each choice of the axes that are the rows."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from ..graph import sizes
from ..index.axes import Axes, Axis
from ..index.terms import Indexed, Term, Terms
from ..match.formulas.formula import Formula
from ..match.formulas.steps import between
from ..match.formulas.unify import Binding, Unifier
from ..runtime.plan import Gpu


@dataclass(frozen=True)
class Fit:
    """One way to read a term as the formula's output."""

    output: Indexed
    rows: Axes
    columns: Axes  # the output's other axes
    stream: Indexed
    summed: Axes  # the stream's other axes
    tensors: Mapping[str, Indexed]
    roles: Mapping[str, Axes]
    inner: frozenset[Term]  # all that the formula computes

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model multiplies in. Autocast may widen a sum that follows."""
        return min((term.dtype for term in self.inner), key=lambda dtype: dtype.itemsize)

    def precision(self, device: torch.device) -> str:
        return precision_of(self.output.term, self.dtype, device)


def precision_of(product: Term, dtype: torch.dtype, device: torch.device) -> str:
    """How the model multiplies, if it does so in `dtype`."""
    matmul = product.matrix_product and dtype == torch.float32 and device.type == "cuda"
    if matmul and Gpu.allows_tf32(torch.backends.cuda.matmul.fp32_precision):
        return "tf32"
    return str(dtype).removeprefix("torch.")


def role_names(formula: Formula) -> tuple[str, str, str]:
    """The names of the rows, of the output's other axis, and of the stream's other axis."""
    output, stream = formula.outputs[formula.main].form.roles, formula.inputs[formula.stream].roles
    shared = [role for role in stream if role in output]
    if len(formula.outputs) != 1 or (len(output), len(stream), len(shared)) != (2, 2, 1):
        raise ValueError("a network's formula has one output, which shares one of its two axes with the first tensor")
    return shared[0], output[1 - output.index(shared[0])], stream[1 - stream.index(shared[0])]


def fits(terms: Terms, formula: Formula, root: Term) -> list[Fit]:
    """Those in which the stream is the model's left factor come first."""
    if root.op != "sum" and not root.matrix_product:
        return []
    # A dot product of two vectors has neither rows nor columns, and is a layer only if the model calls it one.
    if not root.sizes and not root.matrix_product:
        return []
    product = root.operands[0].term if root.op == "sum" else root
    return sorted(_fits(terms, formula, root), key=lambda fit: fit.stream.term is not product.operands[0].term)


def _fits(terms: Terms, formula: Formula, root: Term) -> Iterator[Fit]:
    row_role, column_role, summed_role = role_names(formula)
    output = Indexed(root, tuple(Axis(sizes.simplified(size)) for size in root.sizes))
    summed = tuple(Axis(sizes.simplified(size)) for size in root.summed)
    ordered = in_memory_order(output)
    for is_row in itertools.product((True, False), repeat=len(ordered)):
        rows = tuple(itertools.compress(ordered, is_row))
        columns = tuple(axis for axis in ordered if axis not in rows)
        roles = {row_role: rows, column_role: columns, summed_role: summed}
        # With equal sizes, the summed axes fit in several orders that mean the same. Two vectors fit both ways.
        seen = set()
        for binding in Unifier(terms).fit(formula.outputs[formula.main].form, output, Binding(roles)):
            tensors = {name: x for name in formula.inputs if (x := binding.values.get(name))}
            inner = frozenset(between([root], {x.term for x in tensors.values()}))
            stream = tensors.pop(formula.stream)
            if stream.term not in seen:
                seen.add(stream.term)
                order = tuple(axis for axis in in_memory_order(stream) if axis in summed)
                yield Fit(output, rows, columns, stream, order, tensors, roles, inner)


def in_memory_order(x: Indexed) -> Axes:
    """The axes as the model lays them out, outermost first. A product with a bias has no tensor before that."""
    while not x.term.holders:
        users = (user for user in x.term.users if user.live and user.pointwise and len(user.sizes) == len(x.axes))
        if (user := next(users, None)) is None:
            return x.axes
        places = next(operand.axes for operand in user.operands if operand.term is x.term)
        x = Indexed(user, tuple(x.axes[places.index(i)] for i in range(len(places))))
    holder = x.term.holders[0]
    stride = {axis: sizes.example(holder.meta.strides[dim]) for axis, dim in zip(x.axes, holder.dims, strict=True)}
    return tuple(sorted(x.axes, key=lambda axis: -(stride[axis] or 0)))
