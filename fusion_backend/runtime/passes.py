"""The forward and the backward graph of a function, and an `autograd.Function` that runs them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, takewhile
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..graph.gradient_flow import Reads
from ..graph.sizes import symbolic
from ..graph.trace import TensorMeta, aten_name
from .execution import Executable
from .higher import ForwardCalls, Walk, mark_tracked, reshaped_result, why_only_first
from .idle import Gradients, only_real, with_stand_ins
from .pullback import Tensors, Watched, are_needed, final, histories, history_of, mark_read, refuse_hooks
from .specialise import Values, evaluated, inline_sizes, with_sizes

# Without autograd these do nothing, unless they change the layout.
_IDLE = ("alias", "detach", "expand", "permute", "view", private.UNTRACKED_VIEW)


@dataclass(frozen=True)
class Passes:
    forward: fx.Graph  # gives the outputs, and then what is saved
    backward: fx.Graph  # takes the saved tensors, and then the outputs' gradients
    gradients: Sequence[Sequence[Any] | None]  # the strides that it expects for each output's
    tracked: Sequence[bool]  # whether each input needs a gradient
    refusal: str  # why it has only a first derivative, or ""
    reads: Reads  # its `pointwise` outputs are saved, so that a higher derivative can pass through them

    @staticmethod
    def traced(module: fx.GraphModule, inputs: Sequence[Any], reads: Reads) -> Passes | None:
        """None unless the outputs are new tensors, and some have a gradient. Call it inside `faking`, with fakes."""
        gradients: list[TensorMeta | None] = []

        def both(*values: Any) -> tuple[Sequence[Any], ...]:
            outputs, tensors = module.forward(*values), [x for x in values if isinstance(x, Tensor)]
            meta = [TensorMeta.of(y) for y in outputs if isinstance(y, Tensor)]
            fresh = {y.storage for y in meta} - {TensorMeta.of(x).storage for x in tensors}
            if len(fresh) < len(outputs) or not any(y.requires_grad for y in meta):
                return (), (), ()
            gradients[:] = (TensorMeta.of(torch.empty_like(y)) if y.requires_grad else None for y in outputs)
            given = [each.fake() for each in gradients if each]
            graded, tracked = ([x for x in each if x.requires_grad] for each in (outputs, tensors))
            with torch.autograd.set_multithreading_enabled(False), torch.autograd.set_detect_anomaly(False):
                grads = iter(torch.autograd.grad(graded, tracked, given, allow_unused=True))
            return outputs, given, [next(grads) if x.requires_grad else None for x in tensors]

        graph = private.trace(both, inputs, pre_dispatch=False)
        inline_sizes(graph)
        mark_tracked(graph, tracked := [x.requires_grad for x in inputs if isinstance(x, Tensor)])
        drop_idle_calls(graph)
        if not gradients:
            return None
        results: Any = graph.output_node().args[0]
        strides = [None if x is None else tuple(map(symbolic, x.strides)) for x in gradients]
        (outputs, given, grads), refusal = results, why_only_first(module.graph)
        kept = [i for i in reads.pointwise if not refusal and reshaped_result(outputs[i])]
        reads = Reads(reads.leaves, kept, [i for i in reads.pointwise + reads.others if i not in kept and not refusal])
        return Passes(*_split(graph, outputs, given, grads, kept), strides, tracked, refusal, reads)

    def function(self, executable: Callable[[fx.Graph], Executable], values: Values) -> Callable[..., Any]:
        forward = executable(with_sizes(self.forward, values)).run
        backward = executable(with_sizes(self.backward, values)).consume
        count, graded = len(self.gradients), [x is not None for x in self.gradients]
        constant, strides = [not x for x in graded], [x for x in evaluated(self.gradients, values) if x is not None]

        makers: dict[int, Callable[[], Tensor]] = {}  # which take microseconds to find

        def zeros(ctx: Any, i: int) -> Tensor:
            return (makers.get(i) or makers.setdefault(i, private.zeros_maker(ctx, i)))()

        def arguments(ctx: Any, saved: Sequence[Tensor], grads: Sequence[Any]) -> list[Tensor]:
            if count > 1:
                grads = [zeros(ctx, i) if x is None and graded[i] else x for i, x in enumerate(grads)]
            return [*saved, *map(_with_strides, compress(grads, graded), strides)]

        again = _Again(self, values, lambda *given: backward(arguments(*given)))
        unsaved, watched = again.unsaved, self.reads.others

        class FusedGraph(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
                results = forward(inputs)
                ctx.save_for_backward(*results[count:])
                ctx.mark_non_differentiable(*compress(results, constant))
                ctx.unsaved = [history_of(inputs[i]) for i in unsaved]
                if count > 1:  # a higher derivative leaves out what only the other outputs depend on
                    ctx.set_materialize_grads(False)
                return tuple(results[:count])

            @staticmethod
            @torch.compiler.disable
            def backward(ctx: Any, *grads: Tensor) -> Any:
                if torch.is_grad_enabled():
                    return again.gradients(ctx, grads)
                tensors = arguments(ctx, ctx.saved_tensors, grads)
                private.release_saved_tensors(ctx)
                if not private.retains_graph():
                    ctx.unsaved = None
                return tuple(backward(tensors))

        def watching(*inputs: Tensor) -> Any:
            outputs = FusedGraph.apply(*inputs)
            if node := outputs[watched[0]].grad_fn:
                node.watched = {i: Watched(outputs[i]) for i in watched}
            return outputs

        return watching if watched else FusedGraph.apply


class _Again:
    """The gradients under `create_graph`. They need each input's history, so the `unsaved` ones are held for that."""

    def __init__(self, passes: Passes, values: Values, first: Callable[..., Sequence[Any]]) -> None:
        results: Any = passes.forward.output_node().args[0]
        count, inputs = len(passes.gradients), passes.forward.find_nodes(op="placeholder")
        places = {x: i for i, x in enumerate(results[count:])}
        self._saved = {i: places[x] for i, x in enumerate(inputs) if x in places}
        self.unsaved = [i for i, is_tracked in enumerate(passes.tracked) if is_tracked and i not in self._saved]
        self._first, self._refusal, self._reads = first, passes.refusal, passes.reads
        self._calls = functools.cache(lambda: ForwardCalls(passes.forward, values, count, passes.reads.pointwise))

    def gradients(self, ctx: Any, grads: Tensors) -> Gradients:
        saved, nodes = ctx.saved_tensors, [node for node, _ in ctx.next_functions]
        found = {i: saved[at] for i, at in self._saved.items()} | dict(zip(self.unsaved, ctx.unsaved, strict=True))
        sources = list(map(found.get, range(len(nodes))))
        if not self._refusal:
            try:
                return self._walk(ctx, saved, sources, nodes, only_real(grads))
            except NotImplementedError as error:
                self._refusal = str(error)
        with torch.no_grad():
            gradients = self._first(ctx, saved, grads)
        return final(gradients, self._refusal, [*sources, *grads])

    def _walk(
        self, ctx: Any, saved: Sequence[Tensor], sources: Tensors, nodes: Sequence[Any], grads: Tensors
    ) -> Gradients:
        mark_read(nodes[i] for i in self._reads.leaves)
        needed = are_needed(sources, nodes)
        gradients = Walk(self._calls(), histories(sources, nodes), saved).gradients(grads, needed)
        if self._reads.others:
            refuse_hooks(gradients, [y for i, y in ctx.watched.items() if grads[i] is not None])
        return with_stand_ins(gradients, needed, ctx.next_functions)


def _with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def memory_of(nodes: Iterable[fx.Node]) -> set[Hashable]:
    return {TensorMeta.of(node.meta["val"]).storage for node in nodes}


def drop_idle_calls(graph: fx.Graph, kept: Iterable[fx.Node] = ()) -> None:
    """Apart from those that give a view of the memory behind one of the `kept` nodes."""
    spared = memory_of(kept)
    for node in graph.nodes:
        if aten_name(node.target) in _IDLE:
            given, result = (TensorMeta.of(x.meta["val"]) for x in (node.all_input_nodes[0], node))
            if result.laid_out_like(given) and result.storage not in spared:
                node.replace_all_uses_with(node.all_input_nodes[0])
    graph.eliminate_dead_code()


def _split(
    graph: fx.Graph,
    outputs: Sequence[fx.Node],
    given: Sequence[fx.Node],
    grads: Sequence[fx.Node | None],
    kept: Sequence[int],
) -> tuple[fx.Graph, fx.Graph]:
    """The backward pass begins where the outputs' gradients are `given`. The `kept` outputs are saved in any case."""
    earlier = list(takewhile(lambda node: node is not given[0], graph.nodes))
    later = [node for node in list(graph.nodes)[len(earlier) : -1] if node not in given]
    read = {*grads, *(outputs[i] for i in kept), *(x for node in later for x in node.all_input_nodes)}
    saved = [node for node in earlier if node in read]

    forward, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in earlier:
        copies[node] = forward.node_copy(node, copies.__getitem__)
    # Autograd forbids writes to a view that a `Function` returns, and has an obscure error for one that it saves.
    results = {x: _detached(copies[x]) if _is_view(x) else copies[x] for x in dict.fromkeys((*outputs, *saved))}
    forward.output(tuple(results[x] for x in (*outputs, *saved)))

    backward = fx.Graph()
    copies = {node: backward.placeholder(node.name) for node in (*saved, *given)}
    for node, copy in copies.items():
        copy.meta = node.meta
    for node in later:
        copies[node] = backward.node_copy(node, copies.__getitem__)
    backward.output(tuple(grad and copies[grad] for grad in grads))
    return forward, backward


def _detached(node: fx.Node) -> fx.Node:
    result = node.graph.call_function(torch.ops.aten.detach.default, (node,))
    result.meta = node.meta
    return result


def _is_view(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))
