"""How each kind of term becomes instructions of a region. A rule admits the term, or raises `Outside`."""

import math
from collections.abc import Callable, Iterator

import torch

from ...expression.functions import FUNCTIONS, ROUNDINGS
from ...graph import sizes
from ...index.axes import Axes, Axis
from ...index.element import precision_of
from ...index.terms import Indexed, Term
from ..ir import Value
from .builder import Member, Outside, RegionBuilder, matrix
from .products import Product, with_axes

JOINS = ("cat", "stack")


def add_product(region: RegionBuilder, product: Product, in_place: bool) -> None:
    """Without `in_place`, a `cat` is read piece by piece only if the region computes one of the pieces."""
    dtype, columns = product.dtype, product.columns
    if region.precision not in ("", precision := precision_of(product.output.term, dtype, region.device)):
        raise Outside(f"one layer multiplies in {region.precision} and another in {precision}")
    rows, summed = _order(region, product)
    passed = list(product.inner)
    x = _factor(region, product.x, rows, summed, dtype, in_place, passed)
    weight = region.read(_uncast(region, product.weight, dtype), [columns, summed])
    pieces = tuple(_pieces(region, x))
    if region.members and region.reads.keys() >= set(pieces) and pieces != region.first_factors:
        raise Outside
    y = region.emit("matmul", [weight, x], torch.promote_types(dtype, torch.float32), matrix(columns))
    region.admit(product.output, region.passing(region.cast(y, product.output.term.dtype), passed), rows, columns)
    region.precision, region.first_factors = precision, region.first_factors or pieces


def add_root(region: RegionBuilder, x: Indexed, rows: Axes, columns: Axes) -> None:
    """Adds pointwise code that follows no other member."""
    position = region.scope.schedule.position
    if position[x.term.node] < position[region.seed] or x.term.op == "drop":
        raise Outside
    _add_map(region, x, rows, columns)


def add_pointwise(region: RegionBuilder, term: Term) -> None:
    x = with_axes(term)
    for y in x.operands():
        if (member := region.members.get(y.term)) and member.value.is_matrix and len(y.axes) == len(x.axes):
            return _add_map(region, x, *member.axes(y.axes))
    raise Outside


def add_reshape(region: RegionBuilder, term: Term) -> None:
    """A reshape that only regroups the rows and the columns among themselves changes nothing in a row program."""
    (base,) = term.operands
    rows, columns = (member := _member(region, base)).axes(base.axes)
    places, width = tuple(range(len(term.sizes))), member.value.width
    split = next((i for i in range(len(places) + 1) if sizes.equal(math.prod(term.sizes[i:]), width)), None)
    if split is None or rows + columns != tuple(range(len(base.axes))):
        raise Outside
    region.members[term] = Member(member.value, places[:split], places[split:], is_view=True)


def _add_layer_norm(region: RegionBuilder, term: Term) -> None:
    y, (count, eps) = with_axes(term), term.detail
    x, *parameters = y.operands()
    rows, columns = (member := _member(region, x)).axes(x.axes)
    if len(x.axes) != len(y.axes) or set(columns) != set(y.axes[:count]):
        raise Outside
    dtype, shape = torch.promote_types(term.dtype, torch.float32), matrix(columns)
    value = region.emit("layer_norm", [member.value], dtype, shape, eps=eps)
    for function, neutral, parameter in zip(("mul", "add"), ("1.0", "0.0"), parameters, strict=True):
        if (operand := region.operand(parameter, rows, columns)) != neutral:
            value = region.apply(function, [value, operand], dtype, shape)
    region.admit(y, region.cast(value, term.dtype), rows, columns)


def _add_slices(region: RegionBuilder, term: Term) -> None:
    """With all other slices of the same member along its columns."""
    base = with_axes(term.operands[0].term)
    rows, _ = (member := _member(region, base)).axes(base.axes)
    for part in (x for x in base.term.users if x.op == "slice" and x in region.scope.free):
        axis, start, step, length = part.detail
        if member.columns != (axis,) or step != 1:
            raise Outside
        start, own = max(0, start + member.value.width) if start < 0 else start, (Axis(length),) * (length != 1)
        value = region.emit(
            "slice", [member.value], member.value.dtype, matrix(own), start=min(start, member.value.width)
        )
        region.admit(Indexed(part, (*base.axes[:axis], *own, *base.axes[axis + 1 :])), value, rows, own)


def is_joined(x: Indexed) -> bool:
    return any(part.term.op in JOINS for part in _parts(x))


def is_map_of_join(term: Term) -> bool:
    """Whether it is a function of one `cat` and of numbers. A product looks through a cast by itself."""
    tensors = {x for x in term.operands if x.term.op != "const"}
    is_map = term.op in FUNCTIONS and term.op not in ROUNDINGS.values() and term.dtype.is_floating_point
    return is_map and len(tensors) == 1 and tensors.pop().term.op in JOINS


def _add_map_of_join(region: RegionBuilder, term: Term) -> None:
    x = with_axes(term)
    join = next(y for y in x.operands() if y.term.op != "const")
    known = (region.members[y.term].axes(y.axes)[0] for y in _parts(join) if y.term in region.members)
    rows, columns = next(known, ()), join.axes[:1]
    if set(rows + columns) != set(x.axes) or sizes.symbols([columns[0].size]):
        raise Outside
    passed: list[Term] = []
    joined = _factor(region, join, rows, columns, None, False, passed)
    operands = [joined if y == join else str(y.term.detail) for y in x.operands()]
    region.admit(x, region.passing(region.apply(term.op, operands, term.dtype, joined.shape), passed), rows, columns)


# Beside products, these start a part of a region that the pattern's check is asked about.
HEADS: dict[str, Callable[[RegionBuilder, Term], None]] = {
    "layer_norm": _add_layer_norm,
    "slice": _add_slices,
    **dict.fromkeys(FUNCTIONS, _add_map_of_join),
}


def add_head(region: RegionBuilder, term: Term) -> None:
    HEADS[term.op](region, term)


def _member(region: RegionBuilder, x: Indexed) -> Member:
    if x.term not in region.members:
        raise Outside
    return region.members[x.term]


def _add_map(region: RegionBuilder, x: Indexed, rows: Axes, columns: Axes) -> None:
    operands = [region.operand(y, rows, columns) for y in x.operands()]
    region.admit(x, region.apply(x.term.op, operands, x.term.dtype, matrix(columns)), rows, columns)


def _order(region: RegionBuilder, product: Product) -> tuple[Axes, Axes]:
    """The rows and the summed axes, in the order in which the region has them already."""
    for x in _parts(product.x):
        if x.term in region.members:
            rows, columns = region.members[x.term].axes(x.axes)
            if set(rows) == set(product.rows):
                return rows, columns if set(columns) == set(product.summed) else product.summed
    return product.rows, product.summed


def _factor(
    region: RegionBuilder,
    x: Indexed,
    rows: Axes,
    columns: Axes,
    dtype: torch.dtype | None,
    in_place: bool,
    passed: list[Term],
) -> Value:
    """The term as [rows, width], for a product in `dtype`."""
    if value := region.member(x, rows, columns):
        return value
    whole = _uncast(region, x, dtype)
    if whole.term.op in JOINS and columns == whole.axes[:1] and whole.term in region.scope.free:
        parts = _parts(whole)
        in_place = in_place and "concat" in region.scope.ops and all(part.term.holders for part in parts)
        if in_place or any(part.term in region.members for part in parts):
            passed += [x.term, whole.term]
            pieces = [_factor(region, y, rows, axes, dtype, in_place, passed) for y, axes in _split(whole)]
            return region.emit("concat", pieces, whole.term.dtype, matrix(columns))
    return region.read(whole, [rows, columns], by_rows=True)


def _pieces(region: RegionBuilder, x: Value) -> Iterator[Value]:
    each = region.definition(x)
    yield from (z for y in each.operands for z in _pieces(region, y)) if each else [x]


def _uncast(region: RegionBuilder, x: Indexed, dtype: torch.dtype | None) -> Indexed:
    """A product rounds what it multiplies anyway. A cast that another layer might compute is left to that one."""
    if dtype and x.term.op == ROUNDINGS.get(dtype) and x.term in region.scope.free:
        (inner,) = x.operands()
        if inner.term.op in ("leaf", "slice", *JOINS) and inner.term.holders:
            return inner
    return x


def _split(x: Indexed) -> Iterator[tuple[Indexed, Axes]]:
    """The pieces of a "cat" or a "stack", each with an axis of its own in the place of the joined one."""
    for i, piece in enumerate(x.term.operands):
        if 0 in piece.axes:
            length = sizes.simplified(piece.term.sizes[piece.axes.index(0)])
        else:
            length = 1 if x.term.op == "stack" else x.term.detail[i]
        if not isinstance(length, int) and not getattr(length, "is_number", False):
            raise Outside
        axis = Axis(int(length))
        yield piece.relabelled((axis, *x.axes[1:])), () if axis.size == 1 else (axis,)


def _parts(x: Indexed) -> list[Indexed]:
    """`x` and all that it is joined or cast from."""
    inner = x.operands() if x.term.op in (*JOINS, *ROUNDINGS.values()) else []
    return [x, *(part for y in inner for part in _parts(y))]
