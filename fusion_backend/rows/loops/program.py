"""Makes a row program of a loop's body. Unlike a region that grows, it has to take all that the carries need."""

import contextlib
import functools
from collections.abc import Collection, Iterator

import torch
from torch import fx

from ...expression.expression import constant
from ...graph import sizes
from ...graph.naming import describe
from ...index.axes import Axes, Axis, extent
from ...index.integers import function_of
from ...index.steps import rounded_twice
from ...index.terms import Indexed, Term
from ...index.uses import after, between, computed_twice
from ...match.search import Search
from ..columns import WIDEST
from ..ir import Value
from ..regions import rules
from ..regions.builder import MIXES_ROWS, Member, Outside, RegionBuilder, width_of
from ..regions.growth import Growth
from ..regions.operands import RULES, as_matrix
from ..regions.pattern import NetworkPattern
from ..regions.products import Product
from ..regions.sums import add_sums
from ..scan import Carry
from .body import Body


class NoLoop(Exception):
    """The message is a reason for the report."""


class BodyProgram(Growth):
    """`builder` has the body's code. Without `followers`, it has only that which leads to a carry."""

    reads_tables = False

    def __init__(self, pattern: NetworkPattern, body: Body, followers: bool) -> None:
        self._search = Search(body.trace, lambda match: "", lambda family: "", thorough=False)
        self.body, self._terms, self._followers = body, self._search.terms, followers
        self._carried = self._depending_on(body.carries)
        super().__init__(pattern, self._search, self._search.free_terms(), self._carried)
        self._reasons: list[str] = []
        self.carries: dict[fx.Node, Carry] = {}
        self.free -= self._should_read()
        recurrent = self._first_recurrent_layer()
        if (layer := recurrent or self._first_layer()) is None:
            raise NoLoop("no layer works on what it carries")
        self._rows, self._device = extent(layer.rows), layer.x.term.holders[0].meta.device
        # A carry that the program cannot compute stays in the graph, and so does what needs it.
        wanted = [x for x in body.carries if x in self._terms.leaves and self._can_carry(x)]
        while (wanted or not recurrent) and self._build(wanted) != wanted:
            wanted = list(self.carries)
        if recurrent and not (wanted and self._carries_a_layer()):
            raise NoLoop(next(iter(self._reasons), "no layer works on the rows that it carries"))
        if not recurrent and not self._has_all_layers():
            raise NoLoop("no layer works on what it carries, and it cannot take all the others")

    def value_of(self, node: fx.Node) -> Value | None:
        """A result of floats with the elements of one of the calls in their order, if the program computes that."""
        value, meta = self._terms.computed.get(node), self.body.trace.tensor(node)
        if not (value and meta and meta.dtype.is_floating_point and self.computes(node)):
            return None
        if not (member := self.builder.members[value.term]).value.is_matrix:
            is_plain = len(value.axes) == len(sizes.real_dims(meta.shape)) <= 1 and member.value.dtype == meta.dtype
            return member.value if is_plain else None
        with contextlib.suppress(Outside):
            return self._result(self._matrix(node), meta.dtype)
        return None

    def computes(self, node: fx.Node) -> bool:
        value = self._terms.computed.get(node)
        return value is not None and value.term in self.builder.members

    @functools.cached_property
    def _layers(self) -> list[Product]:
        return [x for term in self._terms.all for x in self.products(term) if x.has_static_widths]

    def _first_recurrent_layer(self) -> Product | None:
        carried = self._carried
        return next((x for x in self._layers if x.x.term in carried and x.weight.term not in carried), None)

    def _first_layer(self) -> Product | None:
        """Of those with the same weight and another input in each turn."""
        steady = self.body.is_steady
        return next((x for x in self._layers if steady(x.weight.term.node) and not steady(x.x.term.node)), None)

    def _should_read(self) -> set[Term]:
        """The loop gives what follows from a carry. PyTorch may need the rest for one of the loop's inputs."""
        inside = {x for x in self.free if function_of(x) or x.op in RULES or self.products(x)}
        return rounded_twice(inside, computed_twice(inside, self._carried))

    def _depending_on(self, carries: Collection[fx.Node]) -> set[Term]:
        firsts = {x.term for node in self.body.following(carries) if (x := self._terms.leaves.get(node))}
        return after(self._terms, firsts.__contains__)

    def _split(self, node: fx.Node) -> tuple[Indexed, Axes, Axes]:
        """A tensor whose first dims are the rows, and whose others are the columns."""
        shape = self.body.trace.meta[node].shape
        by_dim = {dim: Axis(sizes.simplified(shape[dim])) for dim in sizes.real_dims(shape)}
        axes, value = tuple(by_dim.values()), self._terms.value(node)
        split = next((i for i in range(len(axes) + 1) if sizes.equal(extent(axes[:i]), self._rows)), None)
        if value is None or split is None:
            raise Outside("there is no CUDA code for it" if value is None else MIXES_ROWS)
        if not 0 < (width := width_of(axes[split:])) <= WIDEST:
            raise Outside(f"it has rows of {width} values, and a loop takes {WIDEST} at most")
        return value.relabelled(by_dim), axes[:split], axes[split:]

    def _matrix(self, node: fx.Node) -> Value:
        return as_matrix(self.builder, *self._split(node))

    def _can_carry(self, node: fx.Node) -> bool:
        with self._noting(node):
            if not ((dtype := self.body.trace.meta[node].dtype).is_floating_point or dtype == torch.bool):
                raise Outside("a loop carries only floats and masks")
            return bool(self._split(node))
        return False

    @contextlib.contextmanager
    def _noting(self, node: fx.Node) -> Iterator[None]:
        try:
            yield
        except Outside as error:
            if str(error) and node in self._essential:
                self._reasons.append(f"{describe(self.body.series[node][1])} is in the way: {error}")

    @functools.cached_property
    def _essential(self) -> set[fx.Node]:
        """The nodes on the way from a carry to a layer."""
        found = {term.node for term in self._terms.all if self.products(term)}
        pending = list(found)
        for node in pending:
            pending += (more := {*node.all_input_nodes, self.body.carries.get(node, node)} - found)
            found |= more
        return found & self.body.following(self.body.carries)

    def _build(self, carries: Collection[fx.Node]) -> list[fx.Node]:
        """Gives those of the carries that it has computed."""
        body, start = self.body, next(iter(self.body.trace.graph.nodes))
        builder = self.builder = RegionBuilder(self._scope, start, self._device, (Axis(self._rows),))
        builder.widest, builder.takes_any_layer = WIDEST, True
        self._result = functools.cache(builder.cast)

        self._search.hidden.clear()
        entering = {node: self._enter(node) for node in carries}
        self._search.hidden.update(body.following(carries))  # so that none of them becomes an input
        leaving = (self._terms.value(body.carries[node]) for node in carries)
        leading = between((x.term for x in leaving if x), set())
        for term in (x for x in self._terms.all if x in self.free and (x in leading or self._may_follow(x))):
            if term not in builder.members:
                with self._noting(term.node):
                    self._add(term)
        if self._followers:
            add_sums(builder, self.ends.sums)

        self.carries = {}
        for node, x in entering.items():
            with self._noting(body.carries[node]):
                y = self._matrix(body.carries[node])
                y = builder.apply("real", [y], x.dtype, x.shape) if y.dtype == torch.bool else self._result(y, x.dtype)
                self.carries[node] = Carry(x, y)
        return list(self.carries)

    def _enter(self, node: fx.Node) -> Value:
        builder, (x, rows, columns) = self.builder, self._split(node)
        given = builder.read(x, [rows, columns], by_rows=True)
        if x.term.dtype == torch.bool:
            value = builder.apply("ne", [given, constant(0)], torch.bool, given.shape)
        else:
            value = builder.cast(given, given.dtype)
        builder.members[x.term] = Member(value, tuple(map(x.axes.index, rows)), tuple(map(x.axes.index, columns)))
        return given

    def _may_follow(self, term: Term) -> bool:
        is_narrow = all(x.has_static_widths and width_of(x.columns) <= WIDEST for x in self.products(term)[:1])
        return self._followers and is_narrow and term not in self.ends.late

    def _add(self, term: Term) -> None:
        builder, steady = self.builder, self.body.is_steady
        if choices := [x for x in self.products(term) if x.has_static_widths and not x.networks]:
            suited = (x for x in choices if sizes.equal(extent(x.rows), self._rows) and not steady(x.x.term.node))
            # Where the rows are as many as the columns, either factor could be the weight.
            if product := min(suited, key=lambda x: not steady(x.weight.term.node), default=None):
                rules.add_product(builder, product, in_place=True)
        elif rules.is_anchor(builder, term) and term.op != "layer_norm":
            rules.add_anchor(builder, term)
        elif self._has_rule(term):
            rules.add_term(builder, term)
        elif term.op == "unknown":
            raise Outside("there is no CUDA code for it")
        elif term.op == "leaf" and term.node.op != "placeholder":
            raise Outside("no family has this op")

    def _carries_a_layer(self) -> bool:
        leaving = (self._terms.value(self.body.carries[node]) for node in self.carries)
        inside = between((x.term for x in leaving if x), set()) & self._depending_on(self.carries)
        return any(self.products(term) for term in inside)

    def _has_all_layers(self) -> bool:
        """Otherwise it would cut up what another family takes whole, such as an encoder."""
        products = (term for term in self._terms.all if term.matrix_product and term.live)
        return all(term in self.builder.members for term in products if not self.body.is_steady(term.node))
