"""Reads a term as a layer's product, with each choice of the factor that has the rows."""

from typing import NamedTuple

import torch

from ...graph import sizes
from ...graph.trace import STACKED_WEIGHT
from ...index.axes import Axes, Axis
from ...index.terms import Indexed, Term
from ...torch_private import is_state


class Product(NamedTuple):
    """`output` is the sum of `x * weight` over `summed`."""

    output: Indexed
    x: Indexed
    weight: Indexed
    rows: Axes
    columns: Axes
    summed: Axes  # as `x` lays them out
    inner: frozenset[Term]  # the multiplication and the sum
    networks: Axes = ()  # the first of the rows' axes, if there is a weight for each place along it

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model multiplies in. Autocast may widen a sum that follows."""
        return min((term.dtype for term in self.inner), key=lambda dtype: dtype.itemsize)

    @property
    def has_static_widths(self) -> bool:
        """Whether its widths are static. One that varies is likely a batch size, and each value would need a kernel."""
        return not sizes.symbols(axis.size for axis in self.networks + self.columns + self.summed)


def with_axes(term: Term) -> Indexed:
    return Indexed(term, tuple(Axis(sizes.simplified(size)) for size in term.sizes))


def products(term: Term) -> list[Product]:
    """The one in which the left factor has the rows comes first, and a plain layer before an ensemble's."""
    # A dot product of two vectors has neither rows nor columns, and is a layer only if the model calls it one.
    if not term.matrix_product and not (term.op == "sum" and term.sizes):
        return []
    output, summed = with_axes(term), tuple(Axis(sizes.simplified(size)) for size in term.summed)
    product = output.operands(summed)[0] if term.op == "sum" else output
    if product.term.op != "mul":
        return []
    factors, order = product.operands(), in_memory_order(output)
    if not all(x.term.holders for x in factors):
        return []
    shared, inner = set(factors[0].axes) & set(factors[1].axes), frozenset([term, product.term])
    found: dict[tuple[Term, Axes], Product] = {}
    for x, weight in (factors, factors[::-1]):
        along = tuple(axis for axis in in_memory_order(x) if axis in summed)
        for networks in dict.fromkeys([(), _networks(weight, summed)]):
            if shared - {*networks} == set(summed):
                rows, columns = (
                    tuple(a for a in order if a in each.axes and a not in networks) for each in (x, weight)
                )
                found.setdefault(
                    (x.term, networks), Product(output, x, weight, networks + rows, columns, along, inner, networks)
                )
    return list(found.values())


def _networks(weight: Indexed, summed: Axes) -> Axes:
    """The first axis of a parameter that is a stack of matrices."""
    node = weight.term.node
    is_parameter = (weight.term.op == "leaf" and is_state(node)) or STACKED_WEIGHT in node.meta
    if not is_parameter or len((holder := weight.term.holders[0]).meta.shape) != 3:
        return ()
    return tuple(axis for axis, dim in zip(weight.axes, holder.dims, strict=True) if dim == -3 and axis not in summed)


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
