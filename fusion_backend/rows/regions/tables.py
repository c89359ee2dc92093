"""Lets a region look up the rows of a table itself, where it would read them from the model's lookup."""

import operator
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from ...expression.functions import all_arguments
from ...graph import sizes
from ...graph.trace import Trace, aten_name
from ...index import layout
from ...index.terms import Term
from ...match.coverage import readers_of
from ...match.search import Search
from ..columns import WIDEST
from ..ir import ANY, ROWS, Emitter, RowProgram, Value
from .builder import LookedUp, Read

aten = torch.ops.aten

_RESHAPES = ("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")


class Lookup(NamedTuple):
    """A call that gives `table[places]`, for a matrix and any tensor of integers."""

    node: fx.Node
    table: fx.Node
    places: fx.Node
    wraps: bool | None = None  # whether a negative index counts from the end
    padding: int | None = None  # the row that gets no gradient
    atomic: bool | None = None  # whether eager adds up the table's gradient in no fixed order


class Tables(NamedTuple):
    """A program that has `lookups` for some of its former inputs, and new inputs that those nodes `give`."""

    program: RowProgram
    lookups: dict[Value, Lookup]
    given: dict[Value, fx.Node]


def with_tables(
    program: RowProgram, reads: Mapping[Value, Read], inner: Set[Term], replaced: Set[fx.Node], search: Search
) -> Tables | None:
    """For a region that alone computes the `inner` terms, in the place of the `replaced` nodes."""
    found = dict(_lookups(program, reads, search))
    # The rows would be looked up twice if anything else needed them.
    shared = {x.holder.node for value, x in reads.items() if value not in found}
    found = {x: y for x, y in found.items() if _is_private(y.node, inner | {reads[x].x.term}, replaced, shared, search)}
    if not found:
        return None
    emitter, tables, given = Emitter(program.values), dict[fx.Node, Value](), dict[Value, fx.Node]()
    for x, each in found.items():
        width = int(search.trace.meta[each.table].shape[1])
        table = tables.setdefault(each.table, emitter.value(x.dtype, (ANY, width)))
        index = emitter.value(torch.int64, (ROWS, x.width // width))
        given |= {table: each.table, index: each.places}
        how = {"wraps": each.wraps, "padding": each.padding, "atomic": each.atomic}
        emitter.emit("lookup", [table, index], x.dtype, x.shape, **how)
    first = (replace(each, results=(x,)) for x, each in zip(found, emitter.instructions, strict=True))
    inputs = (*given, *(x for x in program.inputs if x not in found))
    return Tables(replace(program, inputs=inputs, instructions=(*first, *program.instructions)), found, given)


def lookup_of(term: Term, search: Search) -> LookedUp | None:
    """For a term that one other reads, and that PyTorch could then do without."""
    node, read = term.node, search.terms.arguments.get(term.node)
    if term.op != "leaf" or not read or term.readers or len(term.users) != 1 or len(readers_of(node)) != 1:
        return None
    if not (found := as_lookup(search.trace, node)) or not can_wait(found, term.stretch, search):
        return None
    table, index, dims = read[found.table], read[found.places], term.holders[0].dims
    is_whole = set(table.axes) == {-2, *sizes.real_dims(search.trace.meta[found.table].shape)}
    if not is_whole or index.term.dtype != torch.int64:
        return None
    places, features = index.relabelled({dim + 1: i for i, dim in enumerate(dims)}), (len(dims) - 1,) * (-1 in dims)
    return LookedUp(table, places, features, {"wraps": found.wraps, "padding": found.padding})


def _lookups(program: RowProgram, reads: Mapping[Value, Read], search: Search) -> Iterator[tuple[Value, Lookup]]:
    """The inputs in which each row is some rows of a table, side by side."""
    trace = search.trace
    for x, read in reads.items():
        node = read.holder.node
        while aten_name(node.target) in _RESHAPES and trace.meta[node.all_input_nodes[0]].dtype == x.dtype:
            node = node.all_input_nodes[0]
        if not (x.has_rows and x.width <= WIDEST and (found := as_lookup(trace, node))):
            continue
        table = trace.meta[found.table]
        order = list(filter(None, layout.labels_of(read.holder, read.x.axes)))
        is_in_order = order == [axis for group in read.groups for axis in group]
        is_broadcast = any(x in each.operands and each.result.shape != x.shape for each in program.find("map"))
        fits = x.is_matrix and x.dtype == table.dtype and x.width % int(table.shape[1]) == 0
        if fits and is_in_order and not is_broadcast and can_wait(found, read.x.term.stretch, search):
            yield x, found


def as_lookup(trace: Trace, node: fx.Node) -> Lookup | None:
    if node.target not in (aten.embedding.default, aten.index_select.default, aten.index.Tensor):
        return None
    arguments: Any = all_arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
    if node.target is aten.embedding.default:
        table, index, padding, *unusual = arguments  # sparse gradients, or ones that are scaled by frequency
        is_plain = isinstance(padding, int) and not any(unusual)
        found = Lookup(node, table, index, padding=padding if padding >= 0 else None) if is_plain else None
    elif node.target is aten.index_select.default:
        atomic = not torch.are_deterministic_algorithms_enabled() or None
        found = Lookup(node, arguments[0], arguments[2], atomic=atomic) if arguments[1] in (0, -2) else None
    else:
        found = Lookup(node, arguments[0], arguments[1][0], wraps=True) if len(arguments[1]) == 1 else None
    if not (found and (table := trace.tensor(found.table)) and (index := trace.tensor(found.places))):
        return None
    is_matrix = len(table.shape) == 2 and isinstance(width := sizes.simplified(table.shape[1]), int) and width > 0
    is_index = index.dtype in (torch.int32, torch.int64) and index.device == table.device
    return found if is_matrix and is_index and table.dtype.is_floating_point else None


def can_wait(each: Lookup, stretch: int, search: Search) -> bool:
    """Whether it gives the same at any later time in this stretch."""
    schedule, nodes = search.schedule, (each.node, each.table, each.places)
    is_written = any(schedule.writes_after(storage, each.node) for storage in search.trace.storages(nodes))
    return schedule.stretch[each.node] == stretch and not is_written and search.hidden.isdisjoint(nodes)


def _is_private(node: fx.Node, inner: Set[Term], replaced: Set[fx.Node], shared: Set[fx.Node], search: Search) -> bool:
    """Whether the graph can do without the node once the region has replaced its own. It still reads the `shared`."""
    seen, pending = {node}, [node]
    for each in pending:
        for user in set(readers_of(each)) - seen - replaced:
            value = search.terms.computed.get(user)
            if not (_only_passes_on(user) or (value and value.term in inner)):
                return False
            seen.add(user)
            pending.append(user)
    return seen.isdisjoint(shared)


def _only_passes_on(node: fx.Node) -> bool:
    """Whether its users decide if it is needed. Of a call with several results, such as `max`, one may have none."""
    has_pieces = bool(node.users) and all(user.target is operator.getitem for user in node.users)
    return aten_name(node.target) in _RESHAPES or has_pieces or (node.target is operator.getitem and not node.users)
