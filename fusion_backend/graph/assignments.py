"""Turns assignments to a part of a tensor into calls that give a new one, wherever nothing can tell the difference.

`y[:, :3] = a` becomes `y = slice_scatter(y, a, ...)`, as it would later in AOTAutograd.
"""

from dataclasses import replace
from itertools import dropwhile
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from .. import torch_private as private
from ..expression.functions import all_arguments
from . import sizes
from .effects import is_barrier, is_random, written_arguments
from .expand import inherit_meta, out_of_place
from .functionalise import move, reinterprets
from .trace import TensorMeta, Trace

aten = torch.ops.aten

_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_TWINS = {
    aten.index_add_.default: aten.index_add.default,
    aten.index_reduce_.default: aten.index_reduce.default,
    aten.index_put_.default: aten.index_put.default,
    aten.scatter_.src: aten.scatter.src,
    aten.scatter_.value: aten.scatter.value,
    aten.scatter_add_.default: aten.scatter_add.default,
    aten.scatter_reduce_.two: aten.scatter_reduce.two,
}


def free_assignments(trace: Trace) -> None:
    """In tensors with narrow rows. Those by an index get a twin, and are left to `functionalise`."""
    for node in filter(written_arguments, trace.graph.nodes):
        if node.target in _TWINS and _has_narrow_rows(trace.meta[node]):
            trace.twins[node] = _TWINS[node.target]
            _fill_if_empty(node.all_input_nodes[0])
        elif (base := _assigned_base(trace, node)) and _can_give_values(trace, node):
            _fill_if_empty(base)
            _rewrite(trace, node, base)


def _has_narrow_rows(meta: TensorMeta) -> bool:
    """And whether it is contiguous, as the new tensor will be."""
    return len(meta.shape) > 1 and meta.is_narrow and meta.is_contiguous


def _fill_if_empty(node: fx.Node) -> None:
    """Zeros need not be read."""
    if node.target is aten.empty.memory_format:
        node.target, node.kwargs = aten.zeros.default, {k: v for k, v in node.kwargs.items() if k != "memory_format"}


def behind_aliases(trace: Trace, node: Any) -> Any:
    """An index of `:` may leave a slice that takes all."""
    while node.target is aten.alias.default or (
        node.target is aten.slice.Tensor and trace.meta[node].laid_out_like(trace.meta[node.args[0]])
    ):
        node = node.args[0]
    return node


def _place(view: fx.Node) -> list[Any]:
    return all_arguments(view.target, view.args, view.kwargs)[1:]  # type: ignore[arg-type]


def _assigned_base(trace: Trace, write: fx.Node) -> fx.Node | None:
    """The tensor to some columns of which it writes, if the graph has just made that and reads it by no other name."""
    if not trace.tensor(write.args[0]) or (view := behind_aliases(trace, write.args[0])).target not in _SCATTERS:
        return None
    base: fx.Node = behind_aliases(trace, view.args[0])
    if not _has_narrow_rows(meta := trace.meta[base]) or _place(view)[0] % len(meta.shape) == 0:
        return None
    nodes = list(trace.graph.nodes)
    position, aliases = {x: i for i, x in enumerate(nodes)}, [x for x in nodes if meta.storage in trace.storages(x)]
    stretch = nodes[position[aliases[0]] : position[write]]
    if (
        aliases[0].op != "call_function"
        or any(is_barrier(trace, x) for x in stretch)
        or any(map(reinterprets, aliases))
    ):
        return None
    others = (x for x in aliases if position[x] < position[write] and x is not base)
    return None if any(position[user] > position[write] for x in others for user in x.users) else base


def _can_give_values(trace: Trace, write: fx.Node) -> bool:
    """Whether what it writes can be had as a tensor of its own."""
    if (part := trace.tensor(write)) is None or write.kwargs.get("out"):
        return False
    given = [meta for meta in map(trace.tensor, write.all_input_nodes) if meta]
    if any((x.dtype, x.device) != (part.dtype, part.device) for x in given) or not part.dtype.is_floating_point:
        return False
    if write.target is aten.copy_.default:
        return not write.users and len(given) == 2 and sizes.all_equal(given[-1].shape, part.shape)
    if write.target is aten.fill_.Scalar:
        return not write.users
    twin = out_of_place(write.target)  # type: ignore[arg-type]
    is_plain = twin is not None and torch.Tag.pointwise in twin.tags and not is_random(write)
    return is_plain and all(_assigns_back(trace, write, user) for user in write.users)


def _assigns_back(trace: Trace, write: fx.Node, user: fx.Node) -> bool:
    """`y[:, 0] += 1` goes on to copy the result to where it is."""
    if user.target is not aten.copy_.default or user.args[1] is not write or user.users:
        return False
    first, second = (behind_aliases(trace, x.args[0]) for x in (write, user))
    if first.target is not second.target or _place(first) != _place(second):
        return False
    return behind_aliases(trace, first.args[0]) is behind_aliases(trace, second.args[0])


def _rewrite(trace: Trace, write: fx.Node, base: fx.Node) -> None:
    view, meta, is_copy = behind_aliases(trace, write.args[0]), trace.meta[base], write.target is aten.copy_.default
    with trace.graph.inserting_after(write):
        arguments = base, write.args[1] if is_copy else write, *_place(view)
        whole = trace.graph.call_function(_SCATTERS[view.target], arguments)
    inherit_meta(write, whole)
    trace.origins[whole], trace.autocast[whole] = trace.origins[write], trace.autocast[write]
    trace.meta[whole] = replace(meta, requires_grad=meta.requires_grad or trace.meta[write].requires_grad)
    if write in trace.without_grad:
        trace.without_grad.add(whole)

    later = list(dropwhile(lambda node: node is not whole, trace.graph.nodes))
    move(trace, later, meta.storage, StorageWeakRef(torch.UntypedStorage(device="meta")))
    for node in later[1:]:
        node.replace_input_with(base, whole)
        if node in trace.saved:
            trace.saved[node] = [whole if x is base else x for x in trace.saved[node]]
    for copy in [write] if is_copy else [user for user in write.users if user is not whole]:
        trace.graph.erase_node(copy)
    trace.twins.pop(write, None)
    if not is_copy:
        is_fill = write.target is aten.fill_.Scalar
        write.target = aten.full_like.default if is_fill else out_of_place(write.target)  # type: ignore[arg-type, assignment]
        with private.faking(trace.mode):
            given = fx.map_arg((write.args, write.kwargs), trace.meta.__getitem__)
            args, kwargs = private.tree_map_only(TensorMeta, TensorMeta.fake, given)
            result = TensorMeta.of(write.target(*args, **kwargs))  # type: ignore[operator]
        trace.meta[write] = replace(result, requires_grad=trace.meta[write].requires_grad and not is_fill)
