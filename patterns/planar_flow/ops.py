"""`fusion::planar_flow` and the two kernel ops under it. `Flow` describes their arguments."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import composite_op, kernel_op

from . import plan, reference
from .flow import SCHEMA, Flow


def _taking_flow(function: Callable[..., Any], skip: int = 0) -> Callable[..., Any]:
    """Adapts `function` to an op's flat arguments, of which those after the first `skip` begin with a `Flow`."""
    end = skip + len(Flow._fields)
    return lambda *arguments: function(*arguments[:skip], Flow(*arguments[skip:end]), *arguments[end:])


def _log_det_shape(flow: Flow) -> tuple[int, ...]:
    rows = flow.z.shape[0]
    return {"sum": (rows,), "each": (flow.steps, rows), "none": (0,)}[flow.log_det]


def _empty_forward(flow: Flow, save: bool) -> tuple[Tensor, Tensor, Tensor]:
    flow.check()
    z = flow.z
    return (
        z.new_empty(z.shape, dtype=flow.z_dtype),
        z.new_empty(_log_det_shape(flow), dtype=flow.log_det_dtype),
        z.new_empty((flow.steps, z.shape[0]) if save else (0,), dtype=reference.working_dtype(flow)),
    )


def _empty_backward(
    flow: Flow, grad_z: Tensor, grad_log_det: Tensor, projections: Tensor, needs_z: bool
) -> list[Tensor]:
    for given, result in zip((grad_z, grad_log_det, projections), _empty_forward(flow, True), strict=True):
        if given.shape != result.shape or given.dtype != result.dtype or not projections.is_contiguous():
            raise ValueError("fusion::planar_flow_backward: the gradients or projections do not fit the forward pass")
    z = flow.z.new_empty(flow.z.shape if needs_z else (0,))
    return [z, *(tensor.new_empty(tensor.shape) for group in flow.parameters for tensor in group)]


# Gives z, the log-determinant, and each step's z·w if `save`.
forward_op = kernel_op(
    f"planar_flow_forward({SCHEMA}, bool save) -> (Tensor, Tensor, Tensor)",
    fake=_taking_flow(_empty_forward),
    reference=_taking_flow(reference.forward),
    plan=_taking_flow(plan.forward, skip=2),
)

# Gives the gradient of z if `needs_z`, then one for each tensor in w, u, b and c.
backward_op = kernel_op(
    f"planar_flow_backward({SCHEMA}, Tensor grad_z, Tensor grad_log_det, Tensor projections, bool needs_z) -> Tensor[]",
    fake=_taking_flow(_empty_backward),
    reference=_taking_flow(reference.backward),
    plan=_taking_flow(plan.backward, skip=2),
)


class _PlanarFlow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flow: Flow, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        z, log_det, projections = forward_op(*flow, True)
        ctx.counts = [len(group) for group in flow.parameters]
        ctx.constants = flow[1 + len(flow.parameters) :]
        ctx.save_for_backward(projections, *tensors)
        ctx.set_materialize_grads(False)
        return z, log_det

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_z: Tensor | None, grad_log_det: Tensor | None) -> Sequence[Tensor | None]:
        projections, z, *parameters = ctx.saved_tensors
        unused = iter(parameters)
        w, u, b, c = (list(itertools.islice(unused, count)) for count in ctx.counts)
        flow = Flow(z, w, u, b, c, *ctx.constants)
        if grad_z is None:
            grad_z = z.new_zeros(z.shape[1], dtype=flow.z_dtype).expand(z.shape)
        if grad_log_det is None:  # Zeros would not do: they become NaN where the term's derivative is infinite.
            flow, grad_log_det = flow.without_log_det(), z.new_empty(0, dtype=flow.log_det_dtype)

        needed = ctx.needs_input_grad[1:]
        found = iter(backward_op(*flow, grad_z, grad_log_det, projections, needed[0]))
        groups = zip(([z], *flow.parameters), (1, *ctx.counts), strict=True)
        grads = [next(found) if group else None for group, count in groups for _ in range(count)]
        return None, *(grad if need else None for grad, need in zip(grads, needed, strict=True))


def _planar_flow(flow: Flow) -> tuple[Tensor, Tensor]:
    flow = flow.with_rows()
    tensors = [flow.z, *itertools.chain(*flow.parameters)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _PlanarFlow.apply(flow, *tensors)
    return forward_op(*flow, False)[:2]


planar_flow = composite_op(f"planar_flow({SCHEMA}) -> (Tensor, Tensor)", _taking_flow(_planar_flow))
