"""Finds the values that a kernel has to read, since it takes a step of them, such as a floor or a comparison.

If PyTorch computes such a value too, the two may differ in their last bits, and so fall on different sides of the step.
An interpolation would then weigh the corners of one cell by its place in the next.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Set

import torch

from ..graph.trace import aten_name
from .integers import function_of
from .terms import Term, Terms

_CELLS = ("floor", "ceil", "round", "trunc", "remainder", "fmod")
_JUMPS = (*_CELLS, "sign", "threshold", "hardshrink", "atan2")
_MOVES = ("cat", "stack", "reshape", "broadcast_reshape", "slice", "take")
_CHOICES = ("abs", "neg", "detach", "real", "where", "clamp", "clamp_min", "clamp_max", "maximum", "minimum")
_RANKS = ("ranked", "amax", "amin", "max", "min", "sort", "topk", "kthvalue", "median")
_LOOKUPS = ("gather", "index", "index_select", "embedding", "select", "narrow", "flip", "roll", "repeat_interleave")
_PICKS = (*_MOVES, *_RANKS, *_LOOKUPS, "repeat", "detach")  # terms and calls that give values of their first operand
_MOST_OPS = 6  # one after another, in a value that counts as reproducible


def is_step(term: Term) -> bool:
    return not term.dtype.is_floating_point or function_of(term) in _JUMPS


def takes_cell(term: Term) -> bool:
    """Whether it is a step that gives a position's cell, or its place in that."""
    return function_of(term) in _CELLS


def is_unsteady(term: Term, steps: Callable[[Term], bool] = is_step) -> bool:
    """Whether one of those steps is taken of it, and two compilers could give it different bits."""
    return _may_round(term) and _reaches(term, steps) and not _is_reproducible(term)


def rounded_twice(inside: Set[Term], twice: Set[Term]) -> set[Term]:
    """Of the terms that a match and PyTorch both compute, the last before each step `inside` the match."""
    stepped, found = set[Term](), set[Term]()
    for term in sorted(inside, key=lambda term: -term.serial):
        if term in stepped and term in twice and _may_round(term):
            found.add(term)
        elif is_step(term) or (term in stepped and not term.matrix_product):
            stepped.update(x.term for x in term.operands)
    return found


def respellings(terms: Terms) -> list[set[Term]]:
    """Terms before steps that eager gives the same bits, as it does `h.exp()` and `h[i].exp()`, and compilers may not.

    It compares their formulas, and ignores which of a tensor's values each picks.
    """
    firsts, first_like = dict[Hashable, Term](), dict[Term, Term]()
    for term in terms.all:
        alike = [first_like.get(x, x) for x in _sources(terms, term)]
        if alike and term.op in ("leaf", *_PICKS):
            first_like[term] = next((x for x in alike if x.op != "const"), alike[0])  # which passes by a padding
        elif alike:
            first_like[term] = firsts.setdefault((term.op, term.dtype, frozenset(alike)), term)

    def several(some: Iterable[Term]) -> list[set[Term]]:
        found = defaultdict[Term, set[Term]](set)
        for term in some:
            found[first_like.get(term, term)].add(term)
        return [each for each in found.values() if len(each) > 1]

    # Spellings that part again before their steps, as a spline's widths and heights do, have nothing to agree on.
    ends = set[Term]().union(*several(x for y in terms.all if y.live and is_step(y) for x in _sources(terms, y)))
    return several(_rounded_before(terms, lambda y: is_step(y) and not ends.isdisjoint(_sources(terms, y))))


def repeatable_after_break(terms: Terms) -> set[Term]:
    """The terms on the way from the graph's outputs to a position, whose cell the next graph may find again."""
    known, later = {term for term in terms.all if any(x.op == "output" for x in term.readers)}, set[Term]()
    for term in terms.all:
        if any(x in known or x in later for x in _sources(terms, term)):
            later.add(term)
    return later.intersection(_rounded_before(terms, takes_cell))


def _rounded_before(terms: Terms, steps: Callable[[Term], bool]) -> Iterator[Term]:
    """The terms that lead to one of those steps, and that two compilers could give different bits."""
    stepped = set[Term]()
    for term in reversed(terms.all):
        if term in stepped or (term.live and steps(term)):
            stepped.update(sources := _sources(terms, term))
            if sources and term.op not in _PICKS and _may_round(term) and not _is_reproducible(term):
                yield term


def _sources(terms: Terms, term: Term) -> list[Term]:
    """Its operands, or what a leaf is picked from. A sum has none, since its order depends on its shape."""
    if term.op != "leaf":
        return [] if term.matrix_product or term.op == "sum" else [x.term for x in term.operands]
    node = term.node
    while not (value := terms.computed.get(node)) and (
        node.target is operator.getitem or aten_name(node.target) in _PICKS
    ):
        node = node.all_input_nodes[0]
    value = value or terms.leaves.get(node)
    return [value.term] if value and value.term.serial < term.serial else []


def _may_round(term: Term) -> bool:
    return bool(term.operands and term.holders) and term.op not in _MOVES and not is_step(term)


def _reaches(term: Term, steps: Callable[[Term], bool]) -> bool:
    users = (user for user in term.users if user.live)
    return any(steps(x) or ((x.op in _MOVES or function_of(x) == "detach") and _reaches(x, steps)) for x in users)


def _is_reproducible(term: Term, ops: int = _MOST_OPS, is_summand: bool = False) -> bool:
    """Sums and products of float32 are, unless a compiler could round a product and its sum as one."""
    if not term.operands or is_step(term):
        return True
    if not ops or term.dtype != torch.float32:
        return False
    if (function := function_of(term)) in ("add", "sub") or (function == "mul" and not is_summand):
        is_summand = function != "mul"
    elif function not in _CHOICES and term.op not in _MOVES:
        return False
    return all(_is_reproducible(x.term, ops - 1, is_summand) for x in term.operands)
