"""Reads q and k as projections in which pairs of each head's columns are mixed. rotation.py has the form.

Each guess at the pairs gives an element for their first members and one for their second. For those, the model's
chunks, stacks and cats are gone, and what is left is pointwise code on the projection and on tables.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from fusion_backend.pattern import CUDA_TYPES, Axis, Element, Expression, View, extent

from ..common.checks import Refusal
from ..common.tensors import dtype_name
from .packing import Projection, projection
from .parts import CASTS, Axes
from .read_core import Core
from .rotation import MAX_TABLES, MEMBERS, Rotation

_MAX_STEPS = 128  # of the code for q or for k


class Rotated(NamedTuple):
    q: Projection
    k: Projection
    rotation: Rotation
    tables: Sequence[View]


class _Side(NamedTuple):
    """What is found for q or for k."""

    whole: Projection
    interleaved: bool
    results: Sequence[Element]
    members: Sequence[Element]
    tables: Sequence[Element]


def read_rotation(core: Core, batch: Axes, heads: Axes, device: torch.device) -> Rotated | None:
    size = extent(core.size)
    if not isinstance(size, int):
        return None
    lengths = [int(extent(axes)) for _, axes in _uncast(core.q, core).pieces(core.size) or ()]
    for width in dict.fromkeys([size, *accumulate(lengths)]):
        for interleaved in (False, True) if width % 2 == 0 else ():
            pairs = _axes(width // 2)
            q = _side(core.q, core, heads, pairs, interleaved, device)
            k = q and _side(core.k, core, heads, pairs, interleaved, device)
            if q and k and q.interleaved == k.interleaved and (found := _joined(q, k, core, batch, heads, pairs)):
                return found
    return None


def _axes(size: int) -> Axes:
    return (Axis(size),) if size > 1 else ()


def _uncast(x: Element, core: Core) -> Element:
    """Without the casts that the scores' product makes anyway."""
    while x.function in CASTS and dtype_name(x.dtype) == core.scores.precision:
        (x,) = x.operands
    return x


def _table(x: Element) -> Element:
    """The kernel makes a cast itself."""
    is_cast = x.function in CASTS and x.operands[0].stored and x.operands[0].dtype in CUDA_TYPES
    return x.operands[0] if is_cast else x


def _leaves(
    results: Sequence[Element], heads: Axes, pairs: Axes, device: torch.device
) -> tuple[dict[Element, Projection], list[Element]]:
    """The projections that the results are made of, and the last values on the way that owe nothing to those."""
    members: dict[Element, Projection] = {}
    tables: dict[Element, None] = {}
    known: dict[Element, bool] = {}

    def depends(x: Element) -> bool:
        if x not in known:
            known[x], source = False, x.source()
            if found := not source and projection(x, heads, pairs, device):
                members[x], known[x] = found, True
            elif len(known) < _MAX_STEPS:
                operands = [source] if source else x.operands
                others = [each for each in operands if not depends(each)]
                if len(others) < len(operands):
                    known[x] = True
                    tables.update(dict.fromkeys(_table(each) for each in others if each.number() is None))
        return known[x]

    return members if all(map(depends, results)) else {}, list(tables)


def _side(y: Element, core: Core, heads: Axes, pairs: Axes, interleaved: bool, device: torch.device) -> _Side | None:
    """`interleaved` is said of y. The projection may differ, since reordering q and k alike changes no score."""
    count, size = int(extent(pairs)), int(extent(core.size))
    step, gap = (2, 1) if interleaved else (1, count)
    results = [x for start in (0, gap) if (x := y.sliced(core.size, start, step, pairs))]
    members, tables = _leaves(results, heads, pairs, device)
    if len(results) != 2 or len(members) != 2:
        return None
    order = sorted(members, key=lambda x: members[x].start)
    first, second = (members[x] for x in order)
    is_paired = second.start == first.start + 1
    whole = first.widened(core.size)
    expected = [(first, 0, 1 + is_paired), (second, 1 if is_paired else count, 1 + is_paired)]
    if not all(whole.has(x, heads, pairs, start, stride) for x, start, stride in expected):
        return None
    if 2 * count < size:
        others = _axes(size - 2 * count)
        rest = _uncast(y, core).sliced(core.size, 2 * count, 1, others)
        while rest and (source := _uncast(rest, core).source()):
            rest = source
        kept = rest and projection(_uncast(rest, core), heads, others, device)
        if not (kept and whole.has(kept, heads, others, 2 * count, 1)):
            return None
    return _Side(whole, is_paired, results, order, tables)


def _joined(q: _Side, k: _Side, core: Core, batch: Axes, heads: Axes, pairs: Axes) -> Rotated | None:
    names: dict[View, str] = {}
    functions: list[Expression] = []
    for side, tokens, members in ((q, core.queries, MEMBERS[:2]), (k, core.keys, MEMBERS[2:])):
        inputs = dict(zip(members, side.members, strict=True))
        for table in side.tables:
            if (view := table.view(batch, heads, tokens, pairs)) is None or not view.stored:
                return None
            inputs[names.setdefault(view, f"a{len(names)}")] = table
        own = [x.expression(inputs) for x in side.results]
        if not all(function.differentiates(name) for function in own for name in members):
            return None
        functions += own
    rotation = Rotation(int(extent(pairs)), q.interleaved, Expression.join([*MEMBERS, *names.values()], *functions))
    if any(x.requires_grad for x in names):
        raise Refusal("the layer is fused in parts, since its rotation reads a table that needs a gradient")
    return Rotated(q.whole, k.whole, rotation, list(names)) if len(names) <= MAX_TABLES and rotation.is_linear else None
