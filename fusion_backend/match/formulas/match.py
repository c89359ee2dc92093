"""A pattern, and one place in a graph where it applies."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...expression.expression import Expression
from ...graph import sizes
from ...graph.effects import Schedule
from ...graph.naming import describe, source_of
from ...index.axes import Axis
from ...index.terms import Holder, Indexed, Term
from .formula import Formula
from .steps import Step, outside_use, producers
from .totals import Total, find_total


@dataclass(frozen=True)
class Pattern:
    """One fusion: what to recognise, when it is valid, and what to run in its place.

    `check(match)` gives the reason why the match cannot be fused, or None.

    `slower(match)` gives the reason why Inductor would do as well, or None. Only `fuse="auto"` asks.

    `rewrite(match, **tensors)` is traced. It gets the formula's tensors and gives its outputs by name,
    each with one dim for each of its axes. An optional axis that a tensor lacks has size 1, or is
    missing if it comes first. A tensor that the match lacks is None.

    With `repeat` above 1, up to so many steps form one match, each feeding its first output to the
    next as its first tensor. Every other tensor is then a list with an entry for each step, or with one
    entry whose first dim is the step, if the model stacks them; the list is empty if the match lacks
    it. Every other output is the sum over the steps if `match.summed(name)`, and else their stack.

    A match ends at a step whose first output is also needed elsewhere, unless `keep` allows that for so
    many steps. With `keep`, that output is a list: a tensor for each step in `match.kept`, then the last step's.
    """

    family: str
    formula: Formula
    check: Callable[[Match], str | None]
    rewrite: Callable[..., Mapping[str, Any]]
    repeat: int = 1
    slower: Callable[[Match], str | None] = lambda match: None
    keep: int = 0


class Match:
    """What a pattern may ask about a place where its formula was found."""

    def __init__(
        self, formula: Formula, steps: Sequence[Step], totals: Mapping[str, Total], inner: frozenset[Term]
    ) -> None:
        self._formula, self._steps, self._totals, self._inner = formula, steps, totals, inner

    @property
    def steps(self) -> int:
        return len(self._steps)

    @functools.cached_property
    def kept(self) -> tuple[int, ...]:
        """The steps before the last whose first output the model also needs elsewhere."""
        links = enumerate(itertools.pairwise(self._steps))
        return tuple(k for k, (step, then) in links if outside_use(step.outputs[self._formula.main].term, then.inner))

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The floating dtypes of the tensors, and of everything that the model computes from them."""
        terms = [*self._inner, *(x.term for step in self._steps for x in step.inputs.values())]
        return {term.dtype for term in terms if term.dtype.is_floating_point and term.op != "size"}

    @property
    def requires_grad(self) -> bool:
        """Whether there may be a backward pass."""
        outputs = (x.term for step in self._steps for x in step.outputs.values())
        return any(holder.meta.requires_grad for term in outputs for holder in term.producers)

    @property
    def device(self) -> torch.device:
        return self._steps[0].inputs[self._formula.stream].term.holders[0].meta.device

    def dtype(self, name: str) -> torch.dtype:
        """The dtype that the model has for a tensor or an output. An output's may be wider than the tensors'."""
        if name not in self._steps[0].outputs:
            return self._steps[0].inputs[name].term.holders[0].meta.dtype
        values = [self._totals[name].result] if self.summed(name) else [s.outputs[name] for s in self._steps]
        return functools.reduce(torch.promote_types, (x.term.dtype for x in values))

    def size(self, axis: str) -> sizes.Size:
        return math.prod(each.size for each in self._steps[0].binding.roles[axis])

    def has(self, name: str) -> bool:
        """Whether the model has this tensor, free expression or output."""
        return name in self._steps[0].outputs or self._steps[0].binding.values.get(name) is not None

    def same(self, name: str, other: str) -> bool:
        """Whether two of the formula's tensors are one in the model."""
        return any(step.inputs[name] == step.inputs[other] for step in self._steps)

    def constant(self, name: str) -> float:
        value = self._steps[0].binding.values[name]
        assert value is not None
        return value.term.summed[0] if value.term.op == "size" else float(value.term.detail)  # type: ignore[return-value]

    def expression(self, name: str) -> Expression:
        return self._steps[0].binding.expressions[name]

    def summed(self, name: str) -> bool:
        """Whether the model only needs this output's sum over the steps."""
        return name in self._totals


@dataclass(frozen=True)
class Feed:
    """A tensor that the replacement reads."""

    value: Indexed
    roles: Mapping[str, tuple[Axis, ...]]
    step_axis: Axis | None  # if it holds all steps' values
    terms: frozenset[Term]  # what the steps captured of it

    @property
    def holder(self) -> Holder:
        return self.value.term.holders[0]


@dataclass(frozen=True)
class Delivery:
    """An output of the replacement, or one step of it, on its way to the nodes that computed it."""

    name: str
    value: Indexed
    step: int | None = None  # its place in a stack
    total: Total | None = None
    entry: int | None = None  # its place in a list


class Site:
    """A match as the compiler sees it: what it reads, what it replaces, and when it has to run."""

    def __init__(
        self, pattern: Pattern, steps: Sequence[Step], schedule: Schedule, claimed: frozenset[Term], cut: str
    ) -> None:
        formula = pattern.formula
        self.pattern, self.steps, self.cut = pattern, steps, cut
        self.inner = frozenset().union(*(step.inner for step in steps))
        self.feeds = {name: self._feeds(name) for name in formula.inputs}
        self.deliveries: list[Delivery] = []
        totals: dict[str, Total] = {}
        for name in list(steps[0].outputs)[1:]:
            values = [step.outputs[name] for step in steps]
            total = find_total(values, self.inner)
            if total and claimed.isdisjoint(total.partial_sums) and _is_steady(total, schedule):
                totals[name] = total
                self.deliveries.append(Delivery(name, total.result, total=total))
            else:
                self.deliveries += [Delivery(name, value, step=k) for k, value in enumerate(values)]
        self.claims = frozenset().union(*(step.streamed for step in steps), *(t.partial_sums for t in totals.values()))
        self.nodes = producers(self.inner | self.claims)
        self.match = Match(formula, steps, totals, self.inner)
        streams = [steps[k].outputs[formula.main] for k in (*self.match.kept, -1)]
        self.deliveries[:0] = [
            Delivery(formula.main, x, entry=i if pattern.keep else None) for i, x in enumerate(streams)
        ]

        region = steps[-1].outputs[formula.main].term.region
        self.after, writes = schedule.around(region, (feed.holder for feed in self.all_feeds()))
        self.replaced = [holder.node for each in self.deliveries for holder in each.value.term.producers]
        self.before = [*self.replaced, *writes]

    def all_feeds(self) -> Iterator[Feed]:
        return (feed for feeds in self.feeds.values() for feed in feeds)

    @property
    def reads(self) -> set[Term]:
        addends = (x.term for each in self.deliveries if each.total for _, x in each.total.others)
        return {*addends, *(feed.value.term for feed in self.all_feeds())}

    @property
    def given(self) -> list[fx.Node]:
        return [term.holders[0].node for term in self.reads if term.op != "const"]

    def slower(self) -> str | None:
        return self.pattern.slower(self.match)

    @property
    def node(self) -> fx.Node:
        """Where the first step ends."""
        return self.steps[0].outputs[self.pattern.formula.main].term.node

    @property
    def source(self) -> str:
        return source_of(self.node)

    @property
    def device(self) -> torch.device:
        return self.match.device

    @property
    def summary(self) -> str:
        shape = [f"{role} {self.match.size(role)}" for role in self.steps[0].binding.roles]
        count = [f"{len(self.steps)} step{'s' * (len(self.steps) > 1)}"] if self.pattern.repeat > 1 else []
        lacking = [f"without {name}" for name in self.pattern.formula.outputs if not self.match.has(name)]
        kept = [f"{len(self.match.kept)} inner {self.pattern.formula.main} kept"] if self.match.kept else []
        return ", ".join(count + shape + lacking + kept) + (f"; {self.cut}" if self.cut else "")

    def problem(self, schedule: Schedule) -> str | None:
        """Why the match cannot be replaced."""
        if len({feed.holder.meta.device for feed in self.all_feeds()}) > 1:
            return "its tensors are on different devices"
        if obstacle := schedule.obstacle(self.after, self.before):
            return f"it needs {describe(obstacle)}, which cannot run until a part of the pattern has"
        return self.pattern.check(self.match)

    def _feeds(self, name: str) -> list[Feed]:
        steps = self.steps[:1] if name == self.pattern.formula.stream else self.steps
        values = [step.inputs[name] for step in steps if name in step.inputs]
        if stacked := _as_stack(values):
            return [Feed(stacked[0], steps[0].binding.roles, stacked[1], frozenset(x.term for x in values))]
        return [Feed(x, step.binding.roles, None, frozenset([x.term])) for x, step in zip(values, steps, strict=False)]


def _as_stack(values: Sequence[Indexed]) -> tuple[Indexed, Axis] | None:
    """The tensor that the values are the entries of, in order, and the axis that counts them."""
    if len(values) < 2 or values[0].term.op != "slice":
        return None
    base, axis, axes = values[0].term.operands[0].term, values[0].term.detail[0], values[0].axes
    for k, x in enumerate(values):
        if x.term.op != "slice" or (x.term.operands[0].term, x.term.detail, x.axes) != (base, (axis, k, 1, 1), axes):
            return None
    if not (base.holders and sizes.equal(base.sizes[axis], len(values))):
        return None
    counter = Axis(len(values))
    return Indexed(base, (*axes[:axis], counter, *axes[axis:])), counter


def _is_steady(total: Total, schedule: Schedule) -> bool:
    """Whether the total's other addends can be read where the total is complete."""
    holders = [x.term.holders[0] for _, x in total.others if x.term.op != "const"]
    if any(schedule.writes[holder.meta.storage] for holder in holders):
        return False
    needed = {holder.node for holder in holders}
    return not needed or all(needed <= schedule.earlier(each.node) for each in total.result.term.producers)
