"""Reads `z[..., left, right]`, and the values of such indices where they are known while compiling."""

import operator
from typing import Any

import torch
from torch import fx

from ...graph.trace import aten_name
from ...match.search import Search
from .interaction import MAX_PAIRS

aten = torch.ops.aten

Pick = fx.Node | list[int]


def picks_of(node: fx.Node, search: Search) -> list[Pick] | None:
    """The two indices, if the call picks from the last two dims of a tensor by vectors or lists."""
    trace = search.trace
    if node.target not in (aten.index.Tensor, operator.getitem) or not (z := trace.tensor(node.args[0])):
        return None
    index: Any = node.args[1]
    if not isinstance(index, list if node.target is aten.index.Tensor else tuple) or len(index) < 2:
        return None
    *earlier, left, right = index
    whole = None if node.target is aten.index.Tensor else slice(None)
    if earlier not in ([Ellipsis], [whole] * (len(z.shape) - 2)):
        return None

    def is_vector(x: Any) -> bool:
        meta = trace.tensor(x) if isinstance(x, fx.Node) else None
        return (meta.dtype, len(meta.shape)) == (torch.int64, 1) if meta else _is_flat(x)

    return [left, right] if is_vector(left) and is_vector(right) else None


def known_values(x: Any, stretch: int, search: Search) -> Any:
    """As a list, or a list of lists. None unless the graph makes them of numbers in this stretch, and keeps them so."""
    if not isinstance(x, fx.Node):
        return x
    schedule, name, args = search.schedule, aten_name(x.target), x.args
    if schedule.stretch[x] != stretch or any(schedule.writes[storage] for storage in search.trace.storages(x)):
        return None
    if x.target in (torch.tensor, torch.as_tensor) and args and isinstance(rows := args[0], list):
        return rows if _is_flat(rows) or all(map(_is_flat, rows)) else None
    if name in ("tril_indices", "triu_indices") and not x.all_input_nodes:
        return _triangle(name == "tril_indices", *args)  # type: ignore[arg-type]
    if name in ("to", "_to_copy") and search.trace.meta[x].dtype == torch.int64:
        return known_values(args[0], stretch, search)
    if (name == "select" and args[1] == 0) or (name == "unbind" and args[1:] in ((), (0,))):
        rows = known_values(args[0], stretch, search)
        return rows if rows is None or name == "unbind" else _item(rows, args[2])
    return _item(known_values(args[0], stretch, search), args[1]) if x.target is operator.getitem else None


def _is_flat(x: Any) -> bool:
    return isinstance(x, list) and {type(each) for each in x} == {int}


def _item(rows: Any, place: Any) -> Any:
    return rows[place] if rows is not None and type(place) is int else None


def _triangle(lower: bool, rows: int, columns: int, offset: int = 0) -> list[list[int]] | None:
    if rows * columns > MAX_PAIRS:
        return None
    pairs = [(i, j) for i in range(rows) for j in range(columns) if (j - i <= offset if lower else j - i >= offset)]
    return [[i for i, _ in pairs], [j for _, j in pairs]]
