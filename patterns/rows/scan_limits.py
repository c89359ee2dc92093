"""Whether the kernels can run a scan. Unlike a row program's, its steps have no way but to share one kernel."""

from collections.abc import Set
from dataclasses import replace

from fusion_backend.pattern import Gpu, Value
from fusion_backend.rows.scan import Scan
from fusion_backend.rows.scan_derivative import scan_vjp

from ..common.checks import Refusal
from ..common.sizes import FRAGMENT
from ..common.tensors import scratch
from . import scan_plan
from .limits import obstacle
from .scan_pieces import scan_in_pieces
from .scan_saving import saving


def scan_obstacle(gpu: Gpu, scan: Scan, requires_grad: Set[Value]) -> str | None:
    """It plans both passes for one thread block, which has the most to hold."""
    if reason := obstacle(scan.body):
        return reason
    if scan.body.ensemble and requires_grad:
        return "the loop of an ensemble has no derivative"
    try:
        resolved, _, body = scan_in_pieces(scan)
        passes = [resolved]
        parts = {x for split, some in body.parts.items() if split.whole in requires_grad for x in some}
        if tracked := [x for x in resolved.inputs if x in requires_grad or x in parts]:
            kept = saving(resolved, tracked)
            passes.append(scan_vjp(kept.scan, tracked, range(len(scan.outputs)), kept.available).scan)
        for each in (each for each in passes if each.outputs):
            shapes = (scan_plan.shape_of(each, x, FRAGMENT, x in each.varying) for x in each.inputs)
            inputs = [scratch(*shape, dtype=x.dtype) for x, shape in zip(each.inputs, shapes, strict=True)]
            outputs = scan_plan.empty_outputs(each, inputs[0], FRAGMENT)
            scan_plan.launches(replace(gpu, multiprocessors=1), each, inputs, FRAGMENT, outputs, None)
    except Refusal as refusal:
        return str(refusal)
    return None
