"""Whose memory each tensor of a rewritten graph has, and which calls may write to it."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from torch import fx

from .. import torch_private as private
from ..graph.aliasing import copied
from ..graph.effects import is_barrier, written_arguments, written_by
from ..graph.trace import Trace
from .writer import Rewritten


class Memory:
    def __init__(self, old: Trace, new: Rewritten) -> None:
        self._old, self._new = old, new
        self.position = {node: i for i, node in enumerate(new.graph.nodes)}
        self.cut: set[fx.Node] = set()  # tensors that are to get a snapshot, and so count as roots
        self._writes: dict[Hashable, list[fx.Node]] = defaultdict(list)
        for node in new.graph.nodes:
            for storage in self.storages(self.written_by(node)):
                self._writes[storage].append(node)

    def way_to_root(self, node: fx.Node) -> list[fx.Node]:
        way = [node]
        while node not in self.cut and (source := self._new.views.get(node) or copied(self._new, node)):
            way.append(node := source)
        return way

    def root(self, node: fx.Node) -> fx.Node:
        """The node whose memory this one has, once all copies are removed."""
        return self.way_to_root(node)[-1]

    def owner(self, node: fx.Node) -> fx.Node:
        """The node whose memory this one has as the graph stands."""
        while source := self._new.views.get(node):
            node = source
        return node

    def storages(self, nodes: Any) -> set[Hashable]:
        """The memory as the graph stands. Inputs may share theirs."""
        memories = (self.owner(x) for x in nodes if self._new.tensor(x))
        return {self._new.meta[x].storage if x.op in ("placeholder", "get_attr") else x for x in memories}

    def is_unknown_code(self, node: fx.Node) -> bool:
        return node in self._new.copied and node.op != "output" and is_barrier(self._old, self._new.origins[node])

    def written_by(self, node: fx.Node) -> list[fx.Node]:
        if self.is_unknown_code(node):
            return node.all_input_nodes
        is_op = node not in self._new.copied and isinstance(node.target, private.OpOverload)
        written = written_by(node.target, node) if is_op else written_arguments(node)  # type: ignore[arg-type]
        return [x for x in private.tree_leaves(written) if isinstance(x, fx.Node)]

    def writes_after(self, call: fx.Node, x: fx.Node) -> list[fx.Node]:
        writes = (y for storage in self.storages([x]) for y in self._writes[storage])
        return [y for y in writes if self.position[y] > self.position[call]]

    def is_written(self, node: fx.Node) -> bool:
        """Whether anything in the graph may write to its memory."""
        return any(self._writes[storage] for storage in self.storages([node]))

    def is_overwritten(self, node: fx.Node) -> bool:
        """Whether it is an input that the graph is known to write to."""
        writes = (y for storage in self.storages([node]) for y in self._writes[storage])
        return node.op == "placeholder" and not all(map(self.is_unknown_code, writes))
