"""Finds the values that a kernel has to read, since it takes a step of them, such as a floor or a comparison.

If PyTorch computes such a value too, the two may differ in their last bits, and so fall on different sides of the step.
An interpolation would then weigh the corners of one cell by its place in the next.
"""

from collections.abc import Callable, Set

import torch

from .integers import function_of
from .terms import Term

_CELLS = ("floor", "ceil", "round", "trunc", "remainder", "fmod")
_JUMPS = (*_CELLS, "sign", "threshold", "hardshrink", "atan2")
_MOVES = ("cat", "stack", "reshape", "broadcast_reshape", "slice", "take")
_CHOICES = ("abs", "neg", "detach", "real", "where", "clamp", "clamp_min", "clamp_max", "maximum", "minimum")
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
