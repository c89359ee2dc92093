"""Writes the replacement of a formula's steps, and makes of its outputs the tensors that the model had."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, fx

from ...graph.sizes import Size
from ...index import layout
from ...index.axes import Axis
from ...index.terms import Term
from ..writer import Writer, Written
from .formula import Capture, Form, Free
from .match import Feed, Site
from .unify import Binding


class Replacement:
    def __init__(self, site: Site, writer: Writer) -> None:
        self._site, self._writer = site, writer
        self._results: dict[tuple[str, int | None], Written] = {}
        self._holders = {x.node: (each, x) for each in site.deliveries for x in each.value.term.producers}

    def run(self) -> None:
        """Calls the pattern's rewrite. Each result gets a dim for each axis, and a stack one for the step."""
        site, writer = self._site, self._writer
        formula, feeds = site.pattern.formula, list(site.all_feeds())
        outputs = {(delivery.name, delivery.entry): delivery for delivery in site.deliveries}
        differentiable = _differentiable(site)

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
                        _as_tracked(feed, next(unused), differentiable), feed, capture.roles, capture.optional, size
                    )
                    for feed in its_feeds
                ]
                listed = site.pattern.repeat > 1 and name != formula.stream
                arguments[name] = given if listed else next(iter(given), None)
            produced = site.pattern.rewrite(site.match, **arguments)
            counter = Axis(len(site.steps))
            size[counter] = counter.size
            return [
                layout.split(
                    produced[name] if entry is None else produced[name][entry],
                    [(counter,)] * (each.step is not None) + _groups(site, name),
                    size,
                )
                for (name, entry), each in outputs.items()
            ]

        results = writer.splice(replacement, [writer.source(feed.holder.node) for feed in feeds], site.node)
        self._results = dict(zip(outputs, results, strict=True))

    def deliver(self, node: fx.Node) -> None:
        """Makes of a result the very tensor that the node gave."""
        site, writer, (delivery, holder) = self._site, self._writer, self._holders[node]
        result = self._results[delivery.name, delivery.entry]
        total, wanted = delivery.total, layout.labels_of(holder, delivery.value.axes)
        others = total.others if total else ()
        sources = [result, *(writer.source(x.term.holders[0].node) for _, x in others if x.term.op != "const")]
        # The model's tensors do not share memory, and it may go on to write to them.
        shared = delivery.step is not None or len(delivery.value.term.producers) > 1
        tracked = node not in writer.old.without_grad and any(
            feed.holder.meta.requires_grad for feed in site.all_feeds()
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
            if tracked and not holder.meta.requires_grad:
                tensor = tensor.detach()
            return [layout.conform(tensor, holder.meta)]

        writer.replace(node, *writer.splice(finish, sources, node))


def _as_tracked(feed: Feed, tensor: Tensor, differentiable: set[Term]) -> Tensor:
    """The replacement may differentiate all that it reads, but where the model does not, the gradient is None."""
    return tensor.detach() if feed.holder.meta.requires_grad and differentiable.isdisjoint(feed.terms) else tensor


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
    for k, step in reversed(list(enumerate(site.steps))):
        onward |= k in site.match.kept and step.outputs[formula.main].term.differentiated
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
