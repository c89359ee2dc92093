"""`fusion::vae_ending`: finishes some sums, and computes an expression of them, such as a weighted total of losses.

Each of the `parts` is added up along its last dim. The sums and the `operands` are scalars, or vectors of one length.
The expression takes the sums, the operands and the `counts`. `dtypes` names those of its outputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Config, Expression, Gpu, Launch, composite_op, kernel_op, vjp

from ..common.sizes import WARP, ceil_div
from ..common.tensors import DTYPES, needs_grad
from ..linear.derivative import detaching

_THREADS, _MOST_THREADS = 256, 1024
_PARTS_PER_THREAD = 8  # which are on their way at once


def empty(parts: Sequence[Tensor], operands: Sequence[Tensor], counts: Sequence[int], text: str, dtypes: str) -> Any:
    expression, names, tensors = Expression.parse(text), dtypes.split(), [*parts, *operands]
    if len(expression.inputs) != len(tensors) + len(counts) or len(expression.outputs) != len(names) or not tensors:
        raise ValueError("fusion::vae_totals: the expression has other inputs or outputs")
    if any(x.dtype != torch.float32 or not x.dim() for x in parts) or any(x.dtype not in CUDA_TYPES for x in operands):
        raise ValueError("fusion::vae_totals: parts are float32 with a dim to add up, and operands may have 16 bits")
    shape = torch.broadcast_shapes(*(x.shape[:-1] for x in parts), *(x.shape for x in operands))
    if len(shape) > 1:
        raise ValueError("fusion::vae_totals: the sums and the operands must be scalars or vectors")
    return [tensors[0].new_empty(shape, dtype=DTYPES[name]) for name in names]


def reference(parts: Sequence[Tensor], operands: Sequence[Tensor], counts: Sequence[int], *more: str) -> list[Tensor]:
    outputs = empty(parts, operands, counts, *more)
    with torch.no_grad():
        inputs = [*(x.double().sum(-1) for x in parts), *operands, *(torch.tensor(count) for count in counts)]
        return list(map(Tensor.copy_, outputs, Expression.parse(more[0])(*(x.float() for x in inputs))))


def plan(gpu: Gpu, outputs: Sequence[Tensor], parts: Sequence[Tensor], operands: Sequence[Tensor], *more: Any) -> Any:
    (counts, text, _), length = more, outputs[0].numel()
    needed = ceil_div(max((x.shape[-1] for x in parts), default=0), _PARTS_PER_THREAD)
    team = next((n for n in (1, WARP, _THREADS) if needed <= n), _MOST_THREADS)
    threads = max(team, _THREADS if length > 1 else WARP)

    config = Config(length, kThreads=threads, kTeam=team, kAhead=_PARTS_PER_THREAD, expression=Expression.parse(text))
    for x in parts:
        config.strided(x, 2)
        config.add(x.shape[-1])
    for x in operands:
        config.strided(x, 1)
    config.add(*counts, *outputs)

    kinds = [*["Parts"] * len(parts), *(f"Vector<{CUDA_TYPES[x.dtype]}>" for x in operands), *["Count"] * len(counts)]
    config.macros(INPUTS=", ".join(kinds), OUTPUTS=", ".join(CUDA_TYPES[x.dtype] + "*" for x in outputs))
    kernel = config.kernel("rows/totals.cu", "vae_totals")
    return [Launch(kernel, (ceil_div(length * team, threads),), threads, config.arguments)]


_SCHEMA = "(Tensor[] parts, Tensor[] operands, SymInt[] counts, str expression, str dtypes) -> Tensor[]"
totals_op = kernel_op(f"vae_totals{_SCHEMA}", fake=empty, reference=reference, plan=plan)


class _Ending(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: int, counts: Sequence[int], text: str, dtypes: str, *tensors: Tensor) -> Any:
        expression, parts, operands = Expression.parse(text), tensors[:sums], tensors[sums:]
        with_sums = Expression(expression.inputs, expression.statements, expression.outputs + expression.inputs[:sums])
        results = totals_op(parts, operands, counts, str(with_sums), dtypes + " float32" * sums)
        outputs = results[: len(expression.outputs)]

        ctx.expression, ctx.counts, ctx.sums = expression, counts, sums
        ctx.shapes = [x.shape for x in tensors]
        ctx.save_for_backward(*results[len(outputs) :], *operands)
        names = [name for name, needed in zip(expression.inputs, ctx.needs_input_grad[4:], strict=False) if needed]
        steady = (x for i, x in enumerate(outputs) if not any(map(expression.output(i).differentiates, names)))
        ctx.mark_non_differentiable(*steady)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
        expression, needs = detaching(ctx.expression, [grad is None for grad in grads]), ctx.needs_input_grad[4:]
        wanted = [i for i, needed in enumerate(needs) if needed and expression.differentiates(expression.inputs[i])]
        found: list[Tensor | None] = [None] * len(needs)
        if wanted:
            pull, count = vjp(expression), len(expression.inputs)
            tensors = dict(zip(pull.inputs, ctx.saved_tensors, strict=False))
            tensors |= {name: grad for name, grad in zip(pull.inputs[count:], grads, strict=True) if grad is not None}
            derivative = Expression.join([*tensors, *pull.inputs[len(needs) : count]], *map(pull.output, wanted))
            # An operand's gradient may have to be summed yet.
            dtypes = " ".join("float32" for _ in wanted)
            results = totals_op([], list(tensors.values()), ctx.counts, str(derivative), dtypes)
            for i, grad in zip(wanted, results, strict=True):
                shape = ctx.shapes[i]
                found[i] = grad.unsqueeze(-1).expand(shape) if i < ctx.sums else grad.sum_to_size(shape)
        return None, None, None, None, *found


def _ending(parts: Sequence[Tensor], operands: Sequence[Tensor], counts: Sequence[int], *more: str) -> list[Tensor]:
    if needs_grad(*parts, *operands):
        return list(_Ending.apply(len(parts), counts, *more, *parts, *operands))
    return list(totals_op(parts, operands, counts, *more))


totals = composite_op(f"vae_ending{_SCHEMA}", _ending)
