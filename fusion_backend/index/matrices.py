"""The vocabulary for small matrices in a row: their triangles and diagonals, and triangular systems.

An "arrange" gives each place of its first axes a value from along its summed ones, or zero. Its detail lists which.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from ..graph import sizes
from .row_ops import LONGEST_LIST
from .terms import Indexed, Terms
from .vocabulary import Call, Value, diagonal, rule

ZERO = -1  # among the places of an "arrange"


def _static_sizes(x: Value, dims: Sequence[int]) -> list[int] | None:
    """Those of some dims of floats, if they are small, and the tensor is broadcast along none of its own."""
    lengths: list[Any] = [sizes.simplified(x.meta.shape[dim]) for dim in dims]
    is_whole = x.meta.dtype.is_floating_point and len(x.indexed.axes) == len(sizes.real_dims(x.meta.shape))
    return lengths if is_whole and all(isinstance(n, int) and 1 < n <= LONGEST_LIST for n in lengths) else None


def _arranged(terms: Terms, x: Value, old: Sequence[int], new: Mapping[int, int], places: Sequence[int]) -> Indexed:
    """The result's `new` dims, with their sizes, take the place of the `old` ones."""
    rank = x.rank - len(old) + len(new)
    kept = iter(dim for dim in range(-rank, 0) if dim not in new)
    labelled = x.labelled([("old", dim) if dim in old else next(kept) for dim in range(-x.rank, 0)])
    return terms.exchange("arrange", [labelled], [("old", dim) for dim in old], new, x.meta.dtype, tuple(places))


@rule("tril triu")
def _triangle(terms: Terms, call: Call) -> Indexed | None:
    x, offset = call.arguments
    if not isinstance(offset, int) or not (shape := _static_sizes(x, [-2, -1])) or shape[0] * shape[1] > LONGEST_LIST:
        return None
    side, cells = 1 if call.name == "triu" else -1, product(*map(range, shape))
    places = [place if side * (j - i - offset) >= 0 else ZERO for place, (i, j) in enumerate(cells)]
    return _arranged(terms, x, [-2, -1], {-2: shape[0], -1: shape[1]}, places)


@rule("diag_embed")
def _embedded(terms: Terms, call: Call) -> Indexed | None:
    x, offset, *dims = call.arguments
    if not isinstance(offset, int) or not x.rank or not (shape := _static_sizes(x, [-1])):
        return None
    if (side := shape[0] + abs(offset)) ** 2 > LONGEST_LIST:
        return None
    places = [min(i, j) if j - i == offset else ZERO for i, j in product(range(side), repeat=2)]
    return _arranged(terms, x, [-1], {dim % call.rank - call.rank: side for dim in dims}, places)


@rule("diagonal linalg_diagonal")
def _diagonal(terms: Terms, call: Call) -> Indexed | None:
    x = call.arguments[0]
    return diagonal(terms, x, x.dim(call.get("dim1")), x.dim(call.get("dim2"))) if call.get("offset") == 0 else None


@rule("diag")
def _diag(terms: Terms, call: Call) -> Indexed | None:
    """Of a vector."""
    x, offset = call.arguments
    return _embedded(terms, replace(call, arguments=[x, offset, -2, -1])) if x.rank == 1 else None


@rule("linalg_solve_triangular")
def _solve(terms: Terms, call: Call) -> Indexed | None:
    """A "solve" has the matrix along its two summed axes, and the right-hand side along the first of them.

    Its detail says whether the upper triangle is read, and whether the diagonal is taken for ones.
    """
    a, b, upper, left, is_unit = call.arguments
    unknown, own = (-2, ["i", -1]) if left else (-1, [-2, "i"])
    if (
        call.result.dtype != torch.float32
        or not (shape := _static_sizes(a, [-2, -1]))
        or not _static_sizes(b, [unknown])
    ):
        return None
    matrix = a.labelled([*range(-a.rank, -2), *("ij" if left else "ji")])
    given = b.labelled([*range(-b.rank, -2), *own])
    return terms.exchange(
        "solve", [matrix, given], ["i", "j"], {unknown: shape[0]}, torch.float32, (upper == left, is_unit)
    )
