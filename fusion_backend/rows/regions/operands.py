"""Gives a region the values that a term needs: those of its members, what it can compute, and else inputs."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ...expression.expression import constant
from ...expression.functions import FUNCTIONS, ROUNDINGS
from ...graph import sizes
from ...index.axes import Axes, Axis, Index
from ...index.element import precision_of
from ...index.integers import function_of
from ...index.steps import is_step
from ...index.terms import Indexed, Term
from ...index.view import View
from ..ir import Value
from .builder import MIXES_ROWS, Outside, RegionBuilder, Row, lengths, matrix, width_of
from .lookup_sums import lookup_sum
from .products import in_memory_order
from .seeds import constant_factor

JOINS = ("cat", "stack")
RESHAPES = ("reshape", "broadcast_reshape")

_INLINED_DEPTH = 6
_MOST_TERMS = 64  # that are computed for one operand
_WIDEST_TABLE = 64  # of a value that is the same in all rows, and that each of them computes

# Takes a term that is not pointwise, its rows and its columns.
Rule = Callable[[RegionBuilder, Indexed, Axes, Axes], Row]
RULES: dict[str, Rule] = {}


def rule(ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), function))
        return function

    return register


def dtype_of(term: Term) -> torch.dtype:
    """A region holds integers as floats."""
    return torch.float32 if term.dtype == torch.int64 else term.dtype


def is_view(term: Term) -> bool:
    return term.op == "reshape" or (term.op in ("slice", "broadcast_reshape") and not term.producers)


def operands_of(x: Indexed) -> list[Indexed]:
    """With the axes of `x` where they pass through, and new ones elsewhere."""
    term = x.term
    if term.op in JOINS:
        return [piece for piece, _ in pieces_of(x)]
    if term.op in RESHAPES:
        return [term.operands[0].relabelled(axes_before_reshape(term))]
    if term.op in ("slice", "take"):
        base, axis = term.operands[0].term, term.detail[0]
        later = x.axes[axis + (len(x.axes) == len(base.sizes)) :]
        return [Indexed(base, (*x.axes[:axis], Axis(sizes.simplified(base.sizes[axis])), *later))]
    return x.operands(tuple(Axis(sizes.simplified(size)) for size in term.summed))


def exchanged(y: Indexed, rows: Axes, columns: Axes) -> tuple[list[Indexed], Axes, Axes, Axes]:
    """For a term from `Terms.exchange`: its operands, the columns that they share with it, its own, and theirs."""
    own, over = y.axes[: y.term.detail[0]], tuple(map(Axis, y.term.summed))
    if not set(rows).isdisjoint(own):
        raise Outside(MIXES_ROWS)
    return y.operands(over), tuple(axis for axis in columns if axis not in own), own, over


def axes_before_reshape(term: Term) -> Axes:
    """New ones, outermost first."""
    (base,) = term.operands
    own = [size for _, size in sorted(zip(base.axes, base.term.sizes, strict=True), key=lambda pair: pair[0])]
    return tuple(Axis(sizes.simplified(size)) for size in term.summed or own)


def pieces_of(x: Indexed) -> Iterator[tuple[Indexed, Axes]]:
    """Those of a "cat" or a "stack", each with an axis of its own in the place of the joined one."""
    for i, piece in enumerate(x.term.operands):
        if 0 in piece.axes:
            length = sizes.simplified(piece.term.sizes[piece.axes.index(0)])
        else:
            length = 1 if x.term.op == "stack" else x.term.detail[i]
        if not isinstance(length, int) and not getattr(length, "is_number", False):
            raise Outside("its widths change from call to call")
        axis = Axis(int(length))
        yield piece.relabelled((axis, *x.axes[1:])), () if axis.size == 1 else (axis,)


def columns_of(x: Indexed, rows: Axes) -> Axes:
    return tuple(axis for axis in in_memory_order(x) if axis not in rows)


def compute(builder: RegionBuilder, x: Indexed, rows: Axes, columns: Axes, depth: int = 0) -> Row:
    """Emits the term itself."""
    if _is_seed(builder, x.term) and set(rows).isdisjoint(x.axes):
        return _seed(builder, x, rows)
    with contextlib.suppress(Outside):
        if x.term.op == "sum" and (row := lookup_sum(builder, x, rows)):
            return row
    if (function := function_of(x.term)) is None:
        return RULES[x.term.op](builder, x, rows, columns)
    operands = [operand(builder, y, rows, columns, depth) for y in x.operands()]
    if is_step(x.term):
        operands = [_as_stored(builder, value, y.term) for value, y in zip(operands, x.term.operands, strict=True)]
    return Row(builder.apply(function, operands, dtype_of(x.term), matrix(columns)), columns)


def _as_stored(builder: RegionBuilder, value: Value | str, term: Term) -> Value | str:
    """A map computes in float32. A step has to see the 16 bits that eager's does, and that the region gives out."""
    while term.op == "detach":
        term = term.operands[0].term
    if term.dtype not in ROUNDINGS or not isinstance(value, Value) or value in builder.reads:
        return value
    return builder.apply(ROUNDINGS[term.dtype], [value], term.dtype, value.shape)


def _is_seed(builder: RegionBuilder, term: Term) -> bool:
    """Whether it is the product of a constant vector, which each row then computes."""
    return constant_factor(term) is not None and not sizes.equal(builder.sizes[0], 1)


def _seed(builder: RegionBuilder, x: Indexed, rows: Axes) -> Row:
    summed = tuple(Axis(sizes.simplified(size)) for size in x.term.summed)
    (product,), place = x.operands(summed), constant_factor(x.term)
    vector, weight = product.operands()[:: -1 if place else 1]
    columns, dtype = columns_of(x, rows), min(x.term.dtype, product.term.dtype, key=lambda dtype: dtype.itemsize)
    if builder.precision != precision_of(x.term, dtype, builder.device) or builder.ensemble:
        raise Outside
    factor = as_matrix(builder, vector, rows, summed)
    y = builder.multiply(factor, uncast(builder, weight, dtype), columns, summed, dtype)
    return Row(builder.passing(builder.cast(y, x.term.dtype), [product.term]), columns)


def uncast(builder: RegionBuilder, x: Indexed, dtype: torch.dtype | None) -> Indexed:
    """A product rounds what it multiplies anyway. A cast that another layer might compute is left to that one."""
    if dtype and x.term.op == ROUNDINGS.get(dtype) and x.term in builder.scope.free:
        (inner,) = x.operands()
        if inner.term.op in ("leaf", "slice", *JOINS) and inner.term.holders:
            return inner
    return x


def admit(builder: RegionBuilder, x: Indexed, rows: Axes, columns: Axes) -> None:
    """Computes the term, and makes it a member."""
    row = compute(builder, x, rows, columns)
    if is_view(x.term):
        return builder.admit(x, row.value, rows, row.axes, row)
    value = builder.arranged(row, columns)
    made = builder.definition(value)
    is_own = made is not None and made.op in ("map", "concat")
    return builder.admit(x, value if is_own else builder.cast(value, dtype_of(x.term)), rows, columns)


def operand(builder: RegionBuilder, x: Indexed, rows: Axes, columns: Axes, depth: int = 0) -> Value | str:
    """What a map with these axes reads for the term. It broadcasts to them, or is the text of a constant."""
    term = x.term
    if term.op == "const":
        return str(term.detail)
    if term.op == "noise":
        # What is inlined may also be computed elsewhere, where it would get other noise.
        view = View.of(term, [Index.over([axis]) for axis in x.axes], [rows, columns])
        if depth or view is None or len(x.axes) < len(rows + columns):
            raise Outside("its noise would be drawn twice")
        noise = builder.emit("rand", [builder.rng], torch.float32, matrix(columns), stream=len(builder.drawn))
        builder.drawn[noise] = view
        return noise
    if _is_member(builder, x, rows):
        return builder.arranged(builder.row(x, rows), columns)
    if function_of(term) and _is_inlined(builder, term, depth):
        with contextlib.suppress(Outside):
            return _inlined(builder, x, rows, columns, depth + 1).value
    elif not function_of(term) and (row := _computed(builder, x, rows)):
        return builder.arranged(row, columns)
    own = tuple(axis for axis in columns if axis in x.axes)
    if own not in ((), columns) and builder.widest >= width_of(columns):
        return builder.arranged(_read_row(builder, x, rows, own), columns)
    return _read(builder, x, rows, columns)


def row_of(builder: RegionBuilder, x: Indexed, rows: Axes) -> Row:
    """The term with its own columns."""
    if _is_member(builder, x, rows):
        return builder.row(x, rows)
    columns = columns_of(x, rows)
    if not function_of(x.term) and (row := _computed(builder, x, rows)):
        return row
    builder.require_narrow(width_of(columns))
    return Row(as_matrix(builder, x, rows, columns), columns)


def as_matrix(builder: RegionBuilder, x: Indexed, rows: Axes, columns: Axes) -> Value:
    """Like `operand`, but with just these axes, and of floats or booleans."""
    return _spread(builder, operand(builder, x, rows, columns, depth=1), x.term, columns)


def _spread(builder: RegionBuilder, value: Value | str, term: Term, columns: Axes) -> Value:
    if isinstance(value, Value) and value.shape == matrix(columns) and value.dtype != torch.int64:
        return value
    return builder.cast(value, dtype_of(term), matrix(columns))


def _read_row(builder: RegionBuilder, x: Indexed, rows: Axes, columns: Axes) -> Row:
    return Row(_spread(builder, _read(builder, x, rows, columns), x.term, columns), columns)


def _read(builder: RegionBuilder, x: Indexed, rows: Axes, columns: Axes) -> Value:
    networks, rows = builder.apart(rows)
    groups = [axes if set(axes) & set(x.axes) else () for axes in (rows, columns)]
    # Such a table, as of rotary embeddings, would have to be written out for every row and every head.
    if groups[0] and not set(groups[1]) <= set(x.axes):
        raise Outside("it repeats a row's values along a wide row")
    rank = 2 if groups[0] else min(2, len(builder.holder(x.term).meta.shape))  # a view would cost each call host time
    by_rows = rank == 2 and groups[0] == rows and (bool(rows) or sizes.equal(builder.sizes[0], 1))
    value = builder.read(x, groups[2 - rank :], by_rows, networks)
    is_mask = x.term.dtype == torch.bool
    return builder.apply("ne", [value, constant(0)], torch.bool, matrix(columns)) if is_mask else value


def _is_member(builder: RegionBuilder, x: Indexed, rows: Axes) -> bool:
    """A term that follows from members is made one first, if it can be."""
    if x.term not in builder.members and set(rows) <= set(x.axes) and origin(builder, x.term) == "members":
        admit(builder, x, rows, columns_of(x, rows))
    return x.term in builder.members


def _is_inlined(builder: RegionBuilder, term: Term, depth: int) -> bool:
    """Whether a map computes pointwise code on the region's inputs itself."""
    if term not in builder.scope.free:
        return False
    unstored = not term.holders and term.op in FUNCTIONS  # such as addmm's scaled addend
    return unstored or (term in builder.scope.wanted and depth < _INLINED_DEPTH) or is_worth_computing(builder, term)


def _computed(builder: RegionBuilder, x: Indexed, rows: Axes) -> Row | None:
    """For other code on the region's inputs."""
    with contextlib.suppress(Outside):
        if is_worth_computing(builder, x.term):
            columns = columns_of(x, rows)
            if set(rows).isdisjoint(x.axes) and not (is_table(builder, x) or _is_seed(builder, x.term)):
                return None
            return _inlined(builder, x, rows, columns)
    return None


def _inlined(builder: RegionBuilder, x: Indexed, rows: Axes, columns: Axes, depth: int = 0) -> Row:
    key = x.term, tuple(map((rows + columns).index, x.axes)), len(rows), tuple(lengths(columns))
    if key not in builder.inlined:
        value = builder.arranged(compute(builder, x, rows, columns, depth), columns)
        builder.inlined[key] = builder.passing(value, [x.term])
    return Row(builder.inlined[key], columns)


def is_table(builder: RegionBuilder, x: Indexed) -> bool:
    """Whether a term without rows is made from a few numbers, such as parameters, and not from the rows."""
    widths = (width_of(y.axes) for y in (x, *operands_of(x)))
    return all(n <= _WIDEST_TABLE and (n == 1 or not sizes.equal(n, builder.sizes[0])) for n in widths)


def is_worth_computing(builder: RegionBuilder, term: Term) -> bool:
    """Whether it is code on the region's inputs that the graph may then do without."""
    while is_view(term) and term.holders:
        term = term.operands[0].term
    is_needed = term.readers or term.op == "drop"
    if is_needed or origin(builder, term) != "inputs":
        return False
    builder.moves_columns = True
    return True


def is_computable(builder: RegionBuilder, term: Term) -> bool:
    has_rule = bool(function_of(term)) or term.op in RULES
    return has_rule and term in builder.scope.free and (not builder.scope.is_product(term) or _is_seed(builder, term))


def origin(builder: RegionBuilder, term: Term) -> str:
    """Gives "members" if the region could compute the term from some of those, "inputs" if without any, or "".

    What follows a layer outside the region is left to that one.
    """
    if not builder.widest or not is_computable(builder, term):
        return ""
    seen, pending, found = {term}, [term], "inputs"
    while pending:
        for x in {y.term for y in pending.pop().operands} - seen:
            if x in builder.members:
                return "members"
            if is_computable(builder, x) and len(seen) < _MOST_TERMS:
                seen.add(x)
                pending.append(x)
            elif is_computable(builder, x) or (x in builder.scope.free and builder.scope.is_product(x)):
                found = ""
    return found
