"""`fusion::linear` and the two kernel ops under it. Each takes tensors, and a `Program` as text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import composite_op, kernel_op

from . import plan, reference
from .derivative import Derivative, Input, with_pre_activations
from .program import Program


def _define(name: str, options: str = "") -> Any:
    return kernel_op(
        f"{name}(Tensor[] inputs, str program{options}) -> Tensor[]",
        fake=lambda inputs, text, *options: Program.parse(text).empty_results(inputs),
        reference=lambda inputs, text, *options: reference.run(Program.parse(text), inputs),
        plan=lambda gpu, outputs, inputs, text, *options: plan.launches(
            gpu, Program.parse(text), inputs, outputs, *options
        ),
    )


forward_op = _define("linear_forward")
# Unless `ordered`, the totals may be summed in an order that changes from call to call.
backward_op = _define("linear_backward", ", bool ordered")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, recompute: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.program = program = with_pre_activations(program)
        ctx.inputs = [Input.of(x, needed) for x, needed in zip(inputs, ctx.needs_input_grad[2:], strict=True)]
        available = program.outputs if recompute else [x for step in program.steps for x in step.results]
        derivative = Derivative(program, ctx.inputs, program.outputs, available)
        kept = [x for x in derivative.saved if x not in program.inputs and x not in program.outputs]

        values = dict(zip(program.inputs, inputs, strict=True))
        keeping = replace(program, outputs=(*program.outputs, *kept)).pruned()
        results = forward_op([values[x] for x in keeping.inputs], str(keeping))
        values |= zip(keeping.outputs, results, strict=True)

        ctx.numbers, ctx.shapes = derivative.saved, [x.shape for x in inputs]
        ctx.save_for_backward(*(values[x] for x in derivative.saved))
        ctx.mark_non_differentiable(*(values[x] for x in program.outputs if x not in derivative.differentiable))
        ctx.set_materialize_grads(False)
        return tuple(values[x] for x in program.outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
        program: Program = ctx.program
        given = {x: grad for x, grad in zip(program.outputs, grads, strict=True) if grad is not None}
        saved = dict(zip(ctx.numbers, ctx.saved_tensors, strict=True))
        found: dict[int, Tensor] = {}
        if given:
            derivative = Derivative(program, ctx.inputs, list(given), [x for x in saved if x not in program.inputs])
            tensors = [*(given[x] for x in derivative.graded), *(saved[x] for x in derivative.saved)]
            results = backward_op(tensors, str(derivative.program), torch.are_deterministic_algorithms_enabled())
            shapes = dict(zip(program.inputs, ctx.shapes, strict=True))
            for x, result in zip(derivative.targets, results, strict=True):
                grad = result.expand(1, -1) if result.dim() < len(shapes[x]) else result
                grad = grad.sum_to_size(shapes[x])
                found[x] = found[x] + grad if x in found else grad
        return None, None, *(found.get(x) for x in program.inputs)


def _linear(inputs: Sequence[Tensor], text: str, recompute: bool) -> list[Tensor]:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return list(_Linear.apply(Program.parse(text), recompute, *inputs))
    return list(forward_op(inputs, text))


# With `recompute`, the backward pass computes the hidden layers again, and the forward pass keeps none.
linear = composite_op("linear(Tensor[] inputs, str program, bool recompute) -> Tensor[]", _linear)
