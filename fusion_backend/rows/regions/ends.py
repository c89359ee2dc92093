"""Finds the sums and the samples that a region can end in, and the code that leads to them."""

from collections.abc import Callable, Iterable, Set

from ...expression.functions import FUNCTIONS, ROUNDINGS
from ...graph.trace import aten_name
from ...index.integers import function_of
from ...index.terms import Term, Terms
from ...index.uses import after
from .operands import RULES

FOLDS = {"amax": "max", "max": "max", "amin": "min", "min": "min", "logsumexp": "logsumexp"}  # with their kinds

_DRAWS = ("randn", "randn_like", "normal_")
_SCALINGS = ("mul", "div", *ROUNDINGS.values())
_LEADING_LAYERS = 16


class Ends:
    def __init__(self, terms: Terms, free: Set[Term], is_product: Callable[[Term], bool]) -> None:
        final = _never_broadcast(terms)
        self.sums = {x for x in free if x.op == "sum" and (x in final or not x.sizes) and not is_product(x)}
        self.folds = {x for x in free & final if x.op in FOLDS and x.holders and not is_tracked(x)}
        self.samples = {term for term in free if term.op in ("add", "sub") and any(map(_is_noise, _operands(term)))}
        self.losses = {term for term in self.sums & final if _is_loss(term.operands[0].term)}
        self.late = (self.sums & _only_added_up(terms)) | {term for term in self.sums & final if not term.sizes}
        # Pointwise code, which a region computes for itself if it can, and at which one may start without a product.
        self.before_samples = _pointwise_before(self.samples, free)
        self.before_losses = _pointwise_before(self.losses, free)
        # Likewise at a running total of what layers have given, as along a ray's samples.
        self.running = {term for term in after(terms, is_product) & free if term.op in ("cumsum", "cumprod")}

        ends = (*self.samples, *(term for term in self.sums if term in self.losses or not term.sizes))
        self.near: dict[Term, int] = dict.fromkeys(ends, 0)  # what leads to those, with the products on the way
        for term in (term for term in reversed(terms.all) if term in self.near and term in free):
            passes = is_product(term) or function_of(term) or term.op in RULES
            if passes and (distance := self.near[term] + is_product(term)) <= _LEADING_LAYERS:
                self.near |= {x: min(distance, self.near.get(x, distance)) for x in _operands(term)}


def is_normal(term: Term) -> bool:
    """Whether the model draws it from a normal distribution, on any device."""
    if term.op == "slice":
        return is_normal(term.operands[0].term)
    calls = [term.node, *term.node.all_input_nodes] if aten_name(term.node.target) == "to" else [term.node]
    return term.op == "leaf" and any(aten_name(node.target) in _DRAWS for node in calls)


def is_tracked(term: Term) -> bool:
    return any(holder.meta.requires_grad for holder in term.holders)


def _operands(term: Term) -> list[Term]:
    return [x.term for x in term.operands]


def _is_noise(term: Term, scalings: int = 4) -> bool:
    if term.op in (*_SCALINGS, "reshape"):
        return scalings > 0 and any(_is_noise(x, scalings - 1) for x in _operands(term))
    return is_normal(term)


def _is_loss(summand: Term) -> bool:
    """Any pointwise code on two or more whole tensors is one, except a dot product or a plain sum of two."""
    while summand.op == "reshape":
        (summand,) = _operands(summand)
    if summand.op in ("add", "mul") and not any(x.op in FUNCTIONS for x in _operands(summand)):
        return False
    seen, pending, tensors = set[Term](), [summand], 0
    while pending and tensors < 2:
        if (term := pending.pop()) not in seen:
            seen.add(term)
            if term.op in FUNCTIONS or term.op == "reshape":
                pending += [x.term for x in term.operands if len(x.axes) == len(term.sizes) or term.op == "reshape"]
            else:
                tensors += term.op not in ("noise", "const")
    return tensors == 2


def _never_broadcast(terms: Terms) -> set[Term]:
    """The terms that nothing broadcasts again, as a norm does its mean."""
    found: set[Term] = set()
    for term in reversed(terms.all):
        users = (user for user in term.users if user.live and (user.pointwise or user.op == "sum"))
        if all(user in found and len(user.sizes) <= len(term.sizes) for user in users):
            found.add(term)
    return found


def _only_added_up(terms: Terms) -> set[Term]:
    """The terms that only go into sums to a scalar, by additions and scalings. One sum can then stand for several."""
    found: set[Term] = set()

    def passes_on(user: Term, term: Term) -> bool:
        scales = user.op in ("mul", "div") and sum(bool(x.axes) for x in user.operands) == 1
        is_linear = user.op in ("add", "sub", "neg", "sum") or (scales and (user.op == "mul" or user.operands[0].axes))
        return (user.op == "sum" and not user.sizes) or bool(
            is_linear and user in found and len(user.sizes) <= len(term.sizes)
        )

    for term in reversed(terms.all):
        if not term.readers and all(passes_on(user, term) for user in term.users if user.live):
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
            pending += _operands(term)
    return {term for term in found if term.op in FUNCTIONS}
