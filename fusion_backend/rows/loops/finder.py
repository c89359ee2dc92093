"""Searches a graph for loops, the longest first."""

from collections.abc import Iterator, Sequence, Set

from torch import fx

from ...graph.naming import describe
from ...index.uses import is_narrow_layer
from ...match.search import Search
from ..regions.pattern import NetworkPattern
from ..regions.products import products
from .body import Body
from .match import LoopMatch
from .program import BodyProgram, NoLoop
from .repeats import repeats
from .totals import RunningTotal, running_totals
from .turns import turns_of

# With fewer layers in all, a region takes the unrolled loop whole, and what is around it too.
_FEWEST_LAYERS = 9
_FEWEST_UNTIED_LAYERS = 33  # whose weights have to be copied into stacks


def find_loops(pattern: NetworkPattern, search: Search) -> Iterator[LoopMatch]:
    free = (term for term in search.terms.all if term.matrix_product and term.live and term not in search.claimed)
    terms = [term for term in free if any(x.columns and x.summed and not x.networks for x in products(term)[:1])]
    if len(layers := {term.node for term in terms}) < _FEWEST_LAYERS:
        return
    wide = {term.node for term in terms if not is_narrow_layer(term)}
    totals, tried = list(running_totals(search, layers)), set[fx.Node]()
    for repeat in (x for x in repeats(search, layers, totals) if tried.isdisjoint(x.calls[x.period : -x.period])):
        miss = None
        for turns in (x for x in turns_of(repeat, layers) if tried.isdisjoint(x.places)):
            own, body = [x for x in turns.places if x in layers], Body(search.trace, turns)
            is_tied, is_deep = _is_tied(body, layers), len(own) >= _FEWEST_UNTIED_LAYERS and wide.isdisjoint(own)
            is_loop = (is_tied or is_deep) if body.carries else (is_tied and not _are_tangents(search, own))
            if len(own) < _FEWEST_LAYERS or not is_loop:
                continue
            try:
                match = _match(pattern, search, body, totals)
            except NoLoop as error:
                # Nobody expects a stack of blocks, or calls that hand nothing on, to be one loop.
                if is_tied and body.carries and not miss:
                    miss = own[0], f"a loop of {turns.count} turns is not fused as one, since {error}"
                continue
            yield match
            tried.update(turns.places)
            break
        else:
            if miss:
                tried.update(repeat.calls)
                search.miss(pattern.family, *miss)


def _are_tangents(search: Search, layers: Sequence[fx.Node]) -> bool:
    """Whether they belong to one derivative. A region takes those with the layers that they differentiate."""
    spans = set(map(search.trace.spans.get, layers))
    return len(spans) == 1 and None not in spans


def _is_tied(body: Body, layers: Set[fx.Node]) -> bool:
    """Whether some layer has the same weight in all turns."""
    calls = (x for x in body.calls if body.series[x][0] in layers)
    return any(body.is_steady(y) for x in calls for y in x.all_input_nodes)


def _match(pattern: NetworkPattern, search: Search, body: Body, totals: list[RunningTotal]) -> LoopMatch:
    """With all that follows the carries in a turn, or else without."""
    for followers in (True, False):
        match = LoopMatch(pattern, search, BodyProgram(pattern, body, followers), totals)
        if obstacle := search.schedule.obstacle(match.after, match.before):
            name = describe(obstacle) if obstacle in search.schedule.position else "another match"
            reason = f"it needs {name}, which cannot run until one of its turns has"
        elif not search.claimed.isdisjoint(match.claims):
            reason = "another match takes a part of each turn"
        elif not (reason := pattern.check(match.region) or ""):
            return match
    raise NoLoop(reason)
