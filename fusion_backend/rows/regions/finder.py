"""Searches a graph for regions. Each grows from the first product, or the first sample or loss, that is still free."""

import copy
import functools
from collections.abc import Iterator, Set

from ...expression.expression import MAX_EXPRESSION
from ...graph import sizes
from ...index.element import is_convolution
from ...index.terms import Term
from ...index.uses import outside_use
from ...match.search import Search
from ...torch_private import is_state
from .builder import RegionBuilder
from .explain import explain_ends
from .growth import Attempt, Check, Growth, accept
from .match import RegionMatch
from .pattern import NetworkPattern
from .products import Product

_LOOKAHEAD = 3  # the layers over which the two factors of a first product are compared as the one with the rows
_MOST_LAYERS = 32  # that are added before the pattern is asked
_EXPRESSION_LIMITS = (MAX_EXPRESSION, 32, 8, 4, 2, 1, 0)  # a first layer may be taken with less pointwise code
_LONG_SIDE = 64  # of the rows or the columns, beyond which a kernel gains nothing


def find_regions(pattern: NetworkPattern, search: Search) -> list[RegionMatch]:
    matches = [match for match in _find(pattern, search, search.free_terms()) if not _is_lone_convolution(match)]
    explain_ends(pattern, search, matches)
    return matches


def _is_lone_convolution(match: RegionMatch) -> bool:
    """A region would change the layout of its input and of its result, and spare nothing in between."""
    return len(match.region.program.find("matmul")) == 1 and any(map(is_convolution, match.inner))


def layers_of(match: RegionMatch, search: Search) -> list[RegionMatch]:
    """The regions that are left of one that moves columns, if that work goes to Inductor."""
    aside = copy.copy(search)
    aside.declines, aside.misses = functools.cache(lambda _: ""), {}
    return _find(match.pattern, aside, match.inner, only_layers=True)


def _find(pattern: NetworkPattern, search: Search, free: Set[Term], only_layers: bool = False) -> list[RegionMatch]:
    """It starts again without the terms that a region turns out to need from PyTorch."""
    growth = Growth(pattern, search, set(free))
    growth.moves_columns &= not only_layers
    found = list(_Finder(pattern, search, growth).matches(need_layers=only_layers))
    read = {term for match in found for term in match.should_read(search.respellings) if term in free}
    return _find(pattern, search, free - read, only_layers) if read else found


class _Finder:
    def __init__(self, pattern: NetworkPattern, search: Search, growth: Growth) -> None:
        self._pattern, self._search, self._growth = pattern, search, growth
        self._match = functools.cache(lambda builder: RegionMatch(pattern, builder, search))
        self._cuts: dict[Term, str] = {}  # why a product was kept out of the region that feeds it
        self._refusal = "", ""  # the family and the reason of the first refusal since the last start
        self._left: set[Term] = set()  # to Inductor, around layers that are better fused alone

    def matches(self, need_layers: bool = False) -> Iterator[RegionMatch]:
        """Code without layers starts a region only if none that has layers takes it. A sample does anyway."""
        growth, ends, tried = self._growth, self._growth.ends, set[Term]()
        by_index = {term for term in growth.free if term.op == "index_reduce"}
        for starts in [set()] if need_layers else (ends.before_samples, ends.before_losses | ends.running | by_index):
            for term in (term for term in self._search.terms.all if term in growth.free and term not in tried):
                self._refusal = "", ""
                if growth.products(term):
                    tried.add(term)
                    if not all(map(growth.weights.is_statistic, growth.products(term))):
                        yield from self._from_product(term)
                elif term in starts and (match := self._without_layers(term)):
                    tried |= match.claims
                    yield match
                    if not self._search.declines(match):
                        self._occupy(match)
            growth.free -= self._left

    def _without_layers(self, term: Term) -> RegionMatch | None:
        """A reduction by index needs rows that are looked up, or there would be nothing to fuse it with."""
        if term.op != "index_reduce":
            return self._from_pointwise(term)
        match = self._match(builder) if (builder := self._growth.from_reduction(term)) else None
        return match if match and match.region.program.find("lookup") and not self._refusal_of(match) else None

    def _from_product(self, term: Term) -> Iterator[RegionMatch]:
        """A region that reaches a sum or a sample is offered whole first, since a pattern may allow it more."""
        if not (choices := [x for x in self._growth.products(term) if x.has_static_widths]):
            return self._search.miss(self._pattern.family, term.node, "its widths change from call to call")
        product = max(choices, key=self._promise) if len(choices) > 1 else choices[0]
        growth, may_move = self._growth, self._growth.moves_columns
        whole, match = self._first_choice(product)
        if match and match.moves_columns and self._search.declines(match):
            yield match
            growth.moves_columns, declined = False, match
            whole, match = self._first_choice(product)
            if match and not self._search.declines(match):
                self._left |= declined.inner
        if match:
            yield match
        if whole and self._search.declines(whole):
            growth.moves_columns = False
            is_slower = not self._search.excludes(whole.family)
            match = self._layer_by_layer(product, self._while_faster() if is_slower else self._check)
            # One with the same terms may still be faster, as when it reads a `cat` whole.
            if match and not (whole.claims == match.claims and self._search.declines(match)):
                yield match
        growth.moves_columns = may_move
        if match and not (whole and self._search.declines(match)):  # or a later layer may start a smaller one
            self._occupy(match)
            if cut := self._cuts.get(term):
                reason = f"it is not fused with the layers before it, since then {cut}"
                self._search.miss(match.family, term.node, reason)

    def _first_choice(self, product: Product) -> tuple[RegionMatch | None, RegionMatch | None]:
        """The whole region, if there is one. And then that again, or else the largest that the pattern takes."""
        start = self._growth.from_product(product) if product.output.term in self._growth.ends.near else None
        whole = self._grow_then_check(start) if start and start.builder else None
        return whole, whole or self._layer_by_layer(product, self._check)

    def _layer_by_layer(self, product: Product, check: Check) -> RegionMatch | None:
        self._refusal = "", ""
        starts = (self._growth.from_product(product, check, limit) for limit in _EXPRESSION_LIMITS)
        start = next((x for x in starts if x.builder), None)
        if not (match := start and self._grow_checking(start, check)):
            self._report_refusal(product.output.term)
        return match

    def _from_pointwise(self, term: Term) -> RegionMatch | None:
        """The largest region, in any choice of its rows, that has a sample, the sum of a loss or a running total."""
        ends, found = self._growth.ends, []
        for start in (x for x in self._growth.from_pointwise(term) if x.builder):
            match = self._grow_then_check(start) or self._grow_checking(start, self._check)
            if match and not all(map(match.inner.isdisjoint, (ends.samples, ends.losses, ends.running))):
                found.append(match)
        if not found:
            self._report_refusal(term)
        return max(found, key=_merit, default=None)

    def _grow_then_check(self, start: Attempt) -> RegionMatch | None:
        """All that the start can grow into, if the pattern takes that."""
        match = self._match(self._growth.endings(self._growth.grown(start, accept, _MOST_LAYERS)[0])[0])
        return match if match.replaced and not self._refusal_of(match) else None

    def _grow_checking(self, start: Attempt, check: Check) -> RegionMatch | None:
        """The start with each layer that `check` accepts, and then with the sums."""
        builder, refusals = self._growth.grown(start, check)
        builder = builder.copy()  # whose match is not one from before the refusals
        assert start.builder is not None
        self._cuts |= {term: reason for term, reason in refusals.items() if not self._is_beside(term, start.builder)}
        accepted = (x for x in self._growth.endings(builder) if not check(x))
        return next((match for match in map(self._match, accepted) if match.replaced), None)

    def _while_faster(self) -> Check:
        """A check that also refuses what would make a region slower than Inductor, once it is faster."""
        is_faster = False

        def check(builder: RegionBuilder) -> str | None:
            nonlocal is_faster
            if (reason := self._check(builder)) or not self._match(builder).replaced:
                return reason
            if (reason := self._search.declines(self._match(builder))) and is_faster:
                return reason
            is_faster = not reason
            return None

        return check

    def _is_beside(self, term: Term, first: RegionBuilder) -> bool:
        """Whether it is a product of the region's own input."""
        return any(x.x.term is read.x.term for x in self._growth.products(term) for read in first.reads.values())

    def _check(self, builder: RegionBuilder) -> str | None:
        """What would make a region one of an unwanted subfamily stays outside it."""
        match = self._match(builder)
        if not match.replaced:
            return None
        is_other = match.family != self._pattern.family
        return self._refusal_of(match) or (self._search.excludes(match.family) if is_other else None) or None

    def _refusal_of(self, match: RegionMatch) -> str | None:
        if (reason := self._pattern.check(match.region)) and not self._refusal[1]:
            self._refusal = match.family, reason
        return reason

    def _report_refusal(self, term: Term) -> None:
        family, reason = self._refusal
        if reason:
            self._search.miss(family, term.node, reason)

    def _promise(self, product: Product) -> tuple[int, ...]:
        """Ranks a choice of the rows by the layers that follow, by whether the weight is the model's own, and then by
        whether the biases run along the columns.
        """
        start = self._growth.from_product(product)
        if start.builder is None:
            return ()
        program, has_rows = self._match(start.builder).region.program, bool(product.rows)
        operands = {x for each in program.find("map") for x in each.operands}.intersection(program.inputs)
        biases = sum((x.width > 1) - (has_rows and x.has_rows) for x in operands)
        is_weight = product.weight.term.op == "leaf" and is_state(product.weight.term.node)
        return self._growth.grown(start, self._check, _LOOKAHEAD)[0].layers, is_weight, biases

    def _occupy(self, match: RegionMatch) -> None:
        """Takes the match's terms from later ones, with those that only it needs."""
        free = self._growth.free
        free -= match.claims
        free -= {term for term in match.inner if not outside_use(term, match.inner)}
        self._growth.inlined |= match.inside & free
        self._match.cache_clear()


def _merit(match: RegionMatch) -> tuple[int, int]:
    sides = match.region.rows, match.region.program.find("map")[0].result.width
    rows, columns = (min(sizes.size_hint(side), _LONG_SIDE) for side in sides)
    return len(match.inner), rows * columns
