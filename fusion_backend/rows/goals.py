"""Finds a pattern's goals in a graph, and the terms from which a network could reach one."""

from collections.abc import Callable, Iterable, Set

from ..expression.functions import FUNCTIONS
from ..index.element import Element
from ..index.terms import Term, Terms

_MAX_LAYERS = 16  # in front of a goal
_ON_THE_WAY = ("cat", "stack", "reshape")


class Goals:
    def __init__(
        self, terms: Terms, free: Set[Term], is_goal: Callable[[Element], bool], is_layer: Callable[[Term], bool]
    ) -> None:
        self.sums = {term for term in free if term.op == "sum" and not is_layer(term)}
        candidates = (*(self.sums & _final(terms)), *(term for term in free if term.op in FUNCTIONS and term.holders))
        self.all = {term for term in candidates if is_goal(Element.of(term))}
        self.seeds = _pointwise_before(self.all, free)  # at which a network without a first product may start
        self.wanted = _pointwise_before(self.all | self.sums, free)  # which a network computes for itself if it can

        self.layers: set[Term] = set()  # the products that lead to a goal
        distance = dict.fromkeys(self.all, 0)
        for term in reversed(terms.all):
            if term not in distance or term not in free:
                continue
            if is_layer(term):
                if distance[term] == _MAX_LAYERS:
                    continue
                self.layers.add(term)
            elif term not in self.all and term.op not in (*FUNCTIONS, *_ON_THE_WAY):
                continue
            for operand in term.operands:
                distance[operand.term] = max(distance.get(operand.term, 0), distance[term] + (term in self.layers))


def _final(terms: Terms) -> set[Term]:
    """The terms that nothing broadcasts again, as a norm does its mean."""
    found: set[Term] = set()
    for term in reversed(terms.all):
        users = (user for user in term.users if user.live and (user.pointwise or user.op == "sum"))
        if all(user in found and len(user.sizes) <= len(term.sizes) for user in users):
            found.add(term)
    return found


def _pointwise_before(ends: Iterable[Term], free: Set[Term]) -> set[Term]:
    """The pointwise terms among the ends, and those that lead to one by pointwise code alone."""
    found: set[Term] = set()
    pending = [end.operands[0].term if end.op == "sum" else end for end in ends]
    while pending:
        term = pending.pop()
        if term not in found and term in free and (term.op in FUNCTIONS or term.op == "reshape"):
            found.add(term)
            pending += [operand.term for operand in term.operands]
    return {term for term in found if term.op in FUNCTIONS}
