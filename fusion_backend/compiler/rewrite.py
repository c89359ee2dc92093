"""Writes the graph out again, with each chosen site's replacement in the place of the nodes that it replaces."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx

from .. import torch_private as private
from . import layout
from .effects import Schedule, live_nodes
from .expand import inherit_meta
from .formula import Capture, Form, Free
from .match import Delivery, Feed, Site
from .program import Program, TensorFacts
from .sizes import Size
from .terms import Holder, Term
from .unify import Axis, Binding


def rewrite(program: Program, schedule: Schedule, sites: Sequence[Site]) -> fx.Graph:
    """The sites are in the schedule already. It says when each runs, and which nodes have to wait for it."""
    writer = _Writer(program, schedule)
    deliveries = {
        holder.node: (site, delivery, holder)
        for site in sites
        for delivery in site.deliveries
        for holder in delivery.value.term.producers
    }
    with private.faking(program.mode):
        for item in schedule.order():
            if isinstance(item, Site):
                writer.run_site(item)
            elif item in deliveries:
                writer.deliver(*deliveries[item])
            else:
                writer.copy(item)
    return writer.finish()


class _Writer:
    def __init__(self, program: Program, schedule: Schedule) -> None:
        self._old, self._schedule = program, schedule
        self._new = Program(fx.Graph(), program.mode)
        self._copies: dict[fx.Node, fx.Node] = {}
        self._results: dict[tuple[Site, str], tuple[fx.Node, TensorFacts]] = {}

    def copy(self, node: fx.Node) -> None:
        copy = self._copies[node] = self._new.graph.node_copy(node, self._copies.__getitem__)
        private.copy_dynamo_source(node, copy)
        if node in self._old.pure:
            self._new.pure.add(copy)

    def finish(self) -> fx.Graph:
        graph, live = self._new.graph, live_nodes(self._new)
        for node in reversed(graph.nodes):
            if node not in live:
                graph.erase_node(node)
        graph.lint()
        return graph

    def run_site(self, site: Site) -> None:
        """Calls the pattern's rewrite. Each result gets a dim for each axis, and a stack one for the step."""
        formula, feeds = site.pattern.formula, list(site.all_feeds())
        outputs = {delivery.name: delivery for delivery in site.deliveries}
        differentiable = _differentiable(site)
        results: list[TensorFacts] = []

        def replacement(*tensors: Tensor) -> list[Tensor]:
            size: dict[Axis, Size] = {
                a: x.shape[dim]
                for f, x in zip(feeds, tensors, strict=True)
                for a, dim in zip(f.value.axes, f.holder.dims, strict=True)
            }
            unused = iter(tensors)
            arguments: dict[str, Any] = {}
            for name, its_feeds in site.feeds.items():
                capture = formula.inputs[name]
                given = [
                    _arrange(
                        self._protect(feed, next(unused), differentiable), feed, capture.roles, capture.optional, size
                    )
                    for feed in its_feeds
                ]
                listed = site.pattern.repeat > 1 and name != formula.stream
                arguments[name] = given if listed else next(iter(given), None)
            produced = site.pattern.rewrite(site.match, **arguments)
            counter = Axis(len(site.steps))
            size[counter] = counter.size
            separate = [
                layout.split(produced[name], [(counter,)] * (each.step is not None) + _groups(site, name), size)
                for name, each in outputs.items()
            ]
            results[:] = map(TensorFacts.of, separate)
            return separate

        nodes = self._splice(replacement, [self._source(feed.holder) for feed in feeds], site.node)
        self._results |= {
            (site, name): result for name, result in zip(outputs, zip(nodes, results, strict=True), strict=True)
        }

    def deliver(self, site: Site, delivery: Delivery, holder: Holder) -> None:
        """Makes of a result the very tensor that `holder` was."""
        result = self._results[site, delivery.name]
        total, wanted = delivery.total, layout.labels_of(holder, delivery.value.axes)
        others = total.others if total else ()
        sources = [result, *(self._source(x.term.holders[0]) for _, x in others if x.term.op != "const")]
        # The model's tensors do not share memory, and it may go on to write to them.
        shared = delivery.step is not None or len(delivery.value.term.producers) > 1
        tracked = holder.node not in self._old.without_grad and any(
            feed.holder.facts.requires_grad for feed in site.all_feeds()
        )

        def finish(tensor: Tensor, *tensors: Tensor) -> list[Tensor]:
            tensor = tensor if delivery.step is None else tensor[delivery.step]
            tensor = layout.align(tensor, [axis for group in _groups(site, delivery.name) for axis in group], wanted)
            tensor = -tensor if total and total.sign < 0 else tensor.clone() if shared else tensor
            unused = iter(tensors)
            for sign, x in others:
                other: Any = float(x.term.detail) if x.term.op == "const" else next(unused)
                if x.term.op != "const":
                    other = layout.align(other, layout.labels_of(x.term.holders[0], x.axes), wanted)
                tensor = tensor + other if sign > 0 else tensor - other
            if tracked and not holder.facts.requires_grad:
                tensor = tensor.detach()
            return [layout.conform(tensor, holder.facts)]

        (self._copies[holder.node],) = self._splice(finish, sources, holder.node)

    def _source(self, holder: Holder) -> tuple[fx.Node, TensorFacts]:
        return self._copies[holder.node], holder.facts

    def _protect(self, feed: Feed, tensor: Tensor, differentiable: set[Term]) -> Tensor:
        """Keeps autograd's view of a tensor, although the replacement may save and differentiate all it reads."""
        facts = feed.holder.facts
        if facts.requires_grad and differentiable.isdisjoint(feed.terms):
            tensor = tensor.detach()  # its gradient is None, not zeros
        written_later = len(self._schedule.writes[facts.storage]) > feed.holder.version
        return tensor.clone() if written_later else tensor

    def _splice(
        self, function: Callable[..., list[Tensor]], sources: Sequence[tuple[fx.Node, TensorFacts]], origin: fx.Node
    ) -> list[fx.Node]:
        trace = private.trace(function, [facts.stand_in() for _, facts in sources])
        given = dict(zip(trace.find_nodes(op="placeholder"), (node for node, _ in sources), strict=True))
        for node in trace.nodes:
            if node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
                given[node] = self._new.graph.call_function(node.target, args, kwargs)
                inherit_meta(origin, given[node])
        return [given[node] for node in trace.output_node().args[0]]  # type: ignore[union-attr, index]


def _groups(site: Site, output: str) -> list[tuple[Axis, ...]]:
    return [site.steps[-1].binding.roles[role] for role in site.pattern.formula.outputs[output].form.roles]


def _arrange(tensor: Tensor, feed: Feed, roles: Sequence[str], optional: frozenset[str], size: Any) -> Tensor:
    labels = layout.labels_of(feed.holder, feed.value.axes)
    lacking = [role in optional and set(feed.roles[role]).isdisjoint(labels) for role in roles]
    groups = [() if lacks else feed.roles[role] for role, lacks in zip(roles, lacking, strict=True)]
    steps = [(feed.step_axis,)] if feed.step_axis else []
    # Each view costs host time on every call, so a leading axis stays missing if it is missing in the model.
    if lacking[:1] == [True] and len(labels) < len(steps) + len(groups):
        groups = groups[1:]
    return layout.merge(tensor, labels, [*steps, *groups], size)


def _differentiable(site: Site) -> set[Term]:
    """The inputs to which the replacement passes a gradient, from the outputs that the model differentiates."""
    formula, found = site.pattern.formula, set()
    onward = site.steps[-1].outputs[formula.main].term.differentiated
    for step in reversed(site.steps):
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
