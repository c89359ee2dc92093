"""Adds calls to a trace, and puts them in the place of others."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from .. import torch_private as private
from .expand import inherit_meta
from .functionalise import move
from .trace import TensorMeta, Trace


def result_of(trace: Trace, place: fx.Node, op: Any, *args: Any, **kwargs: Any) -> TensorMeta:
    """What a call would give in the modes of the node at `place`."""
    memory: dict[Hashable, Hashable] = {}

    def fake(meta: TensorMeta) -> Tensor:
        x = meta.fake().requires_grad_(meta.requires_grad)
        memory[TensorMeta.of(x).storage] = meta.storage
        return x

    with private.faking(trace.mode), trace.modes_at(place):
        given = private.tree_map_only(TensorMeta, fake, fx.map_arg((args, kwargs), trace.meta.__getitem__))
        meta = TensorMeta.of(op(*given[0], **given[1]))
    return replace(meta, storage=memory.get(meta.storage, meta.storage))


def call_before(trace: Trace, place: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """The call has the source line and the modes of the node at `place`. The caller notes what it saves."""
    with trace.graph.inserting_before(place):
        node = trace.graph.call_function(op, args, kwargs)
    note_call(trace, node, place, result_of(trace, place, op, *args, **kwargs))
    return node


def note_call(trace: Trace, node: fx.Node, model: fx.Node, meta: Any) -> None:
    """Gives a new node its value, and another's source line and modes."""
    inherit_meta(model, node)
    trace.meta[node], trace.origins[node], trace.autocast[node] = meta, trace.origins[model], trace.autocast[model]
    if model in trace.without_grad:
        trace.without_grad.add(node)


def aliases_by_storage(trace: Trace) -> dict[Hashable, list[fx.Node]]:
    """The nodes that give each piece of memory, in the graph's order."""
    found = defaultdict(list)
    for node in trace.graph.nodes:
        for storage in trace.storages(node):
            found[storage].append(node)
    return found


def views_of(trace: Trace, node: fx.Node) -> list[fx.Node]:
    """The node, and those that are made from it and give its memory."""
    found, memory = [node], trace.storages(node)
    for each in found:
        found += [user for user in each.users if user not in found and trace.storages(user) & memory]
    return found


def redirect(trace: Trace, users: Iterable[fx.Node], old: fx.Node, new: fx.Node) -> None:
    """Has these calls read `new` for `old`. The views that they take are then of its memory."""
    before, after = trace.meta[old].storage, trace.meta[new].storage
    for user in list(users):
        user.replace_input_with(old, new)
        if user in trace.saved:
            trace.saved[user] = [new if x is old else x for x in trace.saved[user]]
        if before in trace.storages(user):
            move(trace, views_of(trace, user), before, after)
