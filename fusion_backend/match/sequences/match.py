"""A sequence of calls as a match."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from ... import torch_private as private
from ...expression.expression import Expression
from ...expression.functions import named_arguments
from ...graph import sizes
from ...graph.effects import Schedule, is_barrier, written_arguments
from ...graph.naming import describe
from ...graph.trace import CONVOLUTIONS, Trace, aten_name
from ...index import layout
from ...index.terms import Terms
from ..protocol import Match
from ..storing import is_read_from_memory, is_stored, is_view_of
from ..writer import Writer, Written
from .pattern import POINTWISE, Call, CallSequence, SequencePattern


@dataclass(frozen=True)
class Link:
    """A call, or some pointwise code that ends at `node`."""

    node: fx.Node
    result: fx.Node
    members: tuple[fx.Node, ...]
    expression: Expression | None = None
    operands: tuple[tuple[fx.Node, int], ...] = ()  # each with the dims of size 1 that it needs at its end
    shares: bool = False  # whether its first argument has other users

    @property
    def name(self) -> str:
        return POINTWISE if self.expression else aten_name(self.node.target)

    @property
    def inputs(self) -> list[fx.Node]:
        """Apart from the first argument."""
        if self.expression:
            return [node for node, _ in self.operands]
        return [x for x in private.tree_leaves((self.node.args[1:], self.node.kwargs)) if isinstance(x, fx.Node)]


class SequenceMatch(Match):
    pattern: SequencePattern
    may_keep_calls = True

    def __init__(
        self,
        pattern: SequencePattern,
        start: fx.Node,
        links: Sequence[Link],
        trace: Trace,
        terms: Terms,
        schedule: Schedule,
    ) -> None:
        self.pattern, self.links, self._trace, self._schedule = pattern, tuple(links), trace, schedule
        self.node, self.result = links[0].node, links[-1].result
        self.members = list(dict.fromkeys(node for link in links for node in link.members))
        self.inner = self.claims = frozenset(
            terms.computed[node].term for node in self.members if node in terms.computed
        )
        self.nodes = frozenset(self.members)
        self.input, self.device = start, trace.meta[self.result].device
        self.shared = [link.result for link, following in pairwise(links) if following.shares]
        self.inputs = list(dict.fromkeys(x for link in links for x in link.inputs if trace.tensor(x)))
        with private.faking(trace.mode):
            nodes = start, *self.inputs, *(link.result for link in links)
            self._fakes = {x: trace.meta[x].fake() for x in nodes}
            for node, tensor in self._fakes.items():
                tensor.requires_grad_(trace.meta[node].requires_grad)

        # It runs in the place of all its members, so it waits for whatever else they wait for.
        self.given, self.replaced, self.before = [self.input, *self.inputs], self.members, list(self.members)
        self.hidden = self.nodes - {self.result, *self.shared}
        self.reads = {x.term for node in self.given if (x := terms.value(node))}
        self.after = [x for node in self.members for x in schedule.awaited(node, 0) if x not in self.members]

    @property
    def summary(self) -> str:
        names = [name for link in self.links for name in _names(link)]
        return f"{' → '.join(names)}, {' x '.join(map(str, self._trace.meta[self.links[0].result].shape))}"

    @property
    def read_as(self) -> torch.dtype:
        trace, own = self._trace, self._trace.meta[self.result].dtype
        dtypes = {
            trace.meta[user].dtype
            if aten_name(user.target) in CONVOLUTIONS and self.result not in user.args[1:]
            else own
            for user in self.result.users
        }
        return dtypes.pop() if len(dtypes) == 1 else own

    def problem(self) -> str | None:
        """Why the match cannot be replaced."""
        if obstacle := self._schedule.obstacle(self.after, self.before):
            if obstacle not in self._schedule.position:
                return "it needs another match, which cannot run until a part of this one has"
            if is_barrier(self._trace, obstacle):
                return f"{describe(obstacle)} may change tensors or modes"
            return f"it needs {describe(obstacle)}, which cannot run until a part of the pattern has"
        if any(self._trace.meta[x].device != self.device for x in self.given):
            return "its tensors are on different devices"
        with private.faking(self._trace.mode):
            return self.pattern.check(self.sequence(self._fakes)) or self._conflict() or self._lost_gradient()

    def _conflict(self) -> str | None:
        """A replacement may order its reads and writes otherwise, and save what the model's calls do not."""
        written = [x for node in self.members for x in written_arguments(node)]
        given = [x for node in self.members for x in private.tree_leaves((node.args, node.kwargs))]
        for x in written:
            if sum(self._trace.storages(other) == self._trace.storages(x) for other in given) > 1:
                return f"it writes to {describe(x)}, whose memory it uses a second time"
        if not self._trace.meta[self.result].requires_grad:
            return None
        images = [x for link in self.links for x, _ in link.operands]
        images += [] if aten_name(self.node.target) in CONVOLUTIONS else [self.input]
        for x in (*self.inputs, *images):
            if x not in written and (writes := self._schedule.writes_after(self._trace.meta[x].storage, self.node)):
                return f"{describe(writes[0])} writes to a tensor that the backward pass would need"
        if barrier := next(filter(None, map(self.barrier_given, images)), None):
            return f"{describe(barrier)} may write to a tensor that the backward pass would need"
        return None

    def _lost_gradient(self) -> str | None:
        for x in (x for x in self.shared if self._trace.meta[x].requires_grad):
            if (barrier := self.barrier_given(x)) and barrier.target is not operator.setitem:
                return f"{describe(barrier)} may ask for the gradient of {describe(x)}, which the kernel hides"
            if self.result not in self._schedule.differentiated:
                return f"only {describe(x)} gets a gradient, and not what follows it"
        return None

    def _is_whole(self, operand: fx.Node, link: Link) -> bool:
        return sizes.all_equal(self._trace.meta[operand].shape, self._trace.meta[link.result].shape)

    def barrier_given(self, node: fx.Node) -> fx.Node | None:
        """A barrier after the sequence that is handed the node's memory, and so may write to it."""
        trace, later = self._trace, self._schedule.barriers[self._schedule.stretch[self.node] : -1]
        return next((x for x in later if trace.meta[node].storage in trace.storages(x.all_input_nodes)), None)

    def starts(self) -> bool:
        return self.pattern.starts(self._call(self.links[0], self._fakes))

    def slower(self) -> str | None:
        with private.faking(self._trace.mode):
            return self.pattern.slower(self.sequence(self._fakes))

    def rewrite(self, writer: Writer) -> Sequence[Written]:
        def replacement(x: Tensor, *tensors: Tensor) -> list[Tensor]:
            found = self.pattern.rewrite(self.sequence(dict(zip(self.inputs, tensors, strict=True))), x)
            *shared, result = [found] if isinstance(found, Tensor) else found
            results = *shared, result if result.dtype == self.read_as else result.to(self.read_as)
            # The model's tensors were no views, with which autograd is stricter.
            return [y if private.base(y) is y else private.untracked_view(y) for y in results]

        arguments = [self._trace.meta[x] for link in self.links for x in link.inputs]
        symbolic = [x for x in arguments if isinstance(x, torch.SymInt)]
        return writer.splice(replacement, list(map(writer.in_any_layout, self.given)), self.node, symbolic)

    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written]) -> None:
        meta, result = self._trace.meta[node], dict(zip([*self.shared, self.result], results, strict=True)).get(node)
        if result is None:
            return writer.copy(node, idle=True)
        if node in self.shared and not meta.requires_grad:  # though what is computed from it may
            (result,) = writer.splice(lambda x: [x.detach()], [result], node)
        (conformed,) = writer.splice(lambda x: [layout.conform(x, meta)], [result], node)
        writer.replace(node, conformed, None if self.barrier_given(node) else result)

    def sequence(self, tensors: Mapping[fx.Node, Tensor]) -> CallSequence:
        """With these tensors for the inputs."""
        trace, calls = self._trace, [self._call(link, tensors) for link in self.links]
        any_layout = not any(is_barrier(trace, x) or is_view_of(trace, x, self.result) for x in self.result.users)
        whole = [x for link in self.links for x, _ in link.operands if self._is_whole(x, link)]
        return CallSequence(
            calls,
            any_layout,
            self.read_as,
            stored=is_read_from_memory(trace, self.result),
            input=self._fakes[self.input],
            input_stored=is_stored(trace, self.input),
            operands_stored=all(is_stored(trace, x) for x in whole),
        )

    def _call(self, link: Link, tensors: Mapping[fx.Node, Tensor]) -> Call:
        result, op, shared = self._fakes[link.result], link.node.target, link.result in self.shared
        if link.expression:
            operands = [tensors[x][(..., *[None] * units)] if units else tensors[x] for x, units in link.operands]
            return Call(POINTWISE, None, {"expression": link.expression, "operands": operands}, result, shared)

        def value(node: fx.Node) -> Any:
            known = tensors[node] if node in tensors else self._trace.meta[node]
            return sizes.simplified(known) if isinstance(known, torch.SymInt) else known

        assert isinstance(op, private.OpOverload)
        _, *others = named_arguments(op, link.node.args, link.node.kwargs).items()
        return Call(link.name, op, {name: fx.map_arg(x, value) for name, x in others}, result, shared)


def _names(link: Link) -> list[str]:
    if link.expression is None:
        return [link.name]
    functions = [function for function, _ in link.expression.statements]
    return functions if len(functions) <= 1 else [POINTWISE]
