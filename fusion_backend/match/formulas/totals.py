"""Finds out whether a graph only adds up an output of repeated steps, so that the kernel can do that too."""

import heapq
from collections.abc import Sequence, Set
from dataclasses import dataclass

from ...index.terms import Indexed, Term

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


@dataclass(frozen=True)
class Total:
    """`result` is `sign` times the sum of the steps' outputs, plus each of `others` times its own sign."""

    result: Indexed
    sign: int
    others: tuple[tuple[int, Indexed], ...]
    partial_sums: frozenset[Term]


def find_total(addends: Sequence[Indexed], inner: Set[Term]) -> Total | None:
    """`inner` is what the steps compute: uses of an addend from there do not count."""
    labelled = {x.term: x for x in addends}
    if len(labelled) < len(addends):
        return None
    partial_sums: set[Term] = set()
    # Climbing from the earliest open term, the addends' paths merge until one is left.
    heap = sorted((term.serial, term) for term in labelled)
    while len(heap) > 1:
        x = labelled[heapq.heappop(heap)[1]]
        users = [user for user in x.term.users if user.live and user not in inner]
        if x.term.readers or len(users) != 1 or users[0].op not in _SIGNS or len(users[0].sizes) != len(x.axes):
            return None
        (user,) = users
        if user not in labelled:
            places = next(operand.axes for operand in user.operands if operand.term is x.term)
            labelled[user] = Indexed(user, tuple(x.axes[places.index(i)] for i in range(len(places))))
            partial_sums.add(user)
            heapq.heappush(heap, (user.serial, user))

    result = labelled[heap[0][1]]
    signs, others = [], []
    pending = [(1, result)]
    while pending:
        sign, x = pending.pop()
        if x.term in labelled and labelled[x.term] != x:
            return None
        if x.term in partial_sums:
            pending += [(sign * its, operand) for its, operand in zip(_SIGNS[x.term.op], x.operands(), strict=True)]
        elif x.term in labelled:
            signs.append(sign)
        elif x.term.op == "const" or (x.term.holders and x.term.dtype.is_floating_point):
            others.append((sign, x))
        else:
            return None
    if len(signs) != len(addends) or len(set(signs)) != 1 or not result.term.producers:
        return None
    return Total(result, signs[0], tuple(others), frozenset(partial_sums))
