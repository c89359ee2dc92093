"""Says where code that a region could have taken follows it, and what is in the way."""

from collections.abc import Sequence

from torch import fx

from ...graph.effects import written_arguments
from ...graph.naming import call_of, describe
from ...index.dropout import ATTENTION, probability
from ...index.terms import Term
from ...match.search import Search
from .match import RegionMatch
from .pattern import NetworkPattern


def explain_ends(pattern: NetworkPattern, search: Search, matches: Sequence[RegionMatch]) -> None:
    family = {term: match.family for match in matches for term in match.claims}
    for match in matches:
        match.endings = _endings(match)
    computed = {holder.node: term for term in family for holder in term.holders}
    for term in search.terms.all:
        if term.op == "unknown" and term.live and (inside := [x.term for x in term.operands if x.term in family]):
            reason = f"{describe(term.node)} follows a layer, and there is no CUDA code for it"
            search.miss(family[inside[0]], term.node, reason)
        elif term in family and "rand" in pattern.ops and (node := _eager_dropout(search, term)):
            cause = "it works in place" if written_arguments(node) else "fallback_random asks for eager's numbers"
            search.miss(family[term], node, f"{describe(node)} is not fused with the layer before it, since {cause}")
        elif term.op == "leaf" and term.node in computed and any(x.live and x.pointwise for x in term.users):
            before = computed.pop(term.node)
            reason = f"it is not fused with the layer before it, since {_interruption(search, before, term)}"
            search.miss(family[before], term.users[0].node, reason)


def _endings(match: RegionMatch) -> dict[fx.Node, str]:
    """The calls that read the region's values and are not in it, each with the reason if the region knows one."""
    found: dict[fx.Node, str] = {}
    for term in sorted(match.claims, key=lambda term: term.serial):
        found |= {node: "" for node in term.readers if node.op != "output" and node is not match.node}
        for user in (user for user in term.users if user.live and user not in match.inner):
            node = call_of(user.node)
            found[node] = _reason(match, user) or found.get(node, "")
    return found


def _reason(match: RegionMatch, term: Term) -> str:
    """The multiplication in a layer or a norm stands for its sum."""
    sums = (user for user in term.users if term.op == "mul" and user.op == "sum")
    if reason := next(filter(None, map(match.reasons.get, (term, *sums))), ""):
        return reason
    return "it does not fit the region's rows" if term.op == "sum" and not term.matrix_product else ""


def _eager_dropout(search: Search, term: Term) -> fx.Node | None:
    dropouts = (node for node in term.readers if node.target is not ATTENTION and probability(node))
    return next((node for node in dropouts if node not in search.trace.pure), None)


def _interruption(search: Search, before: Term, leaf: Term) -> str:
    """Why a region's result is read as a new tensor."""
    holder = leaf.holders[0]
    if barriers := search.schedule.barriers[before.stretch : leaf.stretch]:
        return f"{describe(barriers[0])} may change tensors or modes"
    if writes := search.schedule.writes_around(holder.meta.storage, holder.version)[0]:
        return f"{describe(writes[0])} writes in place to a tensor that is visible elsewhere"
    return f"a hook needs the whole gradient of {describe(leaf.node)}"
