"""Turns in-place calls into ordinary ones wherever nothing can tell the difference."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from ..torch_private import OpOverload, tree_map_only
from .effects import is_barrier
from .trace import TensorMeta, Trace


def functionalise(trace: Trace) -> None:
    position = {node: i for i, node in enumerate(trace.graph.nodes)}
    aliases: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in trace.graph.nodes:
        for storage in trace.storages(node):
            aliases[storage].append(node)

    def private_to_graph(node: fx.Node, last_barrier: int) -> bool:
        """Whether the node's memory was made here, and no unknown code has had the chance to keep it."""
        return position[node] > last_barrier and node.op == "call_function" and not reinterprets(node)

    last_barrier = -1
    for node in trace.graph.nodes:
        if node in trace.twins:
            storage = trace.meta[node].storage
            earlier = [alias for alias in aliases[storage] if position[alias] < position[node]]
            later = aliases[storage][len(earlier) :]
            if all(private_to_graph(alias, last_barrier) for alias in earlier) and not any(map(reinterprets, later)):
                if torch.Tag.inplace_view in node.target.tags:
                    node.target = trace.twins[node]
                elif all(position[user] <= position[node] for alias in earlier for user in alias.users):
                    node.target = trace.twins[node]
                    fresh = StorageWeakRef(torch.UntypedStorage(device="meta"))
                    aliases[fresh], aliases[storage] = later, earlier
                    move(trace, later, storage, fresh)
        if is_barrier(trace, node):
            last_barrier = position[node]


def reinterprets(node: fx.Node) -> bool:
    """Whether the node can reach memory outside of its argument's own elements."""
    return isinstance(node.target, OpOverload) and "as_strided" in node.target.name()


def move(trace: Trace, nodes: list[fx.Node], old: Hashable, new: Hashable) -> None:
    def moved(meta: TensorMeta) -> TensorMeta:
        return dataclasses.replace(meta, storage=new) if meta.storage == old else meta

    for node in nodes:
        trace.meta[node] = tree_map_only(TensorMeta, moved, trace.meta[node])
