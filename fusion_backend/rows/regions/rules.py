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


def add_product(builder: RegionBuilder, product: Product, in_place: bool) -> None:
    """Without `in_place`, a `cat` is read piece by piece only if the region computes one of the pieces."""
    dtype, columns = product.dtype, product.columns
    if builder.precision not in ("", precision := precision_of(product.output.term, dtype, builder.device)):
        raise Outside(f"one layer multiplies in {builder.precision} and another in {precision}")
    rows, summed = _order(builder, product)
    passed = list(product.inner)
    x = _factor(builder, product.x, rows, summed, dtype, in_place, passed)
    weight = builder.read(_uncast(builder, product.weight, dtype), [columns, summed])
    pieces = tuple(_pieces(builder, x))
    if builder.members and builder.reads.keys() >= set(pieces) and pieces != builder.first_factors:
        raise Outside  # a product of inputs alone joins only if they are those of the first
    y = builder.emit("matmul", [weight, x], torch.promote_types(dtype, torch.float32), matrix(columns))
    builder.admit(product.output, builder.passing(builder.cast(y, product.output.term.dtype), passed), rows, columns)
    builder.precision, builder.first_factors = precision, builder.first_factors or pieces


def add_root(builder: RegionBuilder, x: Indexed, rows: Axes, columns: Axes) -> None:
    """Adds pointwise code that follows no other member."""
    position = builder.scope.schedule.position
    if position[x.term.node] < position[builder.start] or x.term.op == "drop":
        raise Outside
    _add_map(builder, x, rows, columns)


def add_pointwise(builder: RegionBuilder, term: Term) -> None:
    x = with_axes(term)
    for y in x.operands():
        if (member := builder.members.get(y.term)) and member.value.is_matrix and len(y.axes) == len(x.axes):
            return _add_map(builder, x, *member.axes(y.axes))
    raise Outside


def add_reshape(builder: RegionBuilder, term: Term) -> None:
    """A reshape that only regroups the rows and the columns among themselves changes nothing in a row program."""
    (base,) = term.operands
    rows, columns = (member := _member(builder, base)).axes(base.axes)
    places, width = tuple(range(len(term.sizes))), member.value.width
    split = next((i for i in range(len(places) + 1) if sizes.equal(math.prod(term.sizes[i:]), width)), None)
    if split is None or rows + columns != tuple(range(len(base.axes))):
        raise Outside
    builder.members[term] = Member(member.value, places[:split], places[split:], is_view=True)


def _add_layer_norm(builder: RegionBuilder, term: Term) -> None:
    y, (count, eps) = with_axes(term), term.detail
    x, *parameters = y.operands()
    rows, columns = (member := _member(builder, x)).axes(x.axes)
    if len(x.axes) != len(y.axes) or set(columns) != set(y.axes[:count]):
        raise Outside
    dtype, shape = torch.promote_types(term.dtype, torch.float32), matrix(columns)
    value = builder.emit("layer_norm", [member.value], dtype, shape, eps=eps)
    for function, neutral, parameter in zip(("mul", "add"), ("1.0", "0.0"), parameters, strict=True):
        if (operand := builder.operand(parameter, rows, columns)) != neutral:
            value = builder.apply(function, [value, operand], dtype, shape)
    builder.admit(y, builder.cast(value, term.dtype), rows, columns)


def _add_slices(builder: RegionBuilder, term: Term) -> None:
    """With all other slices of the same member along its columns."""
    base = with_axes(term.operands[0].term)
    rows, _ = (member := _member(builder, base)).axes(base.axes)
    for part in (x for x in base.term.users if x.op == "slice" and x in builder.scope.free):
        axis, start, step, length = part.detail
        if member.columns != (axis,) or step != 1:
            raise Outside
        start, own = max(0, start + member.value.width) if start < 0 else start, (Axis(length),) * (length != 1)
        value = builder.emit(
            "slice", [member.value], member.value.dtype, matrix(own), start=min(start, member.value.width)
        )
        builder.admit(Indexed(part, (*base.axes[:axis], *own, *base.axes[axis + 1 :])), value, rows, own)


def is_joined(x: Indexed) -> bool:
    return any(part.term.op in JOINS for part in _parts(x))


def is_map_of_join(term: Term) -> bool:
    """Whether it is a function of one `cat` and of numbers. A product looks through a cast by itself."""
    tensors = {x for x in term.operands if x.term.op != "const"}
    is_map = term.op in FUNCTIONS and term.op not in ROUNDINGS.values() and term.dtype.is_floating_point
    return is_map and len(tensors) == 1 and tensors.pop().term.op in JOINS


def _add_map_of_join(builder: RegionBuilder, term: Term) -> None:
    x = with_axes(term)
    join = next(y for y in x.operands() if y.term.op != "const")
    known = (builder.members[y.term].axes(y.axes)[0] for y in _parts(join) if y.term in builder.members)
    rows, columns = next(known, ()), join.axes[:1]
    if set(rows + columns) != set(x.axes) or sizes.symbols([columns[0].size]):
        raise Outside
    passed: list[Term] = []
    joined = _factor(builder, join, rows, columns, None, False, passed)
    operands = [joined if y == join else str(y.term.detail) for y in x.operands()]
    builder.admit(x, builder.passing(builder.apply(term.op, operands, term.dtype, joined.shape), passed), rows, columns)


# By the term's op. Like a product or a map of a `cat`, each starts a layer that the pattern's check is asked about.
ANCHORS: dict[str, Callable[[RegionBuilder, Term], None]] = {
    "layer_norm": _add_layer_norm,
    "slice": _add_slices,
}


def add_anchor(builder: RegionBuilder, term: Term) -> None:
    ANCHORS.get(term.op, _add_map_of_join)(builder, term)


def _member(builder: RegionBuilder, x: Indexed) -> Member:
    if x.term not in builder.members:
        raise Outside
    return builder.members[x.term]


def _add_map(builder: RegionBuilder, x: Indexed, rows: Axes, columns: Axes) -> None:
    operands = [builder.operand(y, rows, columns) for y in x.operands()]
    builder.admit(x, builder.apply(x.term.op, operands, x.term.dtype, matrix(columns)), rows, columns)


def _order(builder: RegionBuilder, product: Product) -> tuple[Axes, Axes]:
    """The rows and the summed axes, in the order in which the region has them already."""
    for x in _parts(product.x):
        if x.term in builder.members:
            rows, columns = builder.members[x.term].axes(x.axes)
            if set(rows) == set(product.rows):
                return rows, columns if set(columns) == set(product.summed) else product.summed
    return product.rows, product.summed


def _factor(
    builder: RegionBuilder,
    x: Indexed,
    rows: Axes,
    columns: Axes,
    dtype: torch.dtype | None,
    in_place: bool,
    passed: list[Term],
) -> Value:
    """The term as [rows, width], for a product in `dtype`."""
    if value := builder.member(x, rows, columns):
        return value
    whole = _uncast(builder, x, dtype)
    if whole.term.op in JOINS and columns == whole.axes[:1] and whole.term in builder.scope.free:
        parts = _parts(whole)
        in_place = in_place and "concat" in builder.scope.ops and all(part.term.holders for part in parts)
        if in_place or any(part.term in builder.members for part in parts):
            passed += [x.term, whole.term]
            pieces = [_factor(builder, y, rows, axes, dtype, in_place, passed) for y, axes in _split(whole)]
            return builder.emit("concat", pieces, whole.term.dtype, matrix(columns))
    return builder.read(whole, [rows, columns], by_rows=True)


def _pieces(builder: RegionBuilder, x: Value) -> Iterator[Value]:
    each = builder.definition(x)
    yield from (z for y in each.operands for z in _pieces(builder, y)) if each else [x]


def _uncast(builder: RegionBuilder, x: Indexed, dtype: torch.dtype | None) -> Indexed:
    """A product rounds what it multiplies anyway. A cast that another layer might compute is left to that one."""
    if dtype and x.term.op == ROUNDINGS.get(dtype) and x.term in builder.scope.free:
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
