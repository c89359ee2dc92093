"""Reads layer_norm(a + b)."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from fusion_backend.pattern import Reading, Root, extent, size_hint

from ..common.checks import Refusal
from ..common.tensors import dtype_name
from .norm import MAX_WIDTH, residual_norm
from .parts import check_count, check_dtypes, given, in_places, is_readable, same, view_of, within, without


def readings(root: Root) -> Iterator[Reading]:
    """Without the sum as a second output, and then with it."""
    norm = root.element.layer_norm()
    if norm is None or norm.x.function != "add" or not within(root.axes, norm.x.axes):
        return
    addends, width = norm.x.operands, [axis for axis in root.element.axes if within([axis], norm.over)]
    rows = without(root.axes, width)
    groups = [*([[axis] for axis in rows] or [[]]), width]
    (total,) = given([norm.x.view(*groups)])
    readable = all(x.stored and x.dtype.is_floating_point and within(width, x.axes) for x in addends)
    if not (readable and total.is_whole and is_readable(norm.gain, width) and is_readable(norm.shift, width)):
        return
    if rows and any(same(x.axes, width) for x in addends):  # a bias, which belongs to the layer before
        return
    views = [*(x.view(*groups) for x in addends), *(view_of(x, width) for x in (norm.gain, norm.shift))]
    check_dtypes([root.dtype, *(x.dtype for x in given(views))])
    check_count(rows, "rows")
    if extent(width) > MAX_WIDTH:
        raise Refusal(f"the norm's width of {size_hint(extent(width))} is above the limit of {MAX_WIDTH}")

    summary = f"residual norm, {extent(rows)} x {extent(width)}"
    slower = None if root.requires_grad else "without gradients, Inductor makes one kernel of it too"
    for others in ([], [total])[: 1 + total.stored]:
        dtypes = " ".join(map(dtype_name, (root.dtype, *(view.dtype for view in others))))

        def rewrite(*tensors: Tensor, dtypes: str = dtypes) -> Sequence[Tensor]:
            return residual_norm(*in_places(views, tensors), norm.eps, dtypes)

        yield Reading(summary, given(views), groups, rewrite, others, slower)
