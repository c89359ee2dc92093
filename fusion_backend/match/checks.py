"""What must hold for every rewritten graph. One that fails a check runs as it was captured."""

import operator
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from ..graph.effects import has_effect
from ..graph.naming import describe
from ..index.element import CHEAP
from ..index.terms import Term, Terms
from .coverage import readers_of
from .hazards import Hazard
from .protocol import Match
from .writer import Rewritten


class SafetyWarning(RuntimeWarning):
    """A rewritten graph failed a check, and is not used."""


def warn_unfused(reason: str) -> None:
    warnings.warn(f"fusion-backend runs a graph unfused, since {reason}. Please report this.", SafetyWarning, 1)


def violations(terms: Terms, new: Rewritten, hazards: Sequence[Hazard]) -> Iterator[str]:
    owners, kept = dict[Term, Match](), _kept(new)
    for match in new.calls:
        name = f"{match.family} at {match.source}"
        for term in (term for term in match.claims if not _is_cheap(term)):
            if (other := owners.setdefault(term, match)) is not match:
                yield f"both {other.family} and {name} would compute {describe(term.node)}"
        for node in match.nodes & kept:
            term = terms.computed[node].term if node in terms.computed else None
            if term is None or _acts(node) or (term in match.claims and not _is_cheap(term)):
                yield f"{describe(node)} would run both in {name} and outside it"
    for hazard in hazards:
        yield f"a write could reach {describe(new.origins[hazard.tensor])} where it does not in eager"


def recomputed(new: Rewritten) -> dict[Match, int]:
    """For each replacement, how many of its calls the graph or another replacement makes as well."""
    runs = Counter([*_kept(new), *(node for match in new.calls for node in match.nodes)])
    return {match: sum(runs[node] > 1 for node in match.nodes) for match in new.calls}


def _kept(new: Rewritten) -> set[fx.Node]:
    """The nodes of the old graph that still run. One that only lends its shape does not."""
    alive = set[fx.Node]()
    for node in reversed(new.graph.nodes):
        if node not in new.copied or _acts(node) or not alive.isdisjoint(readers_of(node)):
            alive.add(node)
    return {new.origins[node] for node in alive if node in new.copied}


def _acts(node: fx.Node) -> bool:
    """Picking one of an op's results does nothing."""
    return has_effect(node) and node.target is not operator.getitem


def _is_cheap(term: Term) -> bool:
    """Or else it gives integers, which a match cannot deliver."""
    return (term.pointwise and term.op != "drop") or term.op in (*CHEAP, "integer") or term.dtype == torch.int64
