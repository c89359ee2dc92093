"""The vocabulary for ops that order the values along an axis.

A "ranked" term has some of the values along its summed axis, in their order. One of integers has their places.
"""

from typing import Any, NamedTuple

from ..graph import sizes
from .axis_ops import real_among
from .integers import integer
from .terms import Indexed, Terms
from .vocabulary import Call, rule


class Ranks(NamedTuple):
    """The detail of a "ranked" term. NaN counts as the largest value."""

    taken: range
    descending: bool
    is_stable: bool  # whether equal values keep their order. If not, each of PyTorch's kernels has its own.
    is_tracked: bool  # whether the result needs a gradient
    nan_wins: bool  # whether any NaN is the result, as in a median


@rule("sort argsort topk kthvalue median", integers=True)
def _ranked(terms: Terms, call: Call) -> Indexed | None:
    x, dim = call.arguments[0], call.get("dim")
    if not isinstance(dim, int) or not x.meta.dtype.is_floating_point or not x.rank or not call.get("sorted", True):
        return None
    count: Any = sizes.simplified(x.meta.shape[dim := x.dim(dim)])
    k = call.get("k", (count + 1) // 2 if call.name == "median" else count)
    if not isinstance(count, int) or not isinstance(k, int) or not k or not real_among(x, [dim]):
        return None
    if len(x.indexed.axes) < len(sizes.real_dims(x.meta.shape)):
        return None
    taken = range(k - 1 if call.name in ("kthvalue", "median") else 0, k)
    descending, is_stable = bool(call.get("descending", call.get("largest"))), bool(call.get("stable"))
    ranks = Ranks(taken, descending, is_stable, call.result.requires_grad, call.name == "median")
    drops = call.rank < x.rank
    labelled = x.labelled(["i" if d == dim else d + (drops and d < dim) for d in range(-x.rank, 0)])
    y = terms.exchange(
        "ranked", [labelled], ["i"], {dim: len(taken)} if len(taken) > 1 else {}, call.result.dtype, ranks
    )
    return y if call.result.dtype.is_floating_point else integer(terms, call.result.dtype, "detach", y, most=count)
