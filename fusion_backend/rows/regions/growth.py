"""Grows a region forward from its start, a layer at a time, with the pointwise code that follows each."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Set
from itertools import islice
from typing import NamedTuple

from torch import fx

from ...expression.expression import MAX_EXPRESSION
from ...expression.functions import ROUNDINGS
from ...graph import sizes
from ...index.axes import Axes, extent
from ...index.integers import function_of
from ...index.steps import is_unsteady, repeatable_after_break, takes_cell
from ...index.terms import Indexed, Term
from ...index.uses import after, between, outside_use
from ...match.search import Search
from ..columns import WIDEST
from ..ops import LAZY
from . import rules
from .across import add_index_reduce, with_reductions
from .builder import Outside, RegionBuilder, Scope
from .ends import Ends
from .operands import JOINS, RULES, operands_of
from .pattern import NetworkPattern
from .products import Product, in_memory_order, products, with_axes
from .queue import Queue
from .seeds import seeds_by_span
from .sums import add_sums, is_wide
from .tables import lookup_of
from .weights import Weights

# Gives the reason why a region is refused, or None.
Check = Callable[[RegionBuilder], str | None]
_Way = Callable[[RegionBuilder], None]  # to add a term

# What may lie between a layer's result and the next layer's product.
_ON_THE_WAY = (*JOINS, "mul", *ROUNDINGS.values())


def accept(builder: RegionBuilder) -> None:
    """The check that refuses nothing."""


class Attempt(NamedTuple):
    """A region after one more layer, and the terms that could start the next. Or no region, and the reason, if any."""

    builder: RegionBuilder | None
    anchors: list[Term]
    refusal: str
    is_refused: bool = False  # by the check


class Growth:
    """It only takes `free` terms. Its methods leave the regions that they are given as they are."""

    reads_tables = True

    def __init__(
        self, pattern: NetworkPattern, search: Search, free: set[Term], carried: Set[Term] = frozenset()
    ) -> None:
        """The `carried` terms follow from a loop's state."""
        self._trace, self.free = search.trace, free
        self.weights = Weights(search.trace)
        self.products = functools.cache(
            lambda term: self.weights.likely([x for x in products(term) if pattern.ensembles or not x.networks])
        )
        # The graph may find a position's cell in another spelling, or after a break, so PyTorch computes positions.
        early = free - carried - after(search.terms, self._is_product)
        positions = {term for term in early if is_unsteady(term, takes_cell)}
        self.free -= positions
        if search.trace.ends_in_break:
            self.free -= repeatable_after_break(search.terms)
        self.ends = Ends(search.terms, self.free, self._is_product)
        self._seeds = seeds_by_span(search.trace, search.terms, self._is_product)
        self.moves_columns = set(pattern.ops) >= LAZY  # whether the regions that it grows from now on may
        wanted = self.ends.before_samples | self.ends.before_losses
        lookups = functools.partial(lookup_of, search=search) if self.reads_tables else lambda term: None
        self.inlined: set[Term] = set()
        self._scope = Scope(
            search.schedule,
            self.free,
            wanted,
            pattern.ops,
            self._is_product,
            search.hidden,
            lookups,
            self.inlined,
            positions,
        )

    def from_product(self, product: Product, check: Check = accept, limit: int = MAX_EXPRESSION) -> Attempt:
        """A region of one layer, with up to `limit` pointwise terms."""
        start = min((term.node for term in product.inner), key=self._scope.schedule.position.__getitem__)
        builder = RegionBuilder(
            self._scope, start, product.x.term.holders[0].meta.device, product.rows, product.networks
        )
        siblings = self._siblings(product)
        siblings += (twins := self._twins(product))
        builder.seeds.update(twins)
        builder.slot.narrow([], [term.node for term in siblings])  # or the first map would read them from outside
        attempt = self._extended(builder, self._with_products([product]), check, limit)
        return attempt._replace(anchors=attempt.anchors + siblings)

    def from_pointwise(self, term: Term) -> Iterator[Attempt]:
        """Regions that start with pointwise code, one for each choice of the axes that are their rows."""
        for x, rows, columns in _splits(term):
            builder = RegionBuilder(self._scope, term.node, self._trace.meta[term.node].device, rows)
            root = functools.partial(rules.add_root, x=x, rows=rows, columns=columns)
            yield self._extended(builder, [root], accept)

    def from_reduction(self, term: Term) -> RegionBuilder | None:
        """The region of an "index_reduce", with the code on inputs that leads to it."""
        y = with_axes(term)
        builder = RegionBuilder(self._scope, term.node, self._trace.meta[term.node].device, operands_of(y)[1].axes)
        builder.widest = WIDEST if self.moves_columns else 0
        with contextlib.suppress(Outside):
            add_index_reduce(builder, y)
            return builder
        return None

    def grown(self, start: Attempt, check: Check, layers: float = math.inf) -> tuple[RegionBuilder, dict[Term, str]]:
        """The region with up to so many layers, and the reason for each that was refused."""
        builder, queue, refusals = start.builder, Queue(start.anchors), {}
        assert builder is not None
        for term in queue:
            if term not in builder.members and builder.layers < layers:
                ways = self._with_products([x for x in self.products(term) if x.has_static_widths])
                ways += [functools.partial(rules.add_inner_product, product=x) for x in self.products(term)]
                if not self.products(term):
                    ways = [functools.partial(rules.add_anchor, term=term)]
                elif term.node in self._trace.spans and not term.matrix_product:  # as the derivative of a broadcast
                    ways.append(functools.partial(rules.add_term, term=term))
                if (attempt := self._extended(builder, ways, check)).builder:
                    builder = attempt.builder
                    queue.extend(attempt.anchors)
                elif attempt.refusal:
                    refusals[term] = builder.reasons[term] = attempt.refusal
                    builder.is_cut |= attempt.is_refused
        return builder, refusals

    def endings(self, builder: RegionBuilder) -> list[RegionBuilder]:
        """The region with its sums and its reductions across the rows, and then with fewer of those."""
        summed = self._with_sums(builder)
        reduced = with_reductions(summed, self.ends.late) if self.moves_columns else summed
        return list(dict.fromkeys((reduced, summed, builder)))

    def _with_sums(self, builder: RegionBuilder) -> RegionBuilder:
        """With a loss or a sample, it takes all its sums, and the other losses over the same rows.

        So does a wide layer, whose result then need not be stored. Any other takes its sums only if they end in
        scalars. Inductor adds up several vectors in one launch, such as the log-determinants of a flow's layers.
        """
        larger, has_end = builder, any(map(self._is_end, builder.members))
        for term in self._first_of_losses(builder.start) if has_end and not builder.ensemble else ():
            if term not in larger.members and term not in larger.passed:
                larger = self._with_loss(larger, term)
        add_sums(larger := larger.copy(), self.ends.sums | self.ends.folds)
        if has_end or any(is_wide(member.value) for member in builder.members.values()):
            return larger
        vectors = (term for term, member in larger.members.items() if len(member.value.shape) == 1)
        inside = larger.members.keys() | larger.passed
        return builder if any(outside_use(term, inside) for term in vectors) else larger

    def _is_product(self, term: Term) -> bool:
        return bool(self.products(term))

    def _is_end(self, term: Term) -> bool:
        return term in self.ends.samples or not self.ends.losses.isdisjoint(term.users)

    def _first_of_losses(self, start: fx.Node) -> list[Term]:
        """The terms at which a loss's pointwise code begins, between this node and the next barrier."""
        position, stretch = self._scope.schedule.position, self._scope.schedule.stretch
        later = (term for term in self.ends.before_losses & self.free if position[term.node] >= position[start])
        code = {term for term in later if term.stretch == stretch[start]}
        first = (term for term in code if code.isdisjoint(x.term for x in term.operands))
        return sorted(first, key=lambda term: term.serial)

    def _with_loss(self, builder: RegionBuilder, term: Term) -> RegionBuilder:
        for x, rows, columns in _splits(term):
            if sizes.equal(extent(rows), builder.sizes[0]):
                root = functools.partial(rules.add_root, x=x, rows=rows, columns=columns)
                larger = self._extended(builder, [root], accept).builder
                if larger and any(map(self._is_end, larger.members.keys() - builder.members.keys())):
                    return larger
        return builder

    def _siblings(self, product: Product) -> list[Term]:
        """The later products of the same input, or of other code on what that is computed from."""
        inputs, first = {product.x.term}, product.output.term
        if self.moves_columns and product.rows:

            def is_code(term: Term) -> bool:
                return term in self.free and self._has_rule(term) and not self.products(term)

            def has_rows(term: Term) -> bool:
                return any(sizes.equal(size, product.rows[0].size) for size in term.sizes)

            pending = list(inputs)
            for term in filter(is_code, pending):
                pending += (found := {x.term for x in term.operands if has_rows(x.term)} - inputs)
                inputs |= found
            inputs |= {x for term in inputs for x in term.users if is_code(x) and len(x.operands) == 1}
        near = {each for x in inputs for user in x.users for each in (user, *user.users)}
        later = sorted((x for x in near if x in self.free and x.serial > first.serial), key=lambda x: x.serial)
        return [each for each in later if any(other.x.term in inputs for other in self.products(each)[:1])]

    def _twins(self, product: Product) -> list[Term]:
        """The later uses of the same layer on as many rows of other inputs, as in a siamese network."""

        def is_twin(term: Term) -> bool:
            is_later = term.serial > product.output.term.serial and term.stretch == product.output.term.stretch
            uses = (x for x in self.products(term)[:1] if x.weight.term is product.weight.term)
            alike = (x for x in uses if sizes.equal(extent(x.rows), extent(product.rows)))
            return is_later and any(not any(map(self._is_product, between([x.x.term], set()))) for x in alike)

        near = {x for user in product.weight.term.users for x in user.users if x in self.free}
        plain = [x for x in near if self._trace.spans.keys().isdisjoint([x.node, product.output.term.node])]
        return sorted(filter(is_twin, plain), key=lambda x: x.serial) if self.moves_columns else []

    def _with_products(self, choices: list[Product]) -> list[_Way]:
        """A `cat` that is refused in pieces may be taken whole."""
        return [
            functools.partial(rules.add_product, product=product, in_place=in_place)
            for product in choices
            for in_place in ((True, False) if rules.is_joined(product.x) else (True,))
        ]

    def _extended(self, builder: RegionBuilder, ways: list[_Way], check: Check, limit: int = MAX_EXPRESSION) -> Attempt:
        """With the first of the ways to go on that `check` accepts."""
        reason, is_refused = "", False
        for widest in (WIDEST, 0) if self.moves_columns else (0,):
            for add in ways:
                larger = builder.copy()
                larger.widest = widest
                try:
                    add(larger)
                except Outside as error:
                    reason = reason or str(error)
                    continue
                seeds = self._note_seeds(larger, len(builder.members))
                anchors = self._add_following(larger, len(builder.members), limit) + seeds
                larger.layers += 1
                if (refusal := check(larger)) is None:
                    return Attempt(larger, anchors, "")
                reason, is_refused = refusal, True
            # A layer that is too much for this region starts another, and takes what follows it along.
            if builder.moves_columns and is_refused:
                break
        return Attempt(None, [], reason, is_refused)

    def _note_seeds(self, builder: RegionBuilder, known: int) -> list[Term]:
        """The products that the tangents and cotangents of the members after the first `known` may start with."""
        found = []
        for member in islice(builder.members, known, None):
            for term in self._seeds.get(self._trace.spans.get(member.node), ()):
                rows = (extent(x.rows[len(x.networks) :]) for x in self.products(term)[:1])
                is_new = term.serial > member.serial and term in self.free and term not in builder.seeds
                if is_new and any(sizes.equal(n, builder.sizes[0]) for n in rows):
                    builder.seeds.add(term)
                    builder.slot.narrow([], [term.node])  # or a map would read it from outside
                    found.append(term)
        return found

    def _add_following(self, builder: RegionBuilder, known: int, limit: int) -> list[Term]:
        """Adds up to `limit` terms that follow the members after the first `known`. Gives what could start a layer."""
        queue, anchors = Queue(), []

        def queue_users_of_new_members() -> None:
            nonlocal known
            queue.extend(user for term in islice(builder.members, known, None) for user in term.users)
            known = len(builder.members)

        queue_users_of_new_members()
        for term in queue:
            if term not in self.free or term in builder.members or term in self.ends.late:
                continue
            if self.products(term) or rules.is_anchor(builder, term):
                anchors.append(term)
                continue
            try:
                if term.op == "reshape" or (limit and self._has_rule(term)):
                    rules.add_term(builder, term)
                    limit -= term.op != "reshape"
            except Outside as error:
                builder.reasons[term] = str(error)
            queue_users_of_new_members()
            if term not in builder.members and term.op in _ON_THE_WAY:
                queue.extend(term.users)
            if term not in builder.members and rules.is_map_of_join(term):
                anchors.append(term)
        return anchors

    def _has_rule(self, term: Term) -> bool:
        return term.op in RULES or (bool(function_of(term)) and not self._is_factor(term))

    def _is_factor(self, term: Term) -> bool:
        """Whether the term is only the multiplication in a layer or in a norm, and so not worth storing."""
        square = len({x.term for x in term.operands}) == 1
        users = [user for user in term.users if user.live]
        summed = (x.op == "sum" and x not in self.ends.sums and (square or self.products(x)) for x in users)
        return term.op == "mul" and not term.readers and all(summed)


def _splits(term: Term) -> Iterator[tuple[Indexed, Axes, Axes]]:
    """The ways to call the outer axes the rows and the inner ones the columns, which need static sizes."""
    x = with_axes(term)
    axes = in_memory_order(x)
    for split in range(len(axes) + 1 if axes and term.dtype.is_floating_point else 0):
        if not sizes.symbols(axis.size for axis in axes[split:]):
            yield x, axes[:split], axes[split:]
