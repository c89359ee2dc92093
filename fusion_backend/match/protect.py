"""Gives a rewritten graph the copies that its hazards call for, and keeps later compilers from undoing them."""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from .. import torch_private as private
from ..graph.aliasing import base_of
from ..graph.effects import Schedule, has_effect, is_random
from ..graph.expand import inherit_meta
from ..graph.saving import saved_by
from ..graph.trace import TensorMeta, Trace
from ..runtime.snapshot import snapshot, write_back
from .hazards import Cure, Hazard, Hazards
from .memory import Memory
from .protocol import Match
from .writer import Rewritten

aten = torch.ops.aten


def protect(old: Trace, schedule: Schedule, new: Rewritten, sealed: bool) -> list[Hazard]:
    """Changes `new`, and gives the hazards that it still has. There should be none."""
    eager_reads: dict[fx.Node, frozenset[fx.Node]] = {}
    for match, calls in new.calls.items():
        new.saved |= _saved_by_replacement(old, new, match, calls)
        own = schedule.differentiated & match.nodes
        eager_reads |= dict.fromkeys(calls, frozenset(base_of(old, x) for y in own for x in old.saved.get(y, ())))

    hazards, editor = Hazards(old, new, eager_reads, sealed), _Editor(new)
    found, position = list(hazards), {node: i for i, node in enumerate(new.graph.nodes)}
    snapshots = defaultdict[Hashable, list[Hazard]](list)
    for call, hazard in sorted(((x.call, x) for x in found if x.call), key=lambda pair: position[pair[0]]):
        if hazard.cure is Cure.PIN:
            private.pin(call)
        elif hazard.cure is Cure.CLONE:
            editor.clone(hazard)
        elif hazard.cure is Cure.WRITE_BACK:
            editor.write_back(hazard)
        elif editor.views_of_input(hazard.tensor) is not None and not hazards.memory.is_written(hazard.tensor):
            # One launch serves all replacements.
            snapshots[schedule.stretch[new.origins[call]], new.meta[hazard.tensor].device].append(hazard)
        else:
            snapshots[call, new.meta[hazard.tensor].device].append(hazard)
    for group in snapshots.values():
        editor.snapshot(group)
    # These come last, since they give other arguments to the calls above.
    for hazard in (hazard for hazard in found if hazard.call is None):
        if hazard.cure is Cure.CLONE:
            editor.clone(hazard)
        else:
            editor.snapshot([hazard])
    # To save memory, AOTAutograd may make a call again in the backward pass, where these would give other values.
    for node in new.graph.nodes:
        if node.target is snapshot or (is_random(node) and node not in new.copied):
            private.pin(node)
    return [hazard for hazard in Hazards(old, new, eager_reads, sealed) if hazard.cure is not Cure.PIN]


def keep_boundary(old: Trace, body: Rewritten, places: Iterable[int]) -> None:
    """Lets AOTAutograd save these results of a checkpoint, from which the next one starts.

    It does so by pinning their calls, which has no effect on an item of a list. Two negations are an exact copy.
    """
    output, memory, editor = body.graph.output_node(), Memory(old, body), _Editor(body)
    results = private.tree_leaves(output.args)
    owners = Counter(map(memory.owner, output.all_input_nodes))
    for result in {results[i] for i in places}:
        if memory.root(result) not in body.copied and owners[memory.owner(result)] == 1:
            editor.negate_twice(Hazard(result, output, Cure.PIN))


def _saved_by_replacement(
    old: Trace, new: Rewritten, match: Match, calls: Sequence[fx.Node]
) -> dict[fx.Node, list[fx.Node]]:
    if match.node in old.without_grad or not any(old.meta[x].requires_grad for x in match.given):
        return {}

    def fake(node: fx.Node) -> Any:
        if (meta := new.tensor(node)) is None:
            return new.meta[node]
        # One that stands for no node is another replacement's result, in a layout of its own.
        tracked = old.meta[new.stands_for[node]].requires_grad if node in new.stands_for else True
        return meta.fake().requires_grad_(tracked)

    inputs = {x for call in calls for x in call.all_input_nodes}.difference(calls)
    with private.faking(old.mode), old.modes_at(match.node):
        return saved_by(calls, {x: fake(x) for x in inputs})


class _Editor:
    def __init__(self, new: Rewritten) -> None:
        self._new, self._snapshots = new, 0

    def clone(self, hazard: Hazard) -> None:
        with self._new.graph.inserting_before(hazard.call or hazard.tensor.next):
            copy = self._call(hazard, aten.clone.default, (hazard.tensor,), self._meta_of_copy(hazard.tensor))
        self._redirect(hazard, copy, copy)

    def negate_twice(self, hazard: Hazard) -> None:
        copy, meta = hazard.tensor, self._meta_of_copy(hazard.tensor)
        with self._new.graph.inserting_before(hazard.call):
            for _ in range(2):
                copy = self._call(hazard, aten.neg.default, (copy,), meta)
        self._redirect(hazard, copy, copy)

    def snapshot(self, hazards: Sequence[Hazard]) -> list[fx.Node]:
        """One call, before the first that needs it. Gives the copies."""
        first, tensors = hazards[0], list(dict.fromkeys(hazard.tensor for hazard in hazards))
        meta = list(map(self._meta_of_copy, tensors))
        self._snapshots += 1
        if first.call:
            self._move_before(first.call, [x for tensor in tensors for x in self.views_of_input(tensor) or ()])
        with self._new.graph.inserting_before(first.call or first.tensor.next):
            call = self._call(first, snapshot, (tensors, self._snapshots), meta)
            copies = [self._call(first, operator.getitem, (call, i), each) for i, each in enumerate(meta)]
        for hazard in hazards:
            self._redirect(hazard, copies[tensors.index(hazard.tensor)], call)
        return copies

    def write_back(self, hazard: Hazard) -> None:
        assert hazard.call is not None
        (copy,), tensor = self.snapshot([hazard]), hazard.tensor
        with self._new.graph.inserting_after(hazard.call):
            self._call(hazard, write_back, (tensor, copy), None)

    def views_of_input(self, node: fx.Node) -> list[fx.Node] | None:
        """The calls that make the node, in order, if they are only views of one input."""
        if node.op == "placeholder":
            return []
        sources = [
            x for x in node.all_input_nodes if not isinstance(self._new.meta[x], torch.SymInt) or x.op != "placeholder"
        ]
        is_view = node.target is operator.getitem or (node in self._new.views and not has_effect(node))
        earlier = self.views_of_input(sources[0]) if is_view and len(sources) == 1 else None
        return None if earlier is None else [*earlier, node]

    def _move_before(self, call: fx.Node, nodes: Sequence[fx.Node]) -> None:
        position = {node: i for i, node in enumerate(self._new.graph.nodes)}
        for node in dict.fromkeys(x for x in nodes if position[x] > position[call]):
            call.prepend(node)

    def _meta_of_copy(self, node: fx.Node) -> TensorMeta:
        return replace(self._new.meta[node], storage=object())  # type: ignore[no-any-return]

    def _call(self, hazard: Hazard, target: Any, args: tuple[Any, ...], meta: Any) -> fx.Node:
        near, node = hazard.call or hazard.tensor, self._new.graph.call_function(target, args)
        inherit_meta(near, node)
        self._new.meta[node], self._new.origins[node] = meta, self._new.origins[near]
        return node

    def _redirect(self, hazard: Hazard, copy: fx.Node, maker: fx.Node) -> None:
        new, tensor = self._new, hazard.tensor
        for user in [hazard.call] if hazard.call else [user for user in tensor.users if user is not maker]:
            user.replace_input_with(tensor, copy)
            if user in new.saved:
                new.saved[user] = [copy if x is tensor else x for x in new.saved[user]]
        if not hazard.call:
            new.stands_for[copy] = new.stands_for.pop(tensor)
            new.views |= {view: copy for view, source in new.views.items() if source is tensor}
