"""What must hold for every rewritten graph. One that fails a check runs as it was captured."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import fx

from ..graph.effects import has_effect
from ..graph.naming import describe
from ..index.element import CHEAP
from ..index.terms import Term, Terms
from .choose import AnySite
from .hazards import Hazard
from .writer import Rewritten


class SafetyWarning(RuntimeWarning):
    """A rewritten graph failed a check, and is not used."""


def warn_unfused(reason: str) -> None:
    warnings.warn(f"fusion-backend runs a graph unfused, since {reason}. Please report this.", SafetyWarning, 1)


def violations(terms: Terms, new: Rewritten, hazards: Sequence[Hazard]) -> Iterator[str]:
    owners, kept = dict[Term, AnySite](), _kept(new)
    for site in new.calls:
        name = f"{site.pattern.family} at {site.source}"
        for term in (term for term in site.claims if not _is_cheap(term)):
            if (other := owners.setdefault(term, site)) is not site:
                yield f"both {other.pattern.family} and {name} would compute {describe(term.node)}"
        for node in site.nodes & kept:
            term = terms.computed[node].term if node in terms.computed else None
            if term is None or has_effect(node) or (term in site.claims and not _is_cheap(term)):
                yield f"{describe(node)} would run both in {name} and outside it"
    for hazard in hazards:
        yield f"a write could reach {describe(new.origins[hazard.tensor])} where it does not in eager"


def recomputed(new: Rewritten) -> dict[AnySite, int]:
    """For each replacement, how many of its calls the graph or another replacement makes as well."""
    runs = Counter([*_kept(new), *(node for site in new.calls for node in site.nodes)])
    return {site: sum(runs[node] > 1 for node in site.nodes) for site in new.calls}


def _kept(new: Rewritten) -> set[fx.Node]:
    """The nodes of the old graph that are still there."""
    return {new.origins[node] for node in new.graph.nodes if node in new.copied}


def _is_cheap(term: Term) -> bool:
    return (term.pointwise and term.op != "drop") or term.op in CHEAP
