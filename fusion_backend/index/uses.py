"""Questions about a set of terms: what lies in it, which nodes compute it, and what needs it."""

import math
from collections.abc import Callable, Iterable, Set

from torch import fx

from ..graph import sizes
from ..graph.naming import describe
from .terms import Term, Terms

_NARROW = 256


def outside_use(term: Term, inside: Set[Term]) -> str | None:
    """Describes something outside of `inside` that needs the term."""
    users = [*term.readers, *(user.node for user in term.users if user.live and user not in inside)]
    return describe(users[0]) if users else None


def computed_twice(inside: Set[Term], given: Set[Term], read: Set[Term] = frozenset()) -> set[Term]:
    """The terms `inside` a match that the graph needs too, if it gets the `given` ones and supplies the `read` ones."""
    lookups, found = {term.node for term in inside if term.op == "leaf"}, set[Term]()
    for term in sorted(inside - given, key=lambda term: -term.serial):
        is_needed = any(user in found or user not in inside for user in term.users if user.live)
        if is_needed or term in read or not lookups.issuperset(term.readers):
            found.add(term)
    return found


def after(terms: Terms, is_first: Callable[[Term], bool]) -> set[Term]:
    """Those first terms, and all that are computed from them."""
    found: set[Term] = set()
    for term in terms.all:
        if is_first(term) or not found.isdisjoint(x.term for x in term.operands):
            found.add(term)
    return found


def between(outputs: Iterable[Term], inputs: Set[Term]) -> set[Term]:
    """The terms on the way from `inputs` to `outputs`, without the inputs and constants."""
    found: set[Term] = set()
    pending = list(outputs)
    while pending:
        term = pending.pop()
        if term not in found and term not in inputs and term.op != "const":
            found.add(term)
            pending += [operand.term for operand in term.operands]
    return found


def is_between_layers(inside: Set[Term]) -> bool:
    """Whether narrow products come before these terms and after them, with only pointwise code on the way."""

    def reaches_layer(neighbours: Callable[[Term], Iterable[Term]]) -> bool:
        seen, pending = set(inside), list(inside)
        while pending:
            for term in set(neighbours(pending.pop())) - seen:
                if term.matrix_product and is_narrow_layer(term):
                    return True
                seen.add(term)
                pending += [term] if term.pointwise or term.op == "reshape" else []
        return False

    return reaches_layer(lambda term: (x.term for x in term.operands)) and reaches_layer(lambda term: term.users)


def mixes_layers(terms: Set[Term]) -> bool:
    """Whether one product weighs the stacked results of narrow layers, as in a mixture of experts."""

    def is_result(term: Term) -> bool:
        while term.pointwise and not term.matrix_product:
            term = term.operands[0].term
        return term.matrix_product and is_narrow_layer(term)

    def is_narrow_stack(term: Term) -> bool:
        first = term.operands[0].term
        width = sizes.simplified(len(term.operands) * math.prod(first.sizes[1:]))
        return isinstance(width, int) and width <= _NARROW and all(is_result(x.term) for x in term.operands)

    return any(term.op == "stack" and len(term.users) == 1 and is_narrow_stack(term) for term in terms)


def weighs_columns(inside: Set[Term]) -> bool:
    """Whether these terms take the softmax of a narrow layer's results, and weigh nothing larger, as a mixture does."""

    def layer_before(term: Term) -> Term:
        while not term.matrix_product and (term.pointwise or term.op in ("reshape", "slice")):
            term = term.operands[0].term
        return term

    def size(term: Term) -> int:
        return math.prod(map(sizes.size_hint, term.sizes))

    layers = (layer_before(term.operands[0].term) for term in inside if term.op == "softmax")
    narrow = (x for x in layers if x.matrix_product and is_narrow_layer(x))
    return any(all(size(y) <= size(x) for y in inside if y is not x.operands[0].term) for x in narrow)


def is_narrow_layer(product: Term) -> bool:
    """One factor, the weight, has few and static inputs and outputs."""
    factors = (product.operands[0].term if product.op == "sum" else product).operands
    widths = ([sizes.simplified(size) for size in x.term.sizes] for x in factors[1:])
    return any(len(each) <= 3 and all(isinstance(n, int) and n <= _NARROW for n in each) for each in widths)


def producers(terms: Iterable[Term]) -> frozenset[fx.Node]:
    return frozenset(holder.node for term in terms for holder in term.producers)
