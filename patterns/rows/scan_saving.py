"""What a scan's forward pass keeps for the backward pass: each turn's values, so that no product is repeated."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from fusion_backend.pattern import Value
from fusion_backend.rows.scan import Scan
from fusion_backend.rows.scan_derivative import scan_vjp

from .saving import prepared
from .steps import MAX_WIDTH


class Saving(NamedTuple):
    """`scan` is the one to differentiate, and `keeping` the one to run, which stacks the saved values too."""

    scan: Scan
    keeping: Scan
    available: list[Value]
    holders: dict[Value, Value]  # for each value that the backward pass may read, the input or the stack that has it


def saving(scan: Scan, tracked: Collection[Value]) -> Saving:
    body, available = prepared(scan.body, 0, recompute=False)
    scan = replace(scan, body=body)
    backward = scan_vjp(scan, tracked, range(len(scan.outputs)), available)
    # Eager's backward pass seldom reads a turn's input in pointwise code, so the caller may overwrite it.
    mapped = (x for x in backward.saved if x in scan.varying and x in backward.scan.inputs and _fits_chain(x))
    copying, copies = scan.with_copies([*(x for x in backward.saved if x in dict(scan.carries)), *mapped])
    holders = {x: copies.get(x, x) for x in backward.saved}
    stacks = dict.fromkeys([*scan.stacks, *(x for x in holders.values() if x not in body.inputs)])
    keeping = replace(copying, stacks=tuple(stacks)).pruned()
    return Saving(scan, keeping, [x for x in available if x in holders], holders)


def _fits_chain(x: Value) -> bool:
    return x.has_rows and x.is_matrix and x.width <= MAX_WIDTH and x.dtype.is_floating_point
