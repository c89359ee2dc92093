"""Questions about a set of terms: what lies in it, which nodes compute it, and what needs it."""

from collections.abc import Iterable, Set

from torch import fx

from ..graph.naming import describe
from .terms import Term


def outside_use(term: Term, inside: Set[Term]) -> str | None:
    """Describes something outside of `inside` that needs the term."""
    users = [*term.readers, *(user.node for user in term.users if user.live and user not in inside)]
    return describe(users[0]) if users else None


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


def producers(terms: Iterable[Term]) -> frozenset[fx.Node]:
    return frozenset(holder.node for term in terms for holder in term.producers)
