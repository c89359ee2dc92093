"""Gives each tensor in a trace its term. A node that is not understood becomes a leaf."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from ..expression.functions import all_arguments, is_number
from ..graph import sizes
from ..graph.effects import Schedule, has_effect, live_nodes
from ..graph.trace import TensorMeta, Trace, aten_name
from ..torch_private import OpOverload, reads_data_attribute
from . import axis_ops, composites, gradient_ops, integers, losses, matrices, ordering, row_ops, scatters  # noqa: F401  (for their rules)
from .points import has_images
from .terms import Holder, Indexed, Term, Terms
from .vocabulary import Call, Value, translate

aten = torch.ops.aten

_SPLITS = ("chunk", "split", "split_with_sizes", "unbind", "var_mean", "std_mean", "sort", "topk", "kthvalue")
_SPLIT_OVERLOADS = (
    *(aten.max.dim, aten.min.dim, aten.median.dim, aten.tensor_split.sections),
    *(aten.adaptive_max_pool1d.default, aten.adaptive_max_pool2d.default),
)


def lift(trace: Trace, schedule: Schedule, trusting: bool = False) -> Terms:
    """A tensor that is read after a barrier or a write is a new leaf there, so that no match spans either.

    `trusting` ignores both. Those terms may be wrong, and only serve to explain a miss.
    """
    lifter = _Lifter(trace, schedule, trusting)
    for node in trace.graph.nodes:
        lifter.visit(node)
    lifter.terms.mark_live()
    return lifter.terms


class _Lifter:
    def __init__(self, trace: Trace, schedule: Schedule, trusting: bool) -> None:
        self.terms = Terms(has_images(trace))
        self._trace, self._schedule, self._trusting = trace, schedule, trusting
        self._live = live_nodes(trace)
        self._values: dict[fx.Node, tuple[Hashable, Indexed]] = {}  # with the time at which each held

    def visit(self, node: fx.Node) -> None:
        self.terms.node, self.terms.stretch = node, 0 if self._trusting else self._schedule.stretch[node]
        meta, call = self._trace.tensor(node), self._as_call(node)
        result = self._translate(call, self._is_hooked(node)) if call else None
        if meta and call and result:
            self.terms.computed[node] = result
            self._hold(node, meta, result, [value.indexed.term for value in call.values()])
        elif node in self._live and not self._is_split(node):
            if call:
                self.terms.arguments[node] = {x: self._values[x][1] for x in node.all_input_nodes if x in self._values}
            for used in node.all_input_nodes:
                if self._is_split(used):
                    used = used.all_input_nodes[0]
                if used in self._values:
                    term = self._values[used][1].term
                    term.readers.append(node)
                    term.differentiated |= not _gives_indices(node, meta)

    def _is_hooked(self, node: fx.Node) -> bool:
        """A hook sees the gradient from all of its tensor's users, earlier ones too, and from no other's."""
        meta = self._trace.tensor(node)
        return bool(meta and meta.requires_grad) and not self._trace.hooks.isdisjoint(node.users)

    def _translate(self, call: Call, hooked: bool) -> Indexed | None:
        """A hooked tensor has a term to itself, or none if it is a view or a copy."""
        self.terms.apart, known = hooked, len(self.terms.all)
        result = translate(self.terms, call)
        self.terms.apart = False
        is_view = self._trace.storages(self.terms.node) <= self._trace.storages(self.terms.node.all_input_nodes)
        return None if hooked and result and (is_view or result.term.serial < known) else result

    def _is_split(self, node: fx.Node) -> bool:
        """Such a node gives several tensors of its first argument. Each is lifted at its getitem."""
        if node.target is aten.tensor_split.indices:  # whose pieces may overlap
            cuts: Any = node.args[1]
            return all(isinstance(x, int) for x in cuts) and [0, *cuts] == sorted([0, *cuts])
        return aten_name(node.target) in _SPLITS or node.target in _SPLIT_OVERLOADS

    def _as_call(self, node: fx.Node) -> Call | None:
        meta, called, piece = self._trace.tensor(node), node, None
        if meta and node in self._trace.literals:
            return Call(aten.scalar_tensor.default, [self._trace.literals[node], *[None] * 4], meta, None)
        if meta and node.target is aten._to_copy.default and is_number(node.args[0]):  # as `vmap` writes a number
            return Call(aten.scalar_tensor.default, [node.args[0], *[None] * 4], meta, None)
        if node.target is operator.getitem and node in self._trace.pure and _is_known(meta):
            x = self._trace.tensor(node.args[0])
            if meta and x and _is_known(x) and (indices := row_ops.listed_index(len(x.shape), node.args[1])):
                return Call(aten.index.Tensor, [self._read(node.all_input_nodes[0]), indices], meta, None)
        if node.target is operator.getitem and self._is_split(node.all_input_nodes[0]):
            called, piece = node.args  # type: ignore[assignment]
        op = self._trace.twins.get(called, called.target) if self._trusting else called.target
        op = aten.detach.default if reads_data_attribute(called) else op
        acts = op is called.target and has_effect(called) and called not in self._trace.pure
        if not _is_known(meta) or not isinstance(op, OpOverload) or acts:
            return None
        inputs = [self._trace.meta[x] for x in called.all_input_nodes]
        if not all(isinstance(x, torch.SymInt) or sizes.is_derived(x) or _is_known(x) for x in inputs):
            return None
        arguments = fx.map_arg(all_arguments(op, called.args, called.kwargs), self._read)
        assert meta is not None
        pieces = None if piece is None else self._trace.meta[called][:piece]
        return Call(op, list(arguments), meta, pieces)  # type: ignore[arg-type]

    def _version(self, meta: TensorMeta) -> int:
        now = self._schedule.position[self.terms.node]
        return sum(self._schedule.position[write] < now for write in self._schedule.writes[meta.storage])

    def _time(self, meta: TensorMeta) -> Hashable:
        return None if self._trusting else (self.terms.stretch, self._version(meta))

    def _read(self, node: fx.Node) -> Any:
        meta = self._trace.tensor(node)
        if meta is None:
            return self._trace.meta[node]
        time, known = self._values.get(node, ("never", None))
        if known is None or time != self._time(meta):
            if known is not None:
                known.term.readers.append(self.terms.node)
                known.term.differentiated = True
            dims = sizes.real_dims(meta.shape)
            leaf = self.terms.make("leaf", (), [meta.shape[dim] for dim in dims], meta.dtype, (node, self._time(meta)))
            leaf.node = node
            self.terms.leaves.setdefault(node, Indexed(leaf, dims))
            self._hold(node, meta, Indexed(leaf, dims), [leaf])
        return Value(self._values[node][1], meta)

    def _hold(self, node: fx.Node, meta: TensorMeta, value: Indexed, given: list[Term]) -> None:
        # The users of a hooked tensor read it as a new leaf, so that no match has it as an inner value.
        self._values[node] = "never" if value.term.op != "leaf" and self._is_hooked(node) else self._time(meta), value
        if value.term.op != "const":
            is_piece = node.target is operator.getitem and self._is_split(node.all_input_nodes[0])
            read = (node.all_input_nodes[0] if is_piece else node).all_input_nodes
            computes = value.term not in given and meta.storage not in self._trace.storages(read)
            exact = len(value.axes) == len(sizes.real_dims(meta.shape))
            (value.term.holders if exact else value.term.repeaters).append(
                Holder(node, meta, value.axes, self._version(meta), computes)
            )


def _gives_indices(node: fx.Node, meta: TensorMeta | None) -> bool:
    return meta is not None and meta.dtype == torch.int64 and not has_effect(node)


def _is_known(meta: Any) -> bool:
    """A size such as `n // 8` that is now 1 has an axis in some tensors, and in others has become a plain 1."""
    if not isinstance(meta, TensorMeta):
        return False
    return all(sizes.example(size) not in (None, 1) for size in meta.shape if sizes.is_dynamic(size))
