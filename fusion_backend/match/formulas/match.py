"""A chain of a formula's steps as a match."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from ...graph import sizes
from ...graph.effects import Schedule
from ...graph.naming import describe
from ...index import layout
from ...index.axes import Axis
from ...index.terms import Holder, Indexed, Term
from ...index.uses import producers
from ..protocol import Match
from ..writer import Writer, Written
from .formula import Capture, Form, Free
from .pattern import Captures, Pattern
from .steps import Step
from .totals import Total, find_total
from .unify import Binding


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


class FormulaMatch(Match):
    pattern: Pattern
    is_one_loop = True

    def __init__(
        self, pattern: Pattern, steps: Sequence[Step], schedule: Schedule, claimed: Set[Term], cut: str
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
        self.captures = Captures(formula, steps, totals, self.inner)
        streams = [steps[k].outputs[formula.main] for k in (*self.captures.kept, -1)]
        self.deliveries[:0] = [
            Delivery(formula.main, x, entry=i if pattern.keep else None) for i, x in enumerate(streams)
        ]

        stretch = steps[-1].outputs[formula.main].term.stretch
        self.after, writes = schedule.around(stretch, (feed.holder for feed in self.all_feeds()))
        self._outputs = {(each.name, each.entry): each for each in self.deliveries}
        self._holders = {x.node: (each, x) for each in self.deliveries for x in each.value.term.producers}
        self.replaced = list(self._holders)
        self.before = [*self.replaced, *writes]
        addends = (x.term for each in self.deliveries if each.total for _, x in each.total.others)
        self.reads = {*addends, *(feed.value.term for feed in self.all_feeds())}
        self.given = [term.holders[0].node for term in self.reads if term.op != "const"]
        self.node, self.device = steps[0].outputs[formula.main].term.node, self.captures.device

    def all_feeds(self) -> Iterator[Feed]:
        return (feed for feeds in self.feeds.values() for feed in feeds)

    def slower(self) -> str | None:
        return self.pattern.slower(self.captures)

    @property
    def summary(self) -> str:
        shape = [f"{role} {self.captures.size(role)}" for role in self.steps[0].binding.roles]
        count = [f"{len(self.steps)} step{'s' * (len(self.steps) > 1)}"] if self.pattern.repeat > 1 else []
        lacking = [f"without {name}" for name in self.pattern.formula.outputs if not self.captures.has(name)]
        kept = [f"{len(self.captures.kept)} inner {self.pattern.formula.main} kept"] if self.captures.kept else []
        return ", ".join(count + shape + lacking + kept) + (f"; {self.cut}" if self.cut else "")

    def problem(self, schedule: Schedule) -> str | None:
        """Why the match cannot be replaced."""
        if len({feed.holder.meta.device for feed in self.all_feeds()}) > 1:
            return "its tensors are on different devices"
        if obstacle := schedule.obstacle(self.after, self.before):
            return f"it needs {describe(obstacle)}, which cannot run until a part of the pattern has"
        return self.pattern.check(self.captures)

    def rewrite(self, writer: Writer) -> Sequence[Written]:
        """Calls the pattern's rewrite. Each result gets a dim for each axis, and a stack one for the step."""
        formula, feeds = self.pattern.formula, list(self.all_feeds())
        differentiable = _differentiable(self)

        def replacement(*tensors: Tensor) -> list[Tensor]:
            size: dict[Axis, sizes.Size] = {
                a: x.shape[dim]
                for f, x in zip(feeds, tensors, strict=True)
                for a, dim in zip(f.value.axes, f.holder.dims, strict=True)
            }
            unused = iter(tensors)
            arguments: dict[str, Any] = {}
            for name, its_feeds in self.feeds.items():
                capture = formula.inputs[name]
                given = [
                    _arrange(
                        _as_tracked(feed, next(unused), differentiable), feed, capture.roles, capture.optional, size
                    )
                    for feed in its_feeds
                ]
                listed = self.pattern.repeat > 1 and name != formula.stream
                arguments[name] = given if listed else next(iter(given), None)
            produced = self.pattern.rewrite(self.captures, **arguments)
            counter = Axis(len(self.steps))
            size[counter] = counter.size
            return [
                layout.split(
                    produced[name] if entry is None else produced[name][entry],
                    [(counter,)] * (each.step is not None) + _groups(self, name),
                    size,
                )
                for (name, entry), each in self._outputs.items()
            ]

        return writer.splice(replacement, [writer.source(feed.holder.node) for feed in feeds], self.node)

    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written]) -> None:
        delivery, holder = self._holders[node]
        result = results[list(self._outputs).index((delivery.name, delivery.entry))]
        total, wanted = delivery.total, layout.labels_of(holder, delivery.value.axes)
        others = total.others if total else ()
        sources = [result, *(writer.source(x.term.holders[0].node) for _, x in others if x.term.op != "const")]
        # The model's tensors do not share memory, and it may go on to write to them.
        shared = delivery.step is not None or len(delivery.value.term.producers) > 1
        tracked = node not in writer.old.without_grad and any(
            feed.holder.meta.requires_grad for feed in self.all_feeds()
        )

        def finish(tensor: Tensor, *tensors: Tensor) -> list[Tensor]:
            tensor = tensor if delivery.step is None else tensor[delivery.step]
            tensor = layout.align(tensor, [axis for group in _groups(self, delivery.name) for axis in group], wanted)
            tensor = -tensor if total and total.sign < 0 else tensor.clone() if shared else tensor
            unused = iter(tensors)
            for sign, x in others:
                other: Any = float(x.term.detail) if x.term.op == "const" else next(unused)
                if x.term.op != "const":
                    other = layout.align(other, layout.labels_of(x.term.holders[0], x.axes), wanted)
                tensor = tensor + other if sign > 0 else tensor - other
            if tracked and not holder.meta.requires_grad:
                tensor = tensor.detach()
            return [layout.conform(tensor, holder.meta)]

        writer.replace(node, *writer.splice(finish, sources, node))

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


def _as_tracked(feed: Feed, tensor: Tensor, differentiable: set[Term]) -> Tensor:
    """The replacement may differentiate all that it reads, but where the model does not, the gradient is None."""
    return tensor.detach() if feed.holder.meta.requires_grad and differentiable.isdisjoint(feed.terms) else tensor


def _groups(match: FormulaMatch, output: str) -> list[tuple[Axis, ...]]:
    return [match.steps[-1].binding.roles[role] for role in match.pattern.formula.outputs[output].form.roles]


def _arrange(tensor: Tensor, feed: Feed, roles: Sequence[str], optional: frozenset[str], size: Any) -> Tensor:
    labels = layout.labels_of(feed.holder, feed.value.axes)
    lacking = [role in optional and set(feed.roles[role]).isdisjoint(labels) for role in roles]
    groups = [() if lacks else feed.roles[role] for role, lacks in zip(roles, lacking, strict=True)]
    steps = [(feed.step_axis,)] if feed.step_axis else []
    # Each view costs host time on every call, so a leading axis stays missing if it is missing in the model.
    if lacking[:1] == [True] and len(labels) < len(steps) + len(groups):
        groups = groups[1:]
    return layout.merge(tensor, labels, [*steps, *groups], size)


def _differentiable(match: FormulaMatch) -> set[Term]:
    """The inputs to which the replacement passes a gradient, from the outputs that the model differentiates."""
    formula, found = match.pattern.formula, set()
    onward = match.steps[-1].outputs[formula.main].term.differentiated
    for k, step in reversed(list(enumerate(match.steps))):
        onward |= k in match.captures.kept and step.outputs[formula.main].term.differentiated
        outputs = [
            name for name, x in step.outputs.items() if (onward if name == formula.main else x.term.differentiated)
        ]
        names = {name for output in outputs for name in _reached(formula.outputs[output].form, step.binding)}
        found |= {x.term for name, x in step.inputs.items() if name in names}
        onward = formula.stream in names
    return found


def _reached(form: Form, binding: Binding) -> Iterator[str]:
    """The tensors in `form` that its gradient reaches."""
    parts = form.parts
    if isinstance(form, Capture):
        yield form.name
    elif isinstance(form, Free):
        expression = binding.expressions.get(form.name)
        parts = tuple(part for name, part in form.operands.items() if expression and expression.differentiates(name))
    for part in parts:
        yield from _reached(part, binding)
