"""Keeps a region from taking a step, such as a floor or a comparison, of a value that PyTorch computes as well.

The two values may differ in their last bits, and so fall on different sides of the step. An interpolation would then
weigh the corners of one cell by its place in the next. So the region reads such a value.
"""

from collections.abc import Set

from ...index.integers import function_of
from ...index.terms import Term
from .operands import JOINS, RESHAPES

_STEPS = ("floor", "ceil", "round", "trunc", "sign", "remainder", "fmod")  # and all that give integers or masks
_MOVES = (*JOINS, *RESHAPES, "slice", "take")


def rounded_twice(inside: Set[Term], twice: Set[Term]) -> set[Term]:
    """Of the terms that a region and PyTorch both compute, the last before each step `inside` the region."""
    stepped, found = set[Term](), set[Term]()
    for term in sorted(inside, key=lambda term: -term.serial):
        if term in stepped and term in twice and _may_round(term):
            found.add(term)
        elif _is_step(term) or (term in stepped and not term.matrix_product):
            stepped.update(x.term for x in term.operands)
    return found


def _is_step(term: Term) -> bool:
    return not term.dtype.is_floating_point or function_of(term) in _STEPS


def _may_round(term: Term) -> bool:
    return bool(term.operands and term.holders) and term.op not in _MOVES and not _is_step(term)
