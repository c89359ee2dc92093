"""Searches a graph for sequences. Each follows its first call's result for as long as nothing else needs that."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import fx

from ...expression.expression import MAX_EXPRESSION, Builder, Operand
from ...expression.functions import FUNCTIONS, ROUNDINGS
from ...graph import sizes
from ...graph.naming import describe
from ...graph.trace import aten_name
from ...index.steps import is_step
from ...index.terms import Indexed
from ..search import Search
from .match import Link, SequenceMatch
from .pattern import SequencePattern


class _NotPointwise(Exception):
    pass


def find_sequences(pattern: SequencePattern, search: Search) -> list[SequenceMatch]:
    finder = _Finder(pattern, search)
    matches = list(finder.matches())
    for node, reason in finder.misses.items():
        search.miss(pattern.family, node, reason)
    return matches


def _jumps(x: Indexed) -> bool:
    """Whether it is a step that the rounding of a 16-bit value can move across. A comparison with zero is none."""
    with_zero = any(each.term.op == "const" and float(str(each.term.detail)) == 0 for each in x.operands())
    return is_step(x.term) and not (with_zero and FUNCTIONS[x.term.op].boolean)


class _Finder:
    def __init__(self, pattern: SequencePattern, search: Search) -> None:
        self.misses: dict[fx.Node, str] = {}
        self._pattern, self._trace, self._terms, self._schedule = pattern, search.trace, search.terms, search.schedule
        self._taken, self._declines, self._live = search.claimed, search.declines, search.live
        self._given = search.given  # which other matches read
        self._matched = search.replaced | {x.node for term in search.claimed for x in term.producers}

    def matches(self) -> Iterator[SequenceMatch]:
        """In the place of one that is declined, it gives the longest beginning that is not."""
        for node in self._trace.graph.nodes:
            starts = aten_name(node.target) in self._pattern.first and node in self._live and node not in self._matched
            if starts and (match := self._match_at(node)):
                parts = (x for x in self._parts(match) if not self._declines(x))
                if (reason := self._declines(match)) and (part := next(parts, None)):
                    self._left_out(match.links[len(part.links)].node, reason)
                    match = part
                self._matched.update(match.members)
                yield match

    def _match(self, start: fx.Node, links: Sequence[Link]) -> SequenceMatch:
        return SequenceMatch(self._pattern, start, links, self._trace, self._terms, self._schedule)

    def _is_enough(self, links: Sequence[Link]) -> bool:
        if len(links) == 1:
            return self._pattern.alone
        return any(link.name in self._pattern.following for link in links)

    def _parts(self, match: SequenceMatch) -> Iterator[SequenceMatch]:
        """Its beginnings that could be rewritten, the longest first."""
        for length in reversed(range(len(match.links))):
            if (
                self._is_enough(links := match.links[:length])
                and not (part := self._match(match.input, links)).problem()
            ):
                yield part

    def _match_at(self, first: fx.Node) -> SequenceMatch | None:
        if (link := self._call(first)) is None:
            return None
        start, links = first.all_input_nodes[0], [link]
        if not self._match(start, links).starts():
            return None
        if aten_name(first.target) in self._pattern.led and (lead := self._lead(link)):
            start, links = lead.input, list(lead.links)
        while len(links) < MAX_EXPRESSION and (link := self._next(links[-1].result)):
            links.append(link)
        refusal, end = None, links[-1].result
        while self._is_enough(links):
            match = self._match(start, links)
            if not (problem := match.problem()):
                if refusal:
                    self._left_out(*refusal)
                else:
                    self._explain_end(end)
                return match
            last = links.pop().node
            refusal = (last, problem) if links else refusal  # a call by itself is no near miss
        if first in self.misses:  # a sequence that began earlier has said why
            return None
        if refusal:
            self._miss(*refusal)
        else:
            self._explain_end(end)
        return None

    def _lead(self, link: Link) -> SequenceMatch | None:
        """The call with the pointwise call before it, if the pattern takes that."""
        node = link.node.all_input_nodes[0]
        if self._users(node) != [link.node] or not self._is_free(node, link.node) or node in self._given:
            return None
        for start in node.all_input_nodes:
            lead = self._expressed(start, [node]) if self._trace.tensor(start) else None
            if lead and not (match := self._match(start, [lead, link])).problem():
                return match
        return None

    def _left_out(self, node: fx.Node, reason: str) -> None:
        self._miss(node, f"{describe(node)} is not fused with the calls before it: {reason}")

    def _miss(self, node: fx.Node, reason: str) -> None:
        self.misses[node] = reason

    def _users(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user in self._live]

    def _next(self, start: fx.Node) -> Link | None:
        users = self._users(start)
        if start in self._given:
            return None
        taken = self._pattern.following if len(users) == 1 else self._pattern.sharing
        calls = [x for x in users if aten_name(x.target) in taken and x not in self._matched]
        calls = [x for x in calls if x.args[:1] == (start,) and start not in x.args[1:]]
        if calls and (link := self._call(calls[0])):
            return replace(link, shares=len(users) > 1)
        return self._pointwise(start)

    def _call(self, node: fx.Node) -> Link | None:
        result = node
        if self._trace.tensor(node) is None:  # it has several results, and only the first may be used
            result, *others = self._users(node) or [node]
            if others or result.target is not operator.getitem or result.args[1] != 0:
                return None
        return Link(node, result, (node, result))

    def _is_free(self, node: fx.Node, neighbour: fx.Node) -> bool:
        """Whether the node has a term that no other match has, and no barrier parts the two."""
        value, stretch = self._terms.computed.get(node), self._schedule.stretch
        unmatched = value is not None and value.term not in self._taken and node not in self._matched
        return unmatched and stretch[node] == stretch[neighbour]

    def _pointwise(self, start: fx.Node) -> Link | None:
        """The least pointwise code after `start` that leaves one tensor for the rest of the graph."""
        inside, pending = list[fx.Node](), set(self._users(start))
        while pending and len(inside) < MAX_EXPRESSION:
            node = min(pending, key=self._schedule.position.__getitem__)
            if not self._is_free(node, start):
                return None
            pending.remove(node)
            inside.append(node)
            if not pending and (link := self._expressed(start, inside)):
                return link
            if node in self._given:
                return None
            pending.update(self._users(node))
        return None

    def _expressed(self, start: fx.Node, inside: list[fx.Node]) -> Link | None:
        node, terms = inside[-1], self._terms
        given, result = self._trace.meta[start], self._trace.meta[node]
        if not (result.dtype.is_floating_point and sizes.all_equal(given.shape, result.shape)):
            return None
        first = terms.value(start)
        if first is None:
            return None
        outside = (x for each in inside for x in each.all_input_nodes if x is not start and x not in inside)
        available = {terms.value(x): (x, 0) for x in outside}
        for each in inside:
            slopes = each.all_input_nodes[-1]
            if aten_name(each.target) == "prelu" and slopes not in inside and (value := terms.value(slopes)):
                # They run along the second dim.
                rank = len(self._trace.meta[each].shape)
                available.setdefault(value.relabelled({-1: 1 - rank}), (slopes, rank - 2))
        builder, written, operands = Builder(), dict[Indexed, Operand]({first: "x"}), list[tuple[fx.Node, int]]()

        def write(x: Indexed) -> Operand:
            if x.term.op == "const":
                return str(x.term.detail)
            if x not in written:
                if x in available:
                    written[x] = f"a{len(operands)}"
                    operands.append(available[x])
                elif x.term.op in FUNCTIONS and x.term is not first.term:
                    written[x] = builder.call(x.term.op, *map(rounded if _jumps(x) else write, x.operands()))
                else:
                    raise _NotPointwise
            return written[x]

        def rounded(x: Indexed) -> Operand:
            rounding = ROUNDINGS.get(x.term.dtype) if x.term.op != "const" else None
            return builder.call(rounding, write(x)) if rounding else write(x)

        try:
            output = write(terms.computed[node])
        except _NotPointwise:
            return None
        expression = builder.finish(["x", *(f"a{i}" for i in range(len(operands)))], [output])
        return Link(node, node, tuple(inside), expression, tuple(operands)) if expression.reads("x") else None

    def _explain_end(self, last: fx.Node) -> None:
        """Says why a call that the pattern takes is left out, if one comes soon after."""
        users = self._users(last)
        near = [(user, each) for user in users for each in (user, *self._users(user))]
        way, call = next((pair for pair in near if aten_name(pair[1].target) in self._pattern.following), (None, None))
        if way is None or call is None or way in self._matched:
            return
        if aten_name(way.target) in self._pattern.first and way is not call:
            return
        if others := [user for user in users if user is not way]:
            cause = f"the result of {describe(last)} is also needed by {describe(others[0])}"
        elif way is call:
            cause = "more than its first result is used"
        elif barriers := self._schedule.barriers[self._schedule.stretch[last] : self._schedule.stretch[way]]:
            cause = f"{describe(barriers[0])} may change tensors or modes"
        else:
            cause = f"{describe(way)} comes between, and there is no CUDA code for it"
        self._left_out(call, cause)
