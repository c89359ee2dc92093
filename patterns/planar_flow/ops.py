"""`fusion::planar_flow` and the two kernel ops under it. `Flow` describes their arguments."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import composite_op, kernel_op

from ..common.tensors import needs_grad
from . import plan, reference
from .flow import SCHEMA, Flow


def _taking_flow(function: Callable[..., Any], skip: int = 0) -> Callable[..., Any]:
    """Adapts `function` to an op's flat arguments, of which those after the first `skip` begin with a `Flow`."""
    end = skip + len(Flow._fields)
    return lambda *arguments: function(*arguments[:skip], Flow(*arguments[skip:end]), *arguments[end:])


def _log_det_shape(flow: Flow) -> tuple[int, ...]:
    rows = flow.z.shape[0]
    return {"sum": (rows,), "each": (flow.steps, rows), "none": (0,)}[flow.log_det]


def _empty_forward(flow: Flow, save: bool) -> tuple[Tensor, Tensor, list[Tensor], Tensor, Tensor]:
    flow.check()
    z = flow.z
    return (
        z.new_empty(z.shape, dtype=flow.z_dtype),
        z.new_empty(_log_det_shape(flow), dtype=flow.log_det_dtype),
        [z.new_empty(z.shape, dtype=flow.z_dtype) for _ in flow.kept],
        z.new_empty((flow.steps, z.shape[0]) if save else (0,), dtype=reference.working_dtype(flow)),
        flow.b[0].new_empty(flow.steps) if save and flow.has_shared_b else z.new_empty(0),
    )


def _empty_backward(
    flow: Flow, grad_z: Tensor, grad_log_det: Tensor, grad_kept: Sequence[Tensor], projections: Tensor, needs_z: bool
) -> list[Tensor]:
    z, log_det, kept, saved, _ = _empty_forward(flow, True)
    given, results = (grad_z, grad_log_det, projections, *grad_kept), (z, log_det, saved, *kept)
    if [(x.shape, x.dtype) for x in given] != [(x.shape, x.dtype) for x in results] or not projections.is_contiguous():
        raise ValueError("fusion::planar_flow_backward: the gradients or projections do not fit the forward pass")
    z = flow.z.new_empty(flow.z.shape if needs_z else (0,))
    return [z, *(tensor.new_empty(tensor.shape) for group in flow.parameters for tensor in group)]


# Gives z, the log-determinant and the z of the kept steps. With `save` it also gives each step's z·w, and its b if all
# rows share that: eager's backward pass does not read b, so it may have changed by then.
forward_op = kernel_op(
    f"planar_flow_forward({SCHEMA}, bool save) -> (Tensor, Tensor, Tensor[], Tensor, Tensor)",
    fake=_taking_flow(_empty_forward),
    reference=_taking_flow(reference.forward),
    plan=_taking_flow(plan.forward, skip=2),
    rows=lambda z, *_: z.shape[0],
)

# Gives the gradient of z if `needs_z`, then one for each tensor in w, u, b and c.
backward_op = kernel_op(
    f"planar_flow_backward({SCHEMA}, Tensor grad_z, Tensor grad_log_det, Tensor[] grad_kept, Tensor projections, "
    "bool needs_z) -> Tensor[]",
    fake=_taking_flow(_empty_backward),
    reference=_taking_flow(reference.backward),
    plan=_taking_flow(plan.backward, skip=2),
    rows=lambda z, *_: z.shape[0],
)


class _PlanarFlow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flow: Flow, *tensors: Tensor) -> tuple[Tensor, ...]:
        z, log_det, kept, projections, b = forward_op(*flow, True)
        ctx.counts = [len(flow.w), len(flow.u), 1 if flow.has_shared_b else len(flow.b), len(flow.c)]
        ctx.constants = flow[1 + len(flow.parameters) :]
        ctx.b_shapes = [x.shape for x in flow.b] if flow.has_shared_b else []
        ctx.save_for_backward(projections, flow.z, *flow.w, *flow.u, *([b] if ctx.b_shapes else flow.b), *flow.c)
        ctx.set_materialize_grads(False)
        return z, log_det, *kept

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, grad_z: Tensor | None, grad_log_det: Tensor | None, *grad_kept: Tensor | None
    ) -> Sequence[Tensor | None]:
        projections, z, *parameters = ctx.saved_tensors
        unused = iter(parameters)
        w, u, b, c = (list(itertools.islice(unused, count)) for count in ctx.counts)
        if ctx.b_shapes:
            b = list(map(Tensor.view, b[0].chunk(len(ctx.b_shapes)), ctx.b_shapes))
        whole = Flow(z, w, u, b, c, *ctx.constants)

        # What has no gradient is left out. Zeros would not do: they become NaN where a derivative is infinite.
        given = {k: grad for k, grad in zip(whole.kept, grad_kept, strict=True) if grad is not None}
        flow = whole._replace(kept=list(given))
        if given and grad_z is None and grad_log_det is None:
            last, grad_z = given.popitem()
            flow, projections = flow.up_to(last), projections[: last + 1]
        if grad_z is None:
            grad_z = z.new_zeros(z.shape[1], dtype=flow.z_dtype).expand(z.shape)
        if grad_log_det is None:
            flow, grad_log_det = flow.without_log_det(), z.new_empty(0, dtype=flow.log_det_dtype)

        needed = ctx.needs_input_grad[1:]
        found = iter(backward_op(*flow, grad_z, grad_log_det, list(given.values()), projections, needed[0]))
        grads: list[Tensor | None] = [next(found)]
        for group, used in zip(whole.parameters, flow.parameters, strict=True):
            its = [next(found) for _ in used]
            if its and whole.is_stacked(group) and flow.steps < whole.steps:
                reached = its[0] if flow.is_stacked(used) else its[0].unsqueeze(0)
                its = [torch.cat([reached, torch.zeros_like(group[0][flow.steps :])])]
            grads += [*its, *[None] * (len(group) - len(its))]
        return None, *(grad if need else None for grad, need in zip(grads, needed, strict=True))


def _planar_flow(flow: Flow) -> tuple[Tensor, Tensor, list[Tensor]]:
    flow = flow.with_rows()
    tensors = [flow.z, *itertools.chain(*flow.parameters)]
    if needs_grad(*tensors):
        z, log_det, *kept = _PlanarFlow.apply(flow, *tensors)
        return z, log_det, kept
    return forward_op(*flow, False)[:3]


# Gives z, the log-determinant, and the z of the kept steps.
planar_flow = composite_op(f"planar_flow({SCHEMA}) -> (Tensor, Tensor, Tensor[])", _taking_flow(_planar_flow))
