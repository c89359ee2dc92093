"""Traces a span into plain ATen calls, with its derivatives written out and its `vmap`s as dims.

The trace is taken below autograd. Made again above it, the calls have the gradients that the span has in eager.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..torch_private import OpOverload, TorchDispatchMode, tree_leaves, tree_map_only
from . import sizes
from .spans import Span
from .tangents import basis_vector, tangent_count
from .tidy import note_origin, tidied
from .trace import TensorMeta, aten_op, is_strided, storages_of

aten = torch.ops.aten

_NAMESPACES = ("aten", "prim", "prims")  # the last two only compute shapes and devices
_KEEPING_DETACH = {aten.detach.default: lambda x: NotImplemented}  # which a trace would else write as an alias
_MOST_COPIES = 16  # of one call, where unrolled `vmap`s are nested


class Refused(Exception):
    """The message goes on from the name of the span."""


class Flat(NamedTuple):
    """The graph takes the values that it was traced on, and gives the span's outputs."""

    graph: fx.Graph
    is_unrolled: bool


def flatten(span: Span, inputs: Mapping[fx.Node, Any], values: Mapping[fx.Node, Any], unrolls: bool) -> Flat:
    """The span's `inputs` are numbers, or nodes of another graph that have these `values`.

    Call it inside `faking`, in the modes in which the span starts. Each call's meta has its `ORIGIN`.
    """
    if reason := span.obstacle:
        raise Refused(reason)
    given = list(values.values())
    tensors = (x for x in tree_leaves(given) if isinstance(x, Tensor))
    if not all(is_strided(x) and None not in map(sizes.example, x.shape) for x in tensors):
        raise Refused("reads a tensor that is not strided, or whose sizes depend on data")
    runner, has_grad = _Runner(_MOST_COPIES if unrolls else 0), torch.is_grad_enabled()

    def run(*fakes: Any) -> list[Any]:
        traced = dict(zip(values, fakes, strict=True))
        runner.values = {node: fx.map_arg(copy, traced.__getitem__) for node, copy in inputs.items()}
        with private.leaving_transforms(), runner.mode:
            runner.run(span.nodes)
            if torch.is_grad_enabled() != has_grad:
                raise Refused("ends in another grad mode than it starts in")
        results = [_as_tuples(runner.values[node]) for node in span.outputs]
        if runner.has_unrolled:
            results = list(map(_strided_like, results, (node.meta.get("example_value") for node in span.outputs)))
            note_origin(private.running_trace(), span.nodes[-1])
        if not has_grad and any(isinstance(x, Tensor) and x.grad_fn for x in tree_leaves(results)):
            raise Refused("switches grad mode on for its results")
        return results

    try:
        with torch.autograd.set_multithreading_enabled(False):
            fakes = tree_map_only(Tensor, _fake_like, given)
            graph = tidied(private.trace(run, fakes, pre_dispatch=False, decompositions=_KEEPING_DETACH))
    except (Refused, private.RestartAnalysis):
        raise
    except Exception as error:
        if runner.has_unrolled:  # a view may rely on the layout that `vmap` gives
            return flatten(span, inputs, values, unrolls=False)
        headline = str(error).partition("\n")[0]
        raise Refused(f"cannot be traced by itself ({type(error).__name__}: {headline})") from error
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and not aten_op(node.target):
            raise Refused(f"calls `{node.target}`, which is no ATen op")
    if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        _check_casts(graph, given)
    return Flat(graph, runner.has_unrolled)


def _fake_like(x: Tensor) -> Tensor:
    return TensorMeta.of(x).fake().requires_grad_(x.requires_grad)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, tuple | list) else value


def _strided_like(value: Any, example: Any) -> Any:
    """With the strides that Dynamo saw. They decide whether a later view works, and whether a `reshape` copies."""
    if isinstance(value, tuple):
        return tuple(map(_strided_like, value, example))
    if not isinstance(value, Tensor) or TensorMeta.of(value).laid_out_like(TensorMeta.of(example)):
        return value
    if _has_gaps(example):
        known: list[Any] = [x for x in value.shape if isinstance(x, torch.SymInt)]
        strides = [sizes.rebuilt(x, known) for x in example.stride()]
        return torch.empty_strided(value.shape, strides, dtype=value.dtype, device=value.device).slice_scatter(
            value, -1
        )
    if _memory_order(value) == (order := _memory_order(example)):
        return value
    dims = [*(dim for dim in range(-value.dim(), 0) if dim not in order), *order]
    return value.permute(dims).contiguous().permute([dims.index(dim) for dim in sorted(dims)])


def _has_gaps(x: Tensor) -> bool:
    """As a slice of the columns has."""
    steps = [(sizes.size_hint(x.stride(dim)), sizes.size_hint(x.shape[dim])) for dim in sizes.real_dims(x.shape)]
    reach = sum(stride * (length - 1) for stride, length in steps)
    return all(map(all, steps)) and reach >= math.prod(length for _, length in steps)


def _memory_order(x: Tensor) -> list[int]:
    return sorted(sizes.real_dims(x.shape), key=lambda dim: -sizes.size_hint(x.stride()[dim]))


def _check_casts(graph: fx.Graph, given: Sequence[Any]) -> None:
    """The calls have their casts already. Autocast would add others where it does not see a call in eager."""

    def dtypes(value: Any) -> list[torch.dtype]:
        return [x.dtype for x in tree_leaves(value) if isinstance(x, Tensor)]

    fakes = tree_map_only(Tensor, lambda x: TensorMeta.of(x).fake(), given)
    values = dict(zip(graph.find_nodes(op="placeholder"), fakes, strict=True))
    for node in (node for node in graph.nodes if node.op == "call_function"):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)
        if "val" in node.meta and dtypes(values[node]) != dtypes(node.meta["val"]):
            raise Refused(f"has a call of `{node.target}` that autocast would cast again")


class _AboveAutograd(TorchDispatchMode):
    """Has the calls say what autograd knows: where a gradient stops, and where it only seems to."""

    def __init__(self) -> None:
        super().__init__()
        self.written: set[Hashable] = set()
        self._has_grad = torch.is_grad_enabled()
        self._detached: dict[Tensor, Tensor] = {}  # each with the tensor that it was detached from

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.detach.default:
            self._detached[result := op(*args)] = args[0]
            return result
        if op.namespace not in _NAMESPACES:
            raise Refused(f"calls `{op}`, which is no ATen op")
        given, (args, kwargs) = args, tree_map_only(Tensor, self._as_differentiated, (args, kwargs or {}))
        if aten_op(op) and private.schema(op).is_mutable:
            if not given or given[0] is not args[0]:
                raise Refused("writes to a tensor without its gradient")
            self.written |= storages_of((args[0], kwargs.get("out")))
        return op(*args, **kwargs)

    def _as_differentiated(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return aten.detach.default(x) if x.requires_grad and self._has_grad else x
        if x not in self._detached or x.grad_fn is None:
            return x
        # Autograd saves a result detached, and then gives it its history back.
        original = self._detached[x]
        while original.grad_fn is not x.grad_fn:
            if original not in self._detached:
                raise Refused("writes to a detached tensor")
            original = self._detached[original]
        return original


class _Runner:
    """A `vmap` over a few tangents runs once for each. They then have the rows of the values that they belong to."""

    def __init__(self, copies: int) -> None:
        self.values: dict[fx.Node, Any] = {}
        self.mode, self.has_unrolled = _AboveAutograd(), False
        self._copies = copies  # that may still be made
        self._turns: dict[int, int] = {}  # of the unrolled `vmap`s, by their levels

    def run(self, nodes: Sequence[fx.Node]) -> None:
        done = 0
        for i, node in enumerate(nodes):
            if i < done:
                continue
            self._run_node(node)
            if private.enters_vmap(node):
                body, level, (size, randomness) = _body(nodes[i:]), self.values[node], self._arguments(node)[0]
                if randomness == "error" and 0 < (count := tangent_count(body, level, size)) <= self._copies:
                    self._unroll(body, level, count)
                    done = i + 1 + len(body)

    def _unroll(self, body: Sequence[fx.Node], level: int, count: int) -> None:
        known = [private.unwrapped(x) for x in tree_leaves(list(self.values.values())) if isinstance(x, Tensor)]
        earlier, written, copies = dict(self.values), self.mode.written, self._copies
        self.mode.written, self._copies = set(), copies // count
        self.has_unrolled |= count > 1
        pieces = defaultdict(list)
        for self._turns[level] in range(count):
            self.values = dict(earlier)
            self.run(body)
            for node in (node for node in body if private.unbatches(node) == level):
                pieces[node].append(self.values[node])
        if self.mode.written & storages_of(known):
            raise Refused("writes to one tensor for all of its tangents")
        for node, each in pieces.items():
            self.values[node] = torch.stack(each, self._arguments(node)[0][-1])
            note_origin(private.running_trace(), node)
        self.mode.written, self._copies = self.mode.written | written, copies
        del self._turns[level]

    def _arguments(self, node: fx.Node) -> Any:
        return fx.map_arg((node.args, node.kwargs), self.values.__getitem__)

    def _run_node(self, node: fx.Node) -> None:
        args, kwargs = self._arguments(node)
        if (level := private.batches(node)) in self._turns:
            vector = basis_vector(node, self.values, self._turns[level])
            self.values[node] = args[0].select(args[1], self._turns[level]) if vector is None else vector
        elif private.unbatches(node) in self._turns:
            self.values[node] = args[0]
        elif isinstance(node.target, str):
            self.values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            self.values[node] = node.target(*args, **kwargs)
        note_origin(private.running_trace(), node)


def _body(nodes: Sequence[fx.Node]) -> Sequence[fx.Node]:
    """What lies inside the transform that the first node starts."""
    depth = 0
    for i, node in enumerate(nodes):
        if not (depth := depth + private.transforms_entered(node)):
            return nodes[1:i]
    return []
