"""Searches a graph for networks. Each grows forward from the first product that no earlier one has taken."""

import math
from collections.abc import Callable, Iterator, Set

from torch import fx

from ..expression.functions import FUNCTIONS, ROUNDINGS
from ..graph import sizes
from ..graph.effects import Schedule, written_arguments
from ..graph.naming import describe, source_of
from ..graph.trace import Trace
from ..index.dropout import ATTENTION, probability
from ..index.terms import Term, Terms
from ..match.formulas.unify import MAX_EXPRESSION
from ..report import Miss
from .draft import Draft
from .match import NetworkSite
from .pattern import NetworkPattern
from .products import Fit, fits
from .sources import Pointwise, new_reads
from .term_queue import Queue

# The number of layers over which the two factors of a seed are compared as its stream.
_LOOKAHEAD = 3
# A seed that is refused with all the pointwise code that follows it may be taken with less.
_EXPRESSION_LIMITS = (MAX_EXPRESSION, 32, 8, 4, 2, 1, 0)
# What may lie between a layer's result and the next layer's product.
_ON_THE_WAY = ("cat", "stack", "mul", *ROUNDINGS.values())


class NetworkMatcher:
    """Finds the networks of one pattern among the `free` terms."""

    def __init__(
        self, pattern: NetworkPattern, trace: Trace, terms: Terms, schedule: Schedule, free: Set[Term]
    ) -> None:
        self.misses: dict[fx.Node, Miss] = {}
        self.taken: list[NetworkSite] = []  # whose terms no later pattern gets
        self._pattern, self._trace, self._terms, self._schedule = pattern, trace, terms, schedule
        self._free = set(free)
        self._fits: dict[Term, list[Fit]] = {}
        self._cuts: dict[Term, str] = {}  # why `check` kept a product out of the network that feeds it

    def sites(self, veto: Callable[[NetworkSite], str]) -> Iterator[tuple[NetworkSite, str]]:
        """If a site is to be rewritten, it has to enter the schedule before the next one is asked for."""
        computed: dict[fx.Node, Term] = {}
        for term in [term for term in self._terms.all if term in self._free]:
            if term in self._free and self._fits_at(term) and (site := self._match_at(term)):
                self._free -= site.claims
                computed |= {holder.node: member for member in site.claims for holder in member.holders}
                self.taken.append(site)
                yield site, veto(site)
        self._explain_ends(computed)

    def _fits_at(self, term: Term) -> list[Fit]:
        if term not in self._fits:
            self._fits[term] = fits(self._terms, self._pattern.formula, term)
        return self._fits[term]

    def _miss(self, node: fx.Node, reason: str) -> None:
        self.misses.setdefault(node, Miss(self._pattern.family, source_of(node), reason))

    def _match_at(self, seed: Term) -> NetworkSite | None:
        choices = _steady(self._fits_at(seed))
        if not choices:
            self._miss(seed.node, "its widths change from call to call")
            return None
        fit = max(choices, key=self._promise) if len(choices) > 1 else choices[0]
        empty, reason = self._empty(fit), ""
        for limit in _EXPRESSION_LIMITS:
            draft, products, refusal = self._extended(empty, [fit], limit)
            if draft:
                if cut := self._cuts.get(seed):
                    self._miss(seed.node, f"it is not fused with the layers before it, since then {cut}")
                return self._completed(draft, products)
            reason = reason or refusal
        if reason:
            self._miss(seed.node, reason)
        return None

    def _empty(self, fit: Fit) -> Draft:
        draft = Draft.empty(self._pattern.formula, self._schedule, fit)
        # Or the first layer's expression would read their results from outside.
        draft.slot.narrow([], [term.node for term in self._siblings(fit.output.term)])
        return draft

    def _siblings(self, product: Term) -> list[Term]:
        """The later layers on the same input."""
        stream = self._fits_at(product)[0].stream.term
        near = dict.fromkeys(term for user in stream.users for term in (user, *user.users))
        later = (term for term in near if term in self._free and term.serial > product.serial)
        return [term for term in later if any(fit.stream.term is stream for fit in self._fits_at(term)[:1])]

    def _completed(self, draft: Draft, products: list[Term]) -> NetworkSite:
        siblings = self._siblings(draft.layers[0].term)
        draft, cuts = self._grown(draft, [*products, *siblings])
        self._cuts |= {term: reason for term, reason in cuts.items() if term not in siblings}
        return NetworkSite(self._pattern, draft, self._trace)

    def _promise(self, fit: Fit) -> tuple[int, int]:
        """Ranks a choice of stream by the layers that follow, then by whether the biases run along the columns."""
        draft = self._empty(fit)
        if not draft.add_layer(fit, in_place=True):
            return 0, 0
        products = self._add_expression(draft, MAX_EXPRESSION)
        sources = [member.source for member in draft.members.values() if isinstance(member.source, Pointwise)]
        reads = [x for source in sources for x in new_reads(source)]
        biases = sum(x.along_columns - x.along_rows for x in reads)
        return len(self._grown(draft, products, _LOOKAHEAD)[0].layers), biases

    def _grown(self, draft: Draft, products: list[Term], layers: float = math.inf) -> tuple[Draft, dict[Term, str]]:
        """The draft with up to so many layers, and the reason for each that `check` refused."""
        queue, cuts = Queue(products), {}
        for term in queue:
            if term not in draft.members and len(draft.layers) < layers:
                if term.op == "layer_norm":
                    larger, products, refusal = self._with_norm(draft, term)
                else:
                    larger, products, refusal = self._extended(draft, _steady(self._fits_at(term)), MAX_EXPRESSION)
                if larger:
                    draft = larger
                    queue.extend(products)
                elif refusal:
                    cuts[term] = refusal
        return draft, cuts

    def _extended(self, draft: Draft, choices: list[Fit], limit: int) -> tuple[Draft | None, list[Term], str]:
        """A copy with one more layer, and the products that this feeds. Or None, and the reason that `check` gave."""
        reason = ""
        for fit in choices:
            for in_place in (True, False):
                larger = draft.copy()
                if not larger.add_layer(fit, in_place):
                    continue
                products = self._add_expression(larger, limit)
                site = NetworkSite(self._pattern, larger, self._trace)
                if larger.layers[-1] not in site.products:
                    break
                refusal = self._pattern.check(site.network)
                if refusal is None:
                    return larger, products, ""
                reason = reason or refusal
                if len(larger.layers[-1].stream) == 1:
                    break
        return None, [], reason

    def _with_norm(self, draft: Draft, term: Term) -> tuple[Draft | None, list[Term], str]:
        """Like `_extended`."""
        larger = draft.copy()
        if not larger.add_norm(term):
            return None, [], ""
        products = self._add_expression(larger, MAX_EXPRESSION)
        refusal = self._pattern.check(NetworkSite(self._pattern, larger, self._trace).network)
        return (None, [], refusal) if refusal else (larger, products, "")

    def _add_expression(self, draft: Draft, limit: int) -> list[Term]:
        """Gives the last layer up to `limit` pointwise terms that follow it. Returns the products that it feeds."""
        queue, products = Queue(self._next_to(draft, draft.layers[-1].term)), []
        for term in queue:
            if term not in self._free or term in draft.members:
                continue
            if self._fits_at(term) or (term.op == "layer_norm" and self._pattern.norms):
                products.append(term)
            elif term.op == "reshape":
                if term.operands[0].term in draft.members and draft.add_reshape(term):
                    queue.extend(term.users)
            elif term.op == "drop" and not self._pattern.dropout:
                continue
            elif term.op in FUNCTIONS and limit and not self._is_factor(term) and draft.add_pointwise(term):
                limit -= 1
                queue.extend(self._next_to(draft, term))
            elif term.op in _ON_THE_WAY:
                queue.extend(term.users)
        return products

    def _next_to(self, draft: Draft, term: Term) -> list[Term]:
        """What may join the draft now that it has this term."""
        return term.users

    def _is_factor(self, term: Term) -> bool:
        """Whether the term is only the multiplication in a layer or in a sum of squares, and so not worth storing."""
        square = len({x.term for x in term.operands}) == 1
        summed = (user.op == "sum" and (square or self._fits_at(user)) for user in term.users if user.live)
        return term.op == "mul" and not term.readers and all(summed)

    def _eager_dropout(self, term: Term) -> fx.Node | None:
        dropouts = (node for node in term.readers if node.target is not ATTENTION and probability(node))
        return next((node for node in dropouts if node not in self._trace.pure), None)

    def _explain_ends(self, computed: dict[fx.Node, Term]) -> None:
        """Says where code that a network could have taken follows it, and what is in the way."""
        members = set(computed.values())
        for term in self._terms.all:
            if term.op == "unknown" and term.live and any(x.term in members for x in term.operands):
                self._miss(term.node, f"{describe(term.node)} follows a layer, and there is no CUDA code for it")
            elif term in members and self._pattern.dropout and (node := self._eager_dropout(term)):
                cause = "it works in place" if written_arguments(node) else "fallback_random asks for eager's numbers"
                self._miss(node, f"{describe(node)} is not fused with the layer before it, since {cause}")
            elif term.op == "leaf" and term.node in computed and any(x.live and x.pointwise for x in term.users):
                holder = term.holders[0]
                barriers = self._schedule.barriers[computed.pop(term.node).region : term.region]
                writes, _ = self._schedule.writes_around(holder.meta.storage, holder.version)
                if barriers:
                    cause = f"{describe(barriers[0])} may change tensors or modes"
                elif writes:
                    cause = f"{describe(writes[0])} writes in place to a tensor that is visible elsewhere"
                else:
                    cause = f"a hook needs the whole gradient of {describe(term.node)}"
                self._miss(term.users[0].node, f"it is not fused with the layer before it, since {cause}")


def _steady(choices: list[Fit]) -> list[Fit]:
    """Those with static widths. One that varies is likely a batch size, and each value would need a kernel."""
    return [fit for fit in choices if not sizes.symbols(axis.size for axis in fit.columns + fit.summed)]
