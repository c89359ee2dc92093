"""Keeps the cut between the two passes from changing a result, in fused and unfused graphs alike.

Inductor removes copies, and AOTAutograd's partitioner merges equal calls and saves an input in place of what is
computed from it. So a write can reach what the backward pass reads, and separate outputs can share memory. To meet an
activation memory budget below 1, the partitioner may repeat any call. Unlike in a checkpoint, a draw then gives other
numbers. The copies that mend this are plain ones: Inductor keeps a copy that is an output of the forward graph.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..expression.functions import named_arguments
from . import sizes
from .ownership import is_view, owner
from .table_sums import widen_table_sums
from .trace import aten_name

aten = torch.ops.aten

_LEAST_BUDGET = 1e-6  # at 0, pins are ignored
_SMALL_BYTES = 1 << 18  # whose copy takes no longer than a launch
_IN_EAGER = "fusion_in_eager"  # a key in the meta of a joint graph's output node


class _InEager(NamedTuple):
    """A piece of memory goes by the name of the node that owns it."""

    results: Sequence[str]  # the memory of each
    read: Set[str]  # by the backward pass
    updated: Mapping[str, str]  # for each input that the graph writes to, the memory of its last value


@dataclass(frozen=True)
class SafePartition:
    backward_follows: bool  # so that nobody writes between the passes

    def observe(self, joint: fx.Graph) -> None:
        results = [owner(x).name if _is_tensor(x) else "" for x in _results(joint)]
        updated = {x.name: y.name for x, y in _updates(joint).items()}
        joint.output_node().meta[_IN_EAGER] = _InEager(results, _read_in_backward(joint), updated)

    def partition(
        self, inner: private.Partitioner, joint: fx.GraphModule, *args: Any, **kwargs: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        if _IN_EAGER not in joint.graph.output_node().meta:  # a pass has made a new graph
            self.observe(joint.graph)
        eager, count = joint.graph.output_node().meta.pop(_IN_EAGER), kwargs["num_fwd_outputs"]
        widen_table_sums(joint.graph)
        budget = private.memory_budget(joint.graph)
        if budget < 1 or not self.backward_follows:
            _pin_small_results(joint.graph, eager.read)
        if budget < 1:
            _pin_draws(joint, budget)
        if not self.backward_follows:  # the partitioner saves these at no cost, which is not so for a copy
            inputs, free = joint.graph.find_nodes(op="placeholder"), kwargs.get("static_lifetime_input_indices") or ()
            kwargs["static_lifetime_input_indices"] = [i for i in free if inputs[i].name in eager.read]
        forward, backward = inner(joint, *args, **kwargs)

        graph = forward.graph
        outputs, saved = _results(graph)[:count], _results(graph)[count:]
        outputs, owners = _separate(graph, outputs, eager)
        exposed = set(_updates(graph))
        if not self.backward_follows:
            exposed |= {node for node, name in owners.items() if name not in eager.read}
        results = (*outputs, *_out_of_reach(saved, exposed, backward.graph))
        if list(results) != _results(graph):
            graph.output_node().args = (results,)
            forward.recompile()
        return forward, backward

    def finish(self, graph: fx.Graph) -> None:
        if eager := graph.output_node().meta.pop(_IN_EAGER, None):  # which `partition` has not seen: it is inference
            outputs = iter(_separate(graph, _results(graph), eager)[0])
            graph.output_node().args = private.tree_map(lambda _: next(outputs), graph.output_node().args)


def _read_in_backward(joint: fx.Graph) -> set[str]:
    """The memory that eager's gradients depend on, whichever kernels it runs."""
    calls = list(filter(private.runs_in_backward, joint.nodes))
    # A checkpoint repeats its calls for its own derivatives. What later calls save of its results, they keep.
    numbers = set(map(private.autograd_number, filter(private.is_checkpointed, joint.nodes)))
    pending, repeated = [x for x in calls if private.autograd_number(x) in numbers], set[fx.Node]()
    while pending:
        found = {x for x in pending.pop().all_input_nodes if private.is_checkpointed(x)} - repeated
        repeated |= found
        pending += found
    return {owner(x).name for node in (*calls, *repeated) for x in node.all_input_nodes if not _is_statistic(x, node)}


def _is_statistic(tensor: fx.Node, reader: fx.Node) -> bool:
    """Whether it may be a batch norm's running statistic, of which some of eager's kernels keep a copy."""
    if "batch_norm" not in aten_name(reader.meta.get("original_aten")) or aten_name(reader.target) == "mul":
        return False  # the derivative multiplies by the weight
    return (source := owner(tensor)).op == "placeholder" and _is_tensor(source) and source.meta["val"].dim() == 1


def _separate(graph: fx.Graph, outputs: Sequence[Any], eager: _InEager) -> tuple[list[Any], dict[fx.Node, str]]:
    """Outputs that share no more memory than in eager, and eager's memory for each node that the caller can reach."""
    owners = {y: eager.updated.get(x.name, y.name) for y, x in _in_place(graph).items()}
    owners |= {node: node.name for node in graph.find_nodes(op="placeholder")}
    copies: dict[tuple[fx.Node, str], fx.Node] = {}

    def apart(node: fx.Node, name: str) -> fx.Node:
        if (node, name) not in copies:
            if not is_view(node):
                copies[node, name] = _clone(node)
            else:
                source = node.all_input_nodes[0]
                base = apart(source, name)
                with graph.inserting_before(graph.output_node()):
                    copies[node, name] = graph.node_copy(node, lambda x: base if x is source else x)
        return copies[node, name]

    pairs = zip(outputs, eager.results, strict=False)
    return [apart(x, name) if name and owners.setdefault(owner(x), name) != name else x for x, name in pairs], owners


def _out_of_reach(saved: Sequence[Any], exposed: Set[fx.Node], backward: fx.Graph) -> list[Any]:
    """The saved values, with copies for those in `exposed` memory."""
    kept = {x.name for x in _updates(backward)}  # a backward pass that writes to an input needs the input itself
    reached = [x for x in saved if _is_tensor(x) and owner(x) in exposed and x.name not in kept]
    small = [x for x in reached if x.op == "placeholder" and _bytes(x) <= _SMALL_BYTES]
    copies = _clone_together(small) if len(small) > 1 else {}
    copies |= {x: _clone(x) for x in reached if x not in copies}
    readers = {x.name: x for x in backward.find_nodes(op="placeholder")}
    for node, copy in copies.items():
        if reader := readers.get(node.name):
            reader.meta = reader.meta | copy.meta
    return [copies.get(x, x) if _is_tensor(x) else x for x in saved]


def _clone(node: fx.Node) -> fx.Node:
    if owner(node) in _in_place(node.graph):  # whose plain clone Inductor would remove
        return _clone_together([node])[node]
    with _inserting_early(node):
        copy = node.graph.call_function(aten.clone.default, (node,))
    copy.meta["val"] = node.meta["val"].detach().clone()
    return copy


def _clone_together(inputs: Sequence[fx.Node]) -> dict[fx.Node, fx.Node]:
    """In one launch, where the clone of each bias would have its own."""
    graph = inputs[0].graph
    with _inserting_early(inputs[0]):
        call = graph.call_function(private.COPIES_OF_EACH, (list(inputs), list(inputs)))
        copies = {x: graph.call_function(operator.getitem, (call, i)) for i, x in enumerate(inputs)}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta["val"].detach().clone()
    call.meta["val"] = [copy.meta["val"] for copy in copies.values()]
    return copies


def _inserting_early(node: fx.Node) -> AbstractContextManager[None]:
    """As soon as the node is there, and so before the graph's writes."""
    place = node.next
    while place.op == "placeholder":
        place = place.next
    return node.graph.inserting_before(place)


def _results(graph: fx.Graph) -> list[Any]:
    return private.tree_leaves(graph.output_node().args)


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)


def _updates(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The inputs that the graph writes to, each with the node that owns its new value."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {node.all_input_nodes[0]: owner(node.all_input_nodes[-1]) for node in writes}


def _in_place(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The new values that Inductor may compute in their input's memory, such as a scatter's, each with the input."""
    return {y: x for x, y in _updates(graph).items() if torch.Tag.pointwise not in getattr(y.target, "tags", ())}


def _pin_small_results(joint: fx.Graph, read: Set[str]) -> None:
    """Where they are smaller than the inputs' copies that would be saved: a table's rows, a cast, or a sum of two.

    The partitioner counts no write for an input that it saves.
    """
    users = defaultdict[fx.Node, set[fx.Node]](set)
    for node in joint.nodes:
        if node.op == "call_function" and owner(node) is node and not isinstance(node.meta.get("val"), torch.SymInt):
            for source in map(owner, node.all_input_nodes):
                users[source].add(node)
    copied = defaultdict[frozenset[fx.Node], float](float)  # the bytes of the inputs that only these calls read
    for source in joint.find_nodes(op="placeholder"):
        if source.name not in read and _is_tensor(source):
            copied[frozenset(users[source])] += _bytes(source)
    for calls, size in copied.items():
        if sum(map(_bytes, calls)) < size:
            for call in calls:
                private.pin(call)


def _bytes(node: fx.Node) -> float:
    """Infinite for what cannot be pinned, or has a size that depends on data."""
    shape: Any = list(map(sizes.example, node.meta["val"].shape)) if _is_tensor(node) else [None]
    return math.inf if None in shape else float(math.prod(shape) * node.meta["val"].itemsize)


def _pin_draws(joint: fx.GraphModule, budget: float) -> None:
    draws = list(filter(_draws, joint.graph.nodes))
    if all(map(_is_tensor, draws)):
        for node in draws:
            private.pin(node)
        private.set_memory_budget(joint, max(budget, _LEAST_BUDGET))
    else:  # such as attention with dropout. The partitioner fails on a pinned call with several results.
        private.set_memory_budget(joint, 1.0)


def _draws(node: fx.Node) -> bool:
    op: Any = node.target
    if not (isinstance(op, private.OpOverload) and torch.Tag.nondeterministic_seeded in op.tags):
        return False
    return bool(named_arguments(op, node.args, node.kwargs).get("dropout_p", 1))
