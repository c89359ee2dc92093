"""What a node does besides computing its value, and the order that this imposes.

Dynamo's graph is not functional: it writes to tensors, draws random numbers and switches modes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import networkx as nx
import torch
from torch import fx

from ..expression.functions import all_arguments
from ..torch_private import OpOverload, schema
from .trace import TensorMeta, Trace, aten_name, aten_op

# These norms update their running statistics, although their schemas do not say so.
RUNNING_STATISTICS = ("running_mean", "running_var")


def written_arguments(node: fx.Node) -> list[Any]:
    """Empty unless it calls an ATen op: any other call is a barrier."""
    op = aten_op(node.target)
    return [] if op is None else written_by(op, node)


def written_by(op: OpOverload, node: fx.Node) -> list[Any]:
    """The arguments that this call of `op` writes to."""
    arguments = list(zip(schema(op).arguments, all_arguments(op, node.args, node.kwargs), strict=True))
    evaluates = any(declared.name in ("training", "train") and value is False for declared, value in arguments)
    evaluates |= aten_name(op).endswith("_no_training")
    undeclared = RUNNING_STATISTICS if aten_op(op) and not evaluates else ()
    return [
        value
        for declared, value in arguments
        if value is not None and (declared.is_write or declared.name in undeclared)
    ]


def is_random(node: fx.Node) -> bool:
    op = aten_op(node.target)
    if op is torch.ops.aten.scaled_dot_product_attention.default:
        return bool(all_arguments(op, node.args, node.kwargs)[4] != 0)  # its dropout
    return op is not None and torch.Tag.nondeterministic_seeded in op.tags


def _is_sequenced(node: fx.Node) -> bool:
    """Random draws, and calls made for their effect alone such as assertions, keep their order."""
    op = aten_op(node.target)
    return is_random(node) or (op is not None and not schema(op).returns)


def has_effect(node: fx.Node) -> bool:
    return aten_op(node.target) is None or _is_sequenced(node) or bool(written_arguments(node))


def is_barrier(trace: Trace, node: fx.Node) -> bool:
    """Whether the node may do anything: a hook, a switch of grad mode or autocast, a higher-order or custom op."""
    if node.op in ("placeholder", "get_attr") or node in trace.pure:
        return False
    op = aten_op(node.target)
    return op is None or torch.Tag.inplace_view in op.tags


def live_nodes(trace: Trace) -> set[fx.Node]:
    """The nodes that have an effect or lead to one."""
    live: set[fx.Node] = set()
    for node in reversed(trace.graph.nodes):
        # Dynamo's own pure nodes stay, since they may define symbols that later passes look for.
        removable = "example_value" not in node.meta if node in trace.pure else not has_effect(node)
        if not removable or not live.isdisjoint(node.users):
            live.add(node)
    return live


def differentiated_nodes(trace: Trace) -> set[fx.Node]:
    """Those from which tensors that need a gradient lead to a write or a barrier, such as the graph's output."""
    found: set[fx.Node] = set()
    for node in reversed(trace.graph.nodes):
        if is_barrier(trace, node) or (trace.needs_gradient(node) and not found.isdisjoint(node.users)):
            found.add(node)
    return found


class Read(Protocol):
    """A node's tensor, after so many writes to its memory."""

    @property
    def node(self) -> fx.Node: ...
    @property
    def meta(self) -> TensorMeta: ...
    @property
    def version(self) -> int: ...


class Schedule:
    """Which nodes must run before which. Barriers cut the graph into stretches, and nothing moves across one."""

    def __init__(self, trace: Trace) -> None:
        self.position = {node: i for i, node in enumerate(trace.graph.nodes)}
        self.stretch: dict[fx.Node, int] = {}
        self.barriers: list[fx.Node] = []  # barriers[r] ends stretch r; the output is the last
        self.writes: dict[Hashable, list[fx.Node]] = defaultdict(list)
        self.differentiated = differentiated_nodes(trace)
        self._dag = nx.DiGraph()
        # Where an inserted unit makes a node wait for a later one: the least position that waits for each position.
        self._overtaken: dict[int, int] = {}

        readers: dict[Hashable, list[fx.Node]] = defaultdict(list)
        since_barrier: list[fx.Node] = []
        sequenced: list[fx.Node] = []
        for node in trace.graph.nodes:
            self.stretch[node] = len(self.barriers)
            before = [*node.all_input_nodes, *self.barriers[-1:]]
            for storage in trace.storages(node.all_input_nodes):
                before += self.writes[storage][-1:]
                readers[storage].append(node)
            for storage in trace.storages(written_arguments(node)):
                before += readers.pop(storage, [])
                self.writes[storage].append(node)
            if _is_sequenced(node) and node not in trace.pure:
                before += sequenced[-1:]
                sequenced.append(node)
            since_barrier.append(node)
            if is_barrier(trace, node):
                before += since_barrier
                since_barrier = []
                self.barriers.append(node)
            self._dag.add_node(node)
            self._dag.add_edges_from((other, node) for other in before if other is not node)

    def writes_around(self, storage: Hashable, version: int) -> tuple[list[fx.Node], list[fx.Node]]:
        """The last write that a reader of this version comes after, and the first that it comes before, if any."""
        writes = self.writes[storage]
        return writes[:version][-1:], writes[version:][:1]

    def around(self, stretch: int, read: Iterable[Read]) -> tuple[list[fx.Node], list[fx.Node]]:
        """What a unit has to run after and before, if it is in this stretch and reads these tensors."""
        after, before = self.barriers[:stretch][-1:], list[fx.Node]()
        for holder in read:
            earlier, later = self.writes_around(holder.meta.storage, holder.version)
            after += [holder.node, *earlier]
            before += later
        return after, before

    def writes_after(self, storage: Hashable, node: fx.Node) -> list[fx.Node]:
        return [write for write in self.writes[storage] if self.position[write] > self.position[node]]

    def earlier(self, node: fx.Node) -> set[Any]:
        """All that runs before the node in every order."""
        return set(nx.ancestors(self._dag, node))

    def obstacle(self, after: Iterable[fx.Node], before: Iterable[fx.Node]) -> fx.Node | None:
        """One of `after` that waits for one of `before`, so that no new node can come between the two groups."""
        waiting = {node for layer in nx.bfs_layers(self._dag, list(set(before))) for node in layer}
        return next((node for node in after if node in waiting), None)

    def insert(self, unit: Hashable, after: Sequence[Any], before: Sequence[fx.Node]) -> None:
        """`after` may have other units too."""
        self._dag.add_edges_from([*((node, unit) for node in after), *((unit, node) for node in before)])
        first, last = min(self.position[node] for node in before), max(self.position.get(node, 0) for node in after)
        for position in range(first + 1, last + 1):
            self._overtaken[position] = min(first, self._overtaken.get(position, first))

    def slot(self, start: fx.Node) -> Slot:
        """An empty slot in the stretch of `start`. Nothing that comes before `start` may be made to wait for it."""
        floor = self.position[start]
        while floor in self._overtaken:
            floor = self._overtaken[floor]
        return Slot(self, floor, set(), set())

    def awaited(self, item: Any, floor: int) -> list[Any]:
        """The nodes and units that must run right before this one, apart from the nodes before position `floor`."""
        return [other for other in self._dag.predecessors(item) if self.position.get(other, floor) >= floor]

    def order(self) -> list[Any]:
        """The nodes and the inserted units, as close to their first order as can be."""

        def rank(item: Any) -> int:
            return self.position[item] if item in self.position else min(map(rank, self._dag.successors(item)))

        return list(nx.lexicographical_topological_sort(self._dag, key=rank))


@dataclass
class Slot:
    """The time at which a unit can run that is still growing. Only the stretch of graph that it spans is searched."""

    _schedule: Schedule
    _floor: int  # no node before this position can be waiting for the unit
    _earlier: set[Any]
    _later: set[fx.Node]

    def copy(self) -> Slot:
        return Slot(self._schedule, self._floor, set(self._earlier), set(self._later))

    def narrow(self, after: Iterable[fx.Node], before: Sequence[fx.Node]) -> bool:
        """Has the unit run after some more nodes and before others. If it cannot, says so and changes nothing."""
        if not self._earlier.isdisjoint(before):
            return False
        found, pending = set(), list(after)
        while pending:
            item = pending.pop()
            if item in self._later or item in before:
                return False
            if item not in found and item not in self._earlier:
                found.add(item)
                pending += self._schedule.awaited(item, self._floor)
        self._earlier |= found
        self._later.update(before)
        return True
