"""Finds the products that a derivative starts with. They follow no layer, and the region's own values need them."""

from collections import defaultdict
from collections.abc import Callable, Hashable

import torch

from ...expression.functions import ROUNDINGS
from ...graph.trace import Trace, aten_name
from ...index.terms import Indexed, Term, Terms

_INPUTS = ("placeholder", "get_attr")
_REARRANGING = ("broadcast_reshape", "cat", "reshape", "slice", "stack")


def seeds_by_span(trace: Trace, terms: Terms, is_product: Callable[[Term], bool]) -> dict[Hashable, list[Term]]:
    """For each span, its products that follow no other of its products."""
    found, behind = defaultdict(list), set[Term]()
    for term in (term for term in terms.all if term.node in trace.spans and term.live):
        if not behind.isdisjoint(x.term for x in term.operands):
            behind.add(term)
        elif is_product(term):
            behind.add(term)
            found[trace.spans[term.node]].append(term)
    return found


def is_constant(term: Term) -> bool:
    """Whether it is made of numbers alone, as a basis vector is."""
    if term.op == "leaf":
        return aten_name(term.node.target) == "eye" or term.node.target is torch.tensor
    passes = term.pointwise or term.op in (*_REARRANGING, "const")
    return passes and all(is_constant(x.term) for x in term.operands)


def _is_given(term: Term) -> bool:
    """Whether it is an input of the graph, or a cast of one."""
    return _is_given(term.operands[0].term) if term.op in ROUNDINGS.values() else term.node.op in _INPUTS


def constant_factor(term: Term) -> int | None:
    """For the product of a weight and a vector that is constant, or repeated for all rows, the vector's place."""
    if term.op != "sum" or not term.matrix_product or (product := term.operands[0].term).op != "mul":
        return None
    factors: list[Indexed] = term.operands[0].operands()
    for place, (x, weight) in enumerate((factors, factors[::-1])):
        is_vector = all(axis >= len(term.sizes) for axis in x.axes)
        is_matrix = len(weight.axes) == len(product.sizes) and _is_given(weight.term)
        if is_vector and is_matrix and (is_constant(x.term) or (term.repeaters and not term.holders)):
            return place
    return None
