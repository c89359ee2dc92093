"""Writes a tensor that a loop fills turn by turn as one join of the turns' values, which a scan can give.

`found[t] = h` becomes `stack([h0, h1, ...])`, and `found = cat([found, h])` becomes `cat([found, h0, h1, ...])`.
A turn that reads an earlier value from that tensor gets the value itself.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from ..expression.functions import all_arguments
from . import sizes
from .assignments import behind_aliases
from .editing import aliases_by_storage, call_before, redirect, result_of, views_of
from .effects import is_barrier, written_arguments
from .functionalise import reinterprets
from .trace import CATS, ZEROS, Trace, aten_name, aten_op

aten = torch.ops.aten

_BLANKS = ("empty", "empty_like", "new_empty", *ZEROS, "ones", "new_ones", "full")


def gather_histories(trace: Trace) -> None:
    for chain in _Order(trace).growing_cats():
        _join_at_once(trace, chain)
    order = _Order(trace)
    for storage, writes in list(order.writes.items()):
        if len(writes) >= sizes.FEWEST_TURNS and (filled := _Filled(trace, order, storage)).is_a_stack():
            filled.rewrite()
            order = _Order(trace)


class _Order:
    """Where the nodes of a trace stand, until it is changed."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self.aliases = trace, aliases_by_storage(trace)
        self.position, self.stretch = dict[fx.Node, int](), dict[fx.Node, int]()
        self.writes, barriers = defaultdict[Hashable, list[fx.Node]](list), 0
        for i, node in enumerate(trace.graph.nodes):
            self.position[node], self.stretch[node] = i, barriers
            barriers += is_barrier(trace, node)
            for storage in trace.storages(written_arguments(node)):
                self.writes[storage].append(node)

    def is_written(self, node: fx.Node, after: fx.Node) -> bool:
        writes = self.writes.get(self._trace.meta[node].storage, [])
        return any(self.position[x] > self.position[after] for x in writes)

    def growing_cats(self) -> list[list[fx.Node]]:
        """Runs of them in which each adds to the one before, and nothing else needs that one whole."""
        chains: dict[fx.Node, list[fx.Node]] = {}  # by their last
        for node in (x for x in self._trace.graph.nodes if aten_name(x.target) in CATS):
            earlier = next((x for x in _pieces(node) if x in chains and self._grows(x, node)), None)
            chains[node] = [*(chains.pop(earlier) if earlier else ()), node]
        return [chain for chain in chains.values() if len(chain) >= sizes.FEWEST_TURNS]

    def _grows(self, inner: fx.Node, outer: fx.Node) -> bool:
        trace, given = self._trace, [inner, *_pieces(inner)]
        is_alike = _dim(trace, inner) == _dim(trace, outer) and self.stretch[inner] == self.stretch[outer]
        is_plain = all(trace.meta[x].dtype == trace.meta[outer].dtype and not self.is_written(x, inner) for x in given)
        readers = [x for x in inner.users if x is not outer]
        is_alike &= all(self.stretch[x] == self.stretch[inner] for x in readers)
        is_private = _pieces(outer).count(inner) == 1 and all(_reads_last_piece(trace, x, inner) for x in readers)
        is_contiguous = all(trace.meta[x].is_contiguous for x in (inner, outer))
        return is_alike and is_plain and is_private and is_contiguous and (not readers or self._is_recurrence(inner))

    def _is_recurrence(self, cat: fx.Node) -> bool:
        """Whether a gradient of the last piece reaches the others, which a read of it would give zeros."""
        *earlier, last = _pieces(cat)
        missing = {x for x in earlier if self._trace.needs_gradient(x)}
        first, reached = min(map(self.position.__getitem__, missing), default=len(self.position)), [last]
        for node in (x for x in reached if self.position[x] > first and self._trace.needs_gradient(x)):
            reached += [x for x in node.all_input_nodes if x not in reached]
        return missing.issubset(reached)


def _can_be_a_copy(trace: Trace, part: fx.Node) -> bool:
    """Whether nothing could tell this view from a contiguous tensor of its own."""
    views = views_of(trace, part)
    if any(is_barrier(trace, user) for x in views for user in x.users) or any(map(reinterprets, views)):
        return False
    return trace.meta[part].is_contiguous or not any((op := aten_op(x.target)) and op.is_view for x in part.users)


def _replace_by_copy(trace: Trace, part: fx.Node, value: fx.Node) -> None:
    copy = call_before(trace, part, aten.clone.default, value, memory_format=torch.contiguous_format)
    redirect(trace, part.users, part, copy)
    trace.graph.erase_node(part)


# ---- A cat that grows


def _pieces(cat: fx.Node) -> list[fx.Node]:
    return list(cat.args[0])  # type: ignore[arg-type]


def _dim(trace: Trace, node: fx.Node) -> int:
    """That of a cat, a slice or a select."""
    op: Any = node.target
    whole = node if aten_name(op) in CATS else node.all_input_nodes[0]
    return int(all_arguments(op, node.args, node.kwargs)[1] % len(trace.meta[whole].shape))


def _reads_last_piece(trace: Trace, part: fx.Node, cat: fx.Node) -> bool:
    """As `found[:, -1]` does."""
    if part.target not in (aten.select.int, aten.slice.Tensor) or (dim := _dim(trace, cat)) != _dim(trace, part):
        return False
    piece = _pieces(cat)[-1]
    whole, last, own = (trace.meta[x] for x in (cat, piece, part))
    may_be_taken_apart = aten_name(piece.target) in CATS and _dim(trace, piece) == dim
    if may_be_taken_apart or len(last.shape) != len(whole.shape):
        return False
    length, start = 1 if part.target is aten.select.int else own.shape[dim], part.args[2] if part.args[2:] else None
    is_last = isinstance(start, int) and (sizes.equal(-start, length) or sizes.equal(start + length, whole.shape[dim]))
    return is_last and sizes.equal(last.shape[dim], length) and _can_be_a_copy(trace, part)


def _join_at_once(trace: Trace, chain: Sequence[fx.Node]) -> None:
    for inner, outer in pairwise(chain):
        for part in [x for x in inner.users if x is not outer]:
            value = _pieces(inner)[-1]
            if part.target is aten.select.int:
                value = call_before(trace, part, aten.select.int, value, _dim(trace, part), 0)
            _replace_by_copy(trace, part, value)
        outer.update_arg(0, [y for x in _pieces(outer) for y in (_pieces(inner) if x is inner else [x])])
        trace.graph.erase_node(inner)


# ---- A tensor that is filled


class _Filled:
    """A new tensor, and the writes to it."""

    def __init__(self, trace: Trace, order: _Order, storage: Hashable) -> None:
        self._trace, self._order, self._writes = trace, order, order.writes[storage]
        self._blank, *views = order.aliases[storage]
        self._early = [x for x in views if order.position[x] <= order.position[self._writes[-1]]]
        self._by_index: dict[int, fx.Node] = {}  # the write to each place
        self._targets: set[fx.Node] = set()  # the views that only serve a write
        self._dim = -1

    def is_a_stack(self) -> bool:
        """Whether each write fills another place along one dim, and calls among them read only filled places."""
        trace, order, blank, last = self._trace, self._order, self._blank, self._writes[-1]
        if aten_name(blank.target) not in _BLANKS or order.stretch[blank] != order.stretch[last]:
            return False
        if not (meta := trace.meta[blank]).is_contiguous or meta.requires_grad or not trace.can_stack(meta.dtype, last):
            return False
        if not all(map(self._note_write, self._writes)) or not sizes.equal(self._length, len(self._writes)):
            return False
        early = [x for x in blank.users if order.position[x] < order.position[last] and x not in self._targets]
        if not all(map(self._reads_a_filled_place, early)):
            return False
        values = [self._by_index[i].args[1] for i in range(self._length)]
        return result_of(trace, last, aten.stack.default, values, self._dim).is_contiguous

    @property
    def _length(self) -> Any:
        return sizes.simplified(self._trace.meta[self._blank].shape[self._dim])

    def _index(self, part: fx.Node) -> int | None:
        """The place that it selects along the dim."""
        is_part = part.target is aten.select.int and _dim(self._trace, part) == self._dim
        index = part.args[2] if is_part and behind_aliases(self._trace, part.args[0]) is self._blank else None
        return index % self._length if isinstance(index, int) and isinstance(self._length, int) else None

    def _note_write(self, write: fx.Node) -> bool:
        trace = self._trace
        if write.target is not aten.copy_.default or write.users or not (value := trace.tensor(write.args[1])):
            return False
        part, meta = behind_aliases(trace, write.args[0]), trace.meta[write]
        if part.target is aten.select.int and not self._by_index:
            self._dim = _dim(trace, part)
        if (index := self._index(part)) is None or self._by_index.setdefault(index, write) is not write:
            return False
        view = write.all_input_nodes[0]
        while view is not self._blank:
            if len(view.users) > 1:
                return False
            self._targets.add(view)
            view = view.all_input_nodes[0]
        is_alike = value.device == meta.device and sizes.all_equal(value.shape, meta.shape)
        return is_alike and value.storage != meta.storage

    def _reads_a_filled_place(self, part: fx.Node) -> bool:
        index, position = self._index(part), self._order.position
        is_filled = index is not None and position[self._by_index[index]] < position[part]
        # With a gradient, the read would pass zeros to the other places.
        return is_filled and not self._trace.needs_gradient(part) and _can_be_a_copy(self._trace, part)

    def rewrite(self) -> None:
        trace, blank, last = self._trace, self._blank, self._writes[-1]
        values = [self._value(self._by_index[i]) for i in range(self._length)]
        for part in (x for x in self._early if x in blank.users and x not in self._targets):
            _replace_by_copy(trace, part, values[self._index(part) or 0])
        stack = call_before(trace, last, aten.stack.default, values, self._dim)
        for node in reversed([x for x in self._early if x in self._targets or x in self._writes]):
            trace.graph.erase_node(node)
        redirect(trace, blank.users, blank, stack)

    def _value(self, write: fx.Node) -> fx.Node:
        """As it is when it is written."""
        value, dtype = write.all_input_nodes[1], self._trace.meta[write].dtype
        if self._trace.meta[value].dtype != dtype:
            return call_before(self._trace, write, aten.to.dtype, value, dtype)
        is_lost = self._order.is_written(value, write)
        return call_before(self._trace, write, aten.clone.default, value) if is_lost else value
