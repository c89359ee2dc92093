"""The ops that reduce rows to those of a table, by an index or in groups. A `repeat` reverses the latter."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .ir import ANY, ROWS, Instruction, RowProgram, Value

KINDS = ("sum", "max", "min")
# With `marks`, a `group_reduce` adds ONE_MARK + 2^i for each row i of a group that is its extreme, or is NaN.
MOST_MARKED = 16
ONE_MARK = 1 << MOST_MARKED
MOMENTS_RUN = 16  # the neighbours in a row or a column, of which a `moments` gives the mean and the variance
AS_A_POOL = "pool"  # for its `first`: the first of equal rows takes the gradient, but the last that is NaN

_T = TypeVar("_T")


def scattered(operands: Sequence[_T]) -> Iterable[tuple[_T, _T]]:
    """The matrices of an `index_reduce`, each with its index."""
    return zip(operands[::2], operands[1::2], strict=True)


def height(each: Instruction, sizes: Sequence[Any]) -> Any:
    """Of the table that a reduction gives."""
    return sizes[each.get("height")] if each.op == "index_reduce" else sizes[0] // each.get("size")


def covers(each: Instruction, height: Any, rows: Any) -> Any:
    """Whether a `repeat`, a `group_reduce` or a `moments` ties a table of this height to just so many rows."""
    period = each.get("period")
    return height == period if period else height * each.get("times", each.get("size")) == rows


def index_fits(each: Instruction, y: Value, *operands: Value) -> bool:
    def fits(x: Value, index: Value) -> bool:
        shapes = (ROWS, index.width * y.width), (ROWS, index.width)
        return (x.shape, index.shape) == shapes and index.dtype == torch.int64

    is_table = y.shape == (ANY, y.width) and y.dtype.itemsize >= torch.float32.itemsize and each.get("height") >= 0
    is_extreme = each.get("kind") in KINDS and each.get("empty") is not None and len(operands) == 2
    has_kind = each.get("empty") is None if each.get("kind") == "sum" else is_extreme
    return is_table and has_kind and bool(operands) and all(fits(*pair) for pair in scattered(operands))


def group_fits(each: Instruction, y: Value, x: Value) -> bool:
    if (x.shape, y.shape) != ((ROWS, x.width), (ANY, x.width)) or each.get("kind") not in KINDS or each.get("size") < 1:
        return False
    return not each.get("marks") or (MOST_MARKED % each.get("size") == 0 and y.dtype == torch.float32)


def moments_fit(each: Instruction, y: Value, x: Value) -> bool:
    size = each.get("size")
    is_whole = size in (1, MOMENTS_RUN) and x.width * size % MOMENTS_RUN == 0 and y.dtype == torch.float32
    return is_whole and (x.shape, y.shape) == ((ROWS, x.width), (ANY, 2 * x.width * size // MOMENTS_RUN))


def repeat_fits(each: Instruction, y: Value, table: Value) -> bool:
    has_shapes = (table.shape, y.shape) == ((ANY, y.width), (ROWS, y.width))
    return has_shapes and y.dtype == table.dtype and min(each.get("times"), each.get("period", 1)) > 0


def index_reduce(each: Instruction, operands: Sequence[Tensor], sizes: Sequence[Any], dtype: torch.dtype) -> Tensor:
    rows = torch.cat([x.to(dtype).reshape(-1, each.result.width) for x, _ in scattered(operands)])
    places, length = torch.cat([index.flatten() for _, index in scattered(operands)]), height(each, sizes)
    places = places.where(places >= 0, places + length) if each.get("wraps") else places
    table = rows.new_full((length, each.result.width), float(each.get("empty", 0)))
    if (kind := each.get("kind")) == "sum":
        return table.index_add(0, places, rows)
    return table.scatter_reduce(0, places[:, None].expand_as(rows), rows, f"a{kind}", include_self=False)


def extremes(program: RowProgram) -> dict[Value, Instruction]:
    """Its maxima and minima by index. A backward pass starts at their rows, whose gradients `to_rows` gives."""
    return {each.result: each for each in program.find("index_reduce") if each.get("kind") != "sum"}


def to_rows(each: Instruction, tensors: Mapping[Value, Tensor], grad: Tensor) -> Tensor:
    """Equal extremes share the gradient. As in eager, the `empty` value counts among them."""
    (rows, index), table = map(tensors.__getitem__, each.operands), tensors[each.result]
    places = index.flatten()
    hits = (rows.reshape(-1, table.shape[1]) == table[places]).to(grad.dtype)
    counts = (table == float(each.get("empty"))).to(grad.dtype).index_put([places], hits, accumulate=True)
    return (hits * (grad / counts)[places]).view_as(rows)


def group_reduce(each: Instruction, x: Tensor) -> Tensor:
    kind, groups = each.get("kind"), x.unflatten(0, (x.shape[0] // each.get("size"), each.get("size")))
    if each.get("first") == AS_A_POOL:
        return torch.max_pool1d(groups.mT, each.get("size"))[..., 0]
    if each.get("first"):
        return getattr(groups, kind)(1).values  # type: ignore[no-any-return]
    total: Tensor = getattr(groups, "sum" if kind == "sum" else f"a{kind}")(1)
    if not each.get("marks"):
        return total
    marks = ONE_MARK + 2 ** torch.arange(each.get("size"), device=x.device)
    return (((groups == total[:, None]) | groups.isnan()) * marks[:, None]).sum(1)


def moments(each: Instruction, x: Tensor) -> Tensor:
    dim = int(each.get("size") == 1)
    runs = x.detach().unflatten(dim, (x.shape[dim] // MOMENTS_RUN, MOMENTS_RUN))
    mean = runs.mean(dim + 1, keepdim=True)
    return torch.stack([mean.squeeze(dim + 1), (runs - mean).square().mean(dim + 1)], -1).flatten(1)


def joined_moments(mean: Tensor, variance: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Of parts that are equally large."""
    whole = mean.mean(dim, keepdim=True)
    return whole.squeeze(dim), (variance + (mean - whole).square()).mean(dim)


def moments_by_group(mean: Tensor, variance: Tensor, groups: int, channels: int) -> tuple[Tensor, Tensor]:
    """Joins each group of the columns, and gives each of the channels its group's moments."""
    mean, variance = joined_moments(mean.unflatten(1, (groups, -1)), variance.unflatten(1, (groups, -1)), dim=2)
    return mean.repeat_interleave(channels // groups, 1), variance.repeat_interleave(channels // groups, 1)


def repeat(each: Instruction, table: Tensor, rows: Any) -> Tensor:
    places = torch.arange(rows, device=table.device) // each.get("times")
    return table[places % each.get("period") if each.get("period") else places]
