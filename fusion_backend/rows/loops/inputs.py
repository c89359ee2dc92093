"""Makes one tensor of what a loop reads in all its turns. Where that is `x[t]`, it is a view of `x`."""

import operator
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...expression.functions import all_arguments
from ...graph import sizes
from ...graph.effects import has_effect
from ...graph.trace import TensorMeta, aten_name, aten_op
from ...match.search import Search
from ...torch_private import tree_leaves
from .turns import Series

aten = torch.ops.aten

_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_Part = tuple[fx.Node, int, int, int | None]  # the tensor, the dim, the start and the length, as in `Slices`


class Slices(NamedTuple):
    """Parts of a `base` that start at even steps along a dim. Without a `length` they lack that dim."""

    base: fx.Node
    dim: int
    starts: range
    length: int | None
    views: tuple[Callable[[Tensor], Tensor], ...] = ()  # that each turn then takes of its part

    @property
    def nodes(self) -> Sequence[fx.Node]:
        return [self.base]

    @property
    def descends(self) -> bool:
        return self.starts.step < 0

    def tensor(self, given: Sequence[Tensor], reverse: bool) -> Tensor:
        """With the turns along its first dim, and with `reverse` the last one first."""
        (x,), starts = given, self.starts[:: -1 if self.descends else 1]
        stop, step = starts[-1] + (self.length or 1), 1 if self.length else starts.step
        if (starts.start, step) != (0, 1) or not sizes.equal(x.shape[self.dim], stop):
            x = aten.slice.Tensor(x, self.dim, starts.start, stop, step)
        if self.length:
            x = x.unflatten(self.dim, (len(starts), self.length))
        x = x.movedim(self.dim, 0) if self.dim else x
        for view in self.views:
            x = view(x)
        return x if reverse == self.descends else x.flip(0)


class Separate(NamedTuple):
    """Tensors that have to be copied. If the last of the `turns` has none, it repeats that of the one before."""

    nodes: Sequence[fx.Node]
    turns: int

    def tensor(self, given: Sequence[Tensor], reverse: bool) -> Tensor:
        padded = [*given, *[given[-1].detach()] * (self.turns - len(given))]
        return torch.stack(padded[:: -1 if reverse else 1])


class Counted(NamedTuple):
    """Integers that each turn fills with its place in a range, such as a sampler's timesteps."""

    numbers: range
    meta: TensorMeta

    @property
    def nodes(self) -> Sequence[fx.Node]:
        return []

    def tensor(self, given: Sequence[Tensor], reverse: bool) -> Tensor:
        numbers, meta = self.numbers[:: -1 if reverse else 1], self.meta
        counter = torch.arange(numbers.start, numbers.stop, numbers.step, dtype=meta.dtype, device=meta.device)
        return counter.view(-1, *[1] * len(meta.shape)).expand(-1, *meta.shape)


class Batched(NamedTuple):
    """A call on integers, such as an embedding, that is made once for the `indices` of all turns."""

    call: fx.Node  # the first turn's
    place: int  # of the indices among its arguments. Only a table comes before them.
    indices: "ByTurn"

    @property
    def nodes(self) -> Sequence[fx.Node]:
        return [*self.call.all_input_nodes[: self.place], *self.indices.nodes]

    def tensor(self, given: Sequence[Tensor], reverse: bool) -> Tensor:
        op: Any = self.call.target
        indices = self.indices.tensor(given[self.place :], reverse)
        return op(*given[: self.place], indices, *self.call.args[self.place + 1 :], **self.call.kwargs)  # type: ignore[no-any-return]


ByTurn = Slices | Separate | Counted | Batched


def by_turn(search: Search, series: Series, turns: int, start: fx.Node) -> ByTurn:
    """`start` is the loop's first call."""
    found: ByTurn | None = _slices(search, series, turns, start not in search.trace.without_grad)
    if not found and len(series) == turns and _can_be_made_again(search, series, search.schedule.stretch[start]):
        found = _counted(search, series) or _batched(search, series, start)
    return found or Separate(series, turns)


def _can_be_made_again(search: Search, series: Series, stretch: int) -> bool:
    """Whether they are calls of one op, which would give the same anywhere in this stretch."""
    trace, schedule = search.trace, search.schedule
    are_alike = all(x.target is series[0].target and schedule.stretch[x] == stretch for x in series)
    memory = trace.storages([[x, *x.all_input_nodes] for x in series])
    is_seen = any(not trace.hooks.isdisjoint(x.users) for x in series)
    return are_alike and not (has_effect(series[0]) or is_seen or any(schedule.writes[x] for x in memory))


def _counted(search: Search, series: Series) -> Counted | None:
    meta = search.trace.meta[series[0]]
    if aten_name(series[0].target) not in ("full", "full_like", "new_full") or meta.dtype != torch.int64:
        return None
    numbers: list[Any] = [x.args[-1] for x in series]
    if any(type(x) is not int for x in numbers) or not (step := numbers[1] - numbers[0]):
        return None
    counted = range(numbers[0], numbers[-1] + step, step)
    return Counted(counted, meta) if len(counted) == len(numbers) and list(counted) == numbers else None


def _batched(search: Search, series: Series, start: fx.Node) -> Batched | None:
    first, op = series[0], aten_op(series[0].target)
    place = int(op is aten.embedding.default)
    if op is None or len(first.all_input_nodes) != place + 1 or first.args[place] is not first.all_input_nodes[place]:
        return None
    # The last two arguments of an embedding make its gradient sparse, or scale it by counts in one call.
    is_batchable = not any(all_arguments(op, first.args, first.kwargs)[3:]) if place else torch.Tag.pointwise in op.tags
    others = [(x.args[:place], x.args[place + 1 :], x.kwargs) for x in series]
    if not is_batchable or any(x != others[0] for x in others) or first.args[place] in tree_leaves(others[0]):
        return None
    indices: Any = tuple(x.args[place] for x in series)
    if not all((meta := search.trace.tensor(x)) and meta.dtype == torch.int64 for x in indices):
        return None
    return Batched(first, place, by_turn(search, indices, len(series), start))


def _slices(search: Search, series: Series, turns: int, has_grad: bool) -> Slices | None:
    trace, parts = search.trace, [x for node in series if (x := _part(search, node))]
    view, is_sliced = _same_view(search, series, parts), len(parts) == len(series)
    if not (view or is_sliced) or len({tuple(map(sizes.symbolic, trace.meta[x].shape)) for x in series}) > 1:
        return None
    bases = tuple(x[0] for x in parts) if is_sliced else tuple(x.all_input_nodes[0] for x in series)
    # Other views are to stand for these. So none may be cut off by `no_grad`, or be given to a hook or the like.
    barriers, pairs = set(search.schedule.barriers[:-1]), zip(series, bases, strict=True)
    is_cut_off = has_grad and any(x in trace.without_grad and trace.meta[base].requires_grad for x, base in pairs)
    if is_cut_off or not all(barriers.isdisjoint(x.users) for x in {*series, *bases}):
        return None
    if view:
        whole = _slices(search, bases, turns, has_grad)
        return whole and whole._replace(views=(*whole.views, view))

    (base, dim, first, length), meta = parts[0], trace.meta[parts[0][0]]
    steps = {b[2] - a[2] for a, b in pairwise(parts)}
    if any(x[1::2] != (dim, length) or not _is_same_tensor(search, x[0], base) for x in parts) or len(steps) > 1:
        return None
    if not (step := steps.pop()) or abs(step) != (length or abs(step)):
        return None
    slices = Slices(base, dim, range(first, first + turns * step, step), length)
    # The last turn may be given a part that the model does not read, unless that would pass a gradient.
    last = slices.starts[-1]
    has_more = last >= 0 and sizes.at_most(last + (length or 1), meta.shape[dim]) and not meta.requires_grad
    return slices if len(series) == turns or has_more else None


def _is_same_tensor(search: Search, a: fx.Node, b: fx.Node) -> bool:
    """Each turn may take the same view again, such as a transpose. A copy will not do, since it may be written."""
    trace, stretch = search.trace, search.schedule.stretch
    if a is b or a.op != "call_function" or has_effect(a) or trace.storages(a) != trace.storages(b):
        return a is b
    is_same_call = (a.target, a.args[1:], a.kwargs, stretch[a]) == (b.target, b.args[1:], b.kwargs, stretch[b])
    return is_same_call and _is_same_tensor(search, a.all_input_nodes[0], b.all_input_nodes[0])


def _same_view(search: Search, series: Series, parts: Sequence[_Part]) -> Callable[[Tensor], Tensor] | None:
    """If each turn takes it of a tensor of its own: a function that does so for all."""
    meta = search.trace.meta
    if all(aten_name(x.target) in _RESHAPES for x in series):
        pairs = ((meta[x], meta[x.all_input_nodes[0]]) for x in series)
        are_views = all((a.dtype, a.storage) == (b.dtype, b.storage) for a, b in pairs)
        return (lambda x: x.reshape(len(x), *meta[series[0]].shape)) if are_views else None
    if len(parts) < len(series) or len({x[1:] for x in parts}) > 1:
        return None
    _, dim, start, length = parts[0]
    return lambda x: x.narrow(dim + 1, start, length) if length else x.select(dim + 1, start)


def _part(search: Search, node: fx.Node) -> _Part | None:
    is_piece = node.target is operator.getitem
    call: Any = node.args[0] if is_piece else node
    names = ("unbind", "chunk", "split", "split_with_sizes") if is_piece else ("select", "slice", "narrow")
    if aten_name(call.target) not in names:
        return None
    meta, (base, *others) = search.trace.meta, all_arguments(call.target, call.args, call.kwargs)
    dim = others[-1 if is_piece else 0] % len(meta[base].shape)
    whole, drops = sizes.simplified(meta[base].shape[dim]), len(meta[node].shape) < len(meta[base].shape)
    length = None if drops else sizes.simplified(meta[node].shape[dim])
    if is_piece:
        start = sum(1 if drops else x.shape[dim] for x in meta[call][: node.args[1]])
    else:
        start = (others[1] or 0) if call.target is not aten.slice.Tensor or others[3] == 1 else None
    if isinstance(start, int) and start < 0:
        start += whole
    is_static = isinstance(start, int) and start >= 0 and isinstance(length, int | None) and length != 0
    return (base, dim, start, length) if is_static else None  # type: ignore[return-value]
