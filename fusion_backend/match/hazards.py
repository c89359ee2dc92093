"""Finds the places where a rewritten graph would let a write reach something that it does not reach in eager.

A replacement may save tensors that the model's own calls do not, and a later compiler may remove any copy, or merge
two equal calls. A write can come later in the graph, or from the caller: to an input, a parameter or an output.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import fx

from .. import torch_private as private
from ..graph import sizes
from ..graph.aliasing import base_of, value_numbers
from ..graph.trace import Trace, aten_name, aten_op
from ..runtime.snapshot import snapshot
from .memory import Memory
from .writer import Rewritten


class Cure(Enum):
    CLONE = auto()  # for a write inside the graph, which is gone by the time that Inductor removes the clone
    SNAPSHOT = auto()
    PIN = auto()  # the backward pass may not make the call again
    WRITE_BACK = auto()  # the call writes to a snapshot, and the graph copies that back


@dataclass(frozen=True)
class Hazard:
    tensor: fx.Node
    call: fx.Node | None  # the one user that needs another tensor, or None if all do
    cure: Cure


class Hazards:
    """`eager_reads` has, for each call of a replacement, the `base_of` all that the model's own backward pass reads.

    If the graph is `sealed`, writes between its two passes need no thought.
    """

    def __init__(self, old: Trace, new: Rewritten, eager_reads: Mapping[fx.Node, Set[fx.Node]], sealed: bool):
        self._old, self._new, self._eager_reads = old, new, eager_reads
        self._sealed = sealed
        self.memory = Memory(old, new)
        self._bases = {
            node: base_of(old, stood) for node, stood in new.stands_for.items() if node in self.memory.position
        }
        self._returned = {self._bases[x] for x in new.graph.output_node().all_input_nodes if x in self._bases}
        self._sharing: dict[fx.Node, set[fx.Node]] = defaultdict(set)  # the model's tensors, by their root
        for node, base in self._bases.items():
            self._sharing[self.memory.root(node)].add(base)

    def __iter__(self) -> Iterator[Hazard]:
        yield from self._in_arguments()
        yield from self._in_remainder()
        yield from self._in_overwrites()
        yield from self._in_writes()
        yield from self._in_results()

    def _in_arguments(self) -> Iterator[Hazard]:
        for call, saved in self._new.saved.items():
            for x in (x for x in saved if x in call.all_input_nodes):
                if cure := self._cure_for_saved(call, x):
                    yield Hazard(x, call, cure)

    def _cure_for_saved(self, call: fx.Node, x: fx.Node) -> Cure | None:
        root = self.memory.root(x)
        is_input = root.op in ("placeholder", "get_attr")
        if is_input and any(not self.memory.is_unknown_code(y) for y in self.memory.writes_after(call, root)):
            return Cure.SNAPSHOT
        # AOTAutograd would compute a checkpoint's result again, from parameters that eager's backward does not read.
        if not self._sealed and root.target is operator.getitem and private.is_checkpoint(root.all_input_nodes[0]):
            return Cure.SNAPSHOT
        outside = self._sharing[root] & self._returned
        outside |= {self._bases[root]} if is_input else set()
        unread = outside - self._eager_reads[call]
        if unread & self._old.inference_inputs:  # which autograd refuses to save
            return Cure.SNAPSHOT
        if unread and not self._sealed:
            return Cure.SNAPSHOT
        return Cure.CLONE if not is_input and self.memory.writes_after(call, x) else None

    def _in_remainder(self) -> Iterator[Hazard]:
        """AOTAutograd may have unfused calls' backward passes read an input that the graph has overwritten by then."""
        for call in (x for x in self.memory.position if x in self._new.copied and aten_op(x.target)):
            origin = self._new.origins[call]
            if aten_name(call.target).endswith("_norm"):  # whose results do not depend on what they write
                continue
            for x in (
                x
                for x in call.all_input_nodes
                if self._new.tensor(x) and self.memory.is_overwritten(self.memory.root(x))
            ):
                saved = self._new.stands_for.get(x) in self._old.saved.get(origin, ())
                if (
                    saved
                    and self.memory.owner(x) is not self.memory.root(x)
                    and self.memory.writes_after(call, self.memory.root(x))
                ):
                    yield Hazard(x, call, Cure.SNAPSHOT)
                if call not in self._new.views or self.memory.written_by(call):
                    yield Hazard(x, call, Cure.PIN)

    def _in_overwrites(self) -> Iterator[Hazard]:
        """A `copy_` into the whole of an inner tensor is one more copy that Inductor removes."""
        saved = {self.memory.root(x) for tensors in self._new.saved.values() for x in tensors}
        for call in self._new.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            target, source = self.memory.owner(call.all_input_nodes[0]), call.all_input_nodes[-1]
            whole, given, root = self._new.tensor(target), self._new.tensor(source), self.memory.root(source)
            if target.op != "call_function" or not (whole and given) or self._is_snapshot(root):
                continue
            same = whole.dtype == given.dtype and sizes.equal(math.prod(whole.shape), math.prod(given.shape))
            if same and (self.memory.root(target) in saved or root in saved or root not in self._new.copied):
                yield Hazard(source, call, Cure.SNAPSHOT)

    def _is_snapshot(self, node: fx.Node) -> bool:
        return node.target is operator.getitem and node.all_input_nodes[0].target is snapshot

    def _in_writes(self) -> Iterator[Hazard]:
        """Inductor lets an op write to an input although a read of the earlier value is still to come."""
        for call in (node for nodes in self._new.calls.values() for node in nodes):
            for x in self.memory.written_by(call):
                root, storages = self.memory.root(x), self.memory.storages([x])
                users = (y for y in self._new.copied if y in self.memory.position and y.op != "output")
                if root.op == "placeholder" and any(storages & self.memory.storages(y.all_input_nodes) for y in users):
                    yield Hazard(x, call, Cure.WRITE_BACK)

    def _in_results(self) -> Iterator[Hazard]:
        number, savers = value_numbers(self._new, self._new.views), defaultdict(list)
        for call, saved in self._new.saved.items():
            for x in (x for x in saved if x not in call.all_input_nodes):
                savers[number[self.memory.root(x)]].append(call)
        firsts: dict[fx.Node, fx.Node] = {}
        for node in filter(self._bases.__contains__, self.memory.position):
            firsts.setdefault(self._bases[node], node)
        inputs = {node for node in self._new.graph.nodes if node.op in ("placeholder", "get_attr")}
        taken = set(inputs)
        for base, node in firsts.items():
            way = self.memory.way_to_root(node)
            if not self._new.tensor(node) or (way[-1] in inputs and self._new.copied.issuperset(way)):
                continue  # PyTorch keeps the model's own copies of inputs apart from them
            root = self.memory.root(node)
            root = root if root in self.memory.cut else number[root]
            if base in self._returned:
                read = not self._sealed and any(base not in self._eager_reads[call] for call in savers[root])
                if read or root in taken:
                    self.memory.cut.add(node)
                    taken.add(node)
                    yield Hazard(node, None, Cure.SNAPSHOT)
                    continue
                taken.add(root)
            if (
                savers[number[self.memory.owner(node)]]
                and self.memory.owner(node) is self.memory.root(node)
                and self.memory.is_written(node)
            ):
                yield Hazard(node, None, Cure.CLONE)
