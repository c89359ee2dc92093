"""How each kind of term becomes instructions of a region. A rule admits the term, or raises `Outside`."""

import torch

from ...expression.functions import FUNCTIONS, ROUNDINGS
from ...graph import sizes
from ...index.axes import Axes, Axis, extent
from ...index.element import precision_of
from ...index.terms import Indexed, Term
from ..columns import MAX_PIECES
from ..ir import Value
from . import matrices, ordering  # noqa: F401  (for their rules)
from .along import split_before
from .builder import MIXES_ROWS, Outside, RegionBuilder, matrix, width_of
from .operands import (
    JOINS,
    RESHAPES,
    admit,
    as_matrix,
    axes_before_reshape,
    columns_of,
    is_computable,
    is_worth_computing,
    operands_of,
    origin,
    pieces_of,
    uncast,
)
from .products import Product, with_axes

_LOOKED_THROUGH = 3  # terms that may lie between a new one and a member


def add_product(builder: RegionBuilder, product: Product, in_place: bool) -> None:
    """Without `in_place`, a `cat` is read piece by piece only if the region computes one of the pieces."""
    dtype, columns = product.dtype, product.columns
    if builder.precision not in ("", precision := precision_of(product.output.term, dtype, builder.device)):
        raise Outside(f"one layer multiplies in {builder.precision} and another in {precision}")
    rows, summed = _order(builder, product)
    networks, own = builder.apart(rows)
    if product.networks not in ((), networks):
        raise Outside("its weights are those of an ensemble, and the layers before it are not")
    passed = list(product.inner)
    x = _factor(builder, product.x, rows, summed, dtype, in_place, passed)
    y = builder.multiply(x, uncast(builder, product.weight, dtype), columns, summed, dtype, networks)
    pieces = frozenset(y for y in builder.behind(x) if y.has_rows and not builder.definition(y))
    # A product of inputs alone joins only if they are those of the first, and if it is an ensemble's like that.
    is_wanted = builder.takes_any_layer or product.output.term in builder.seeds
    is_beside = (is_wanted or pieces <= builder.first_factors) and product.networks == networks
    is_beside = is_beside and sizes.equal(extent(own), builder.sizes[0])
    if builder.members and builder.reads.keys() >= pieces and not is_beside:
        raise Outside
    builder.admit(product.output, builder.passing(builder.cast(y, product.output.term.dtype), passed), rows, columns)
    builder.precision, builder.first_factors = precision, builder.first_factors or pieces


def add_inner_product(builder: RegionBuilder, product: Product) -> None:
    """One for each of a row's components, such as an expectation for each action, is a map and a reduction."""
    member, term = builder.members.get(product.x.term), product.output.term
    if not (member and set(member.axes(product.x.axes)[0]) < set(product.rows)):
        raise Outside
    if term.matrix_product and product.dtype != torch.float32:  # whose terms the map would round
        raise Outside
    add_term(builder, term)
    builder.layers -= 1  # it is none, and must not speak for this choice of the rows


def add_root(builder: RegionBuilder, x: Indexed, rows: Axes, columns: Axes) -> None:
    """Adds pointwise code that follows no other member."""
    position = builder.scope.schedule.position
    if position[x.term.node] < position[builder.start] or x.term.op == "drop":
        raise Outside
    admit(builder, x, rows, columns)


def add_term(builder: RegionBuilder, term: Term) -> None:
    """Adds any term but a product. It has the rows of the members that it follows."""
    x = with_axes(term)
    if (found := _inherited(builder, x, _LOOKED_THROUGH if builder.widest else 0)) is None:
        raise Outside
    rows, inherited = found
    columns = tuple(axis for axis in inherited if axis in x.axes)
    admit(builder, x, rows, columns if len(rows + columns) == len(x.axes) else columns_of(x, rows))


def _inherited(builder: RegionBuilder, x: Indexed, depth: int) -> tuple[Axes, Axes] | None:
    """The rows and the columns of the widest member among the operands, or else behind them."""
    before = axes_before_reshape(x.term) if x.term.op in RESHAPES else ()
    operands = [x.term.operands[0].relabelled(before)] if before else operands_of(x)
    members = [(builder.members[y.term], y) for y in operands if y.term in builder.members]
    found = [member.axes(y.axes) for member, y in members if member.value.is_matrix]
    behind = (_inherited(builder, y, depth - 1) for y in operands if depth and is_computable(builder, y.term))
    if (axes := max(found, key=lambda axes: len(axes[1])) if found else next(filter(None, behind), None)) is None:
        return None
    if before and axes[0] == before[: len(axes[0])]:
        return x.axes[: split_before(x.axes, extent(before[len(axes[0]) :]))], ()
    if not set(axes[0]) <= set(x.axes):
        raise Outside(MIXES_ROWS)
    return axes


def _add_slices(builder: RegionBuilder, term: Term) -> None:
    """With all other slices of the same wide member along its columns."""
    base = with_axes(term.operands[0].term)
    if (member := builder.members.get(base.term)) is None:
        raise Outside
    rows, value = member.axes(base.axes)[0], builder.whole(base.term)
    for part in (x for x in base.term.users if x.op == "slice" and x in builder.scope.free):
        axis, start, step, length = part.detail
        if member.columns != (axis,) or step != 1:
            raise Outside(MIXES_ROWS if axis in member.rows else "of a wide row, a region takes only plain slices")
        start, own = max(0, start + value.width) if start < 0 else start, (Axis(length),) * (length != 1)
        piece = builder.emit("slice", [value], value.dtype, matrix(own), start=min(start, value.width))
        builder.admit(Indexed(part, (*base.axes[:axis], *own, *base.axes[axis + 1 :])), piece, rows, own)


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


def is_anchor(builder: RegionBuilder, term: Term) -> bool:
    """Like a product or a map of a wide `cat`, such a term starts a layer that the pattern's check is asked about."""
    base = builder.members.get(term.operands[0].term) if term.op == "slice" else None
    return term.op == "layer_norm" or (base is not None and base.value.width > builder.widest)


def add_anchor(builder: RegionBuilder, term: Term) -> None:
    {"layer_norm": add_term, "slice": _add_slices}.get(term.op, _add_map_of_join)(builder, term)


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
    if x.term in builder.members:
        return builder.arranged(builder.row(x, rows), columns)
    whole = uncast(builder, x, dtype)
    is_narrow = width_of(columns) <= builder.widest
    if is_narrow and (origin(builder, whole.term) == "members" or is_worth_computing(builder, whole.term)):
        return as_matrix(builder, whole, rows, columns)
    if whole.term.op in JOINS and columns == whole.axes[:1] and whole.term in builder.scope.free:
        parts = _parts(whole)
        in_place = in_place and "concat" in builder.scope.ops and all(part.term.holders for part in parts)
        in_place = in_place and len(whole.term.operands) <= MAX_PIECES
        is_stored = all(part.term.holders or part.term in builder.members for part in parts)
        if is_stored and (in_place or any(part.term in builder.members for part in parts)):
            passed += [x.term, whole.term]
            pieces = [_factor(builder, y, rows, axes, dtype, in_place, passed) for y, axes in pieces_of(whole)]
            return builder.emit("concat", pieces, whole.term.dtype, matrix(columns))
    networks, own = builder.apart(rows)
    return builder.read(whole, [own, columns], True, networks)


def _parts(x: Indexed) -> list[Indexed]:
    """`x` and all that it is joined or cast from."""
    inner = x.operands() if x.term.op in (*JOINS, *ROUNDINGS.values()) else []
    return [x, *(part for y in inner for part in _parts(y))]
