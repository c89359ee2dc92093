"""A family's ops for row programs. Each takes tensors, sizes, and the recipe of a program with no slices or concats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, RowProgram, Value, composite_op, interpret, is_dynamic, kernel_op
from fusion_backend.rows import across
from fusion_backend.rows.derivatives import differentiable, vjp
from fusion_backend.rows.group_extremes import as_masked_sums, with_marks
from fusion_backend.rows.ir import ANY
from fusion_backend.rows.lookups import as_inputs
from fusion_backend.rows.text import parse, recipe

from ..common.checks import requirement
from ..common.sizes import typical_rows
from ..common.tensors import needs_grad
from . import plan, tied
from .ensemble import is_aligned
from .gradients import by_columns, summed_to, table_gradient, with_table_gradients
from .higher import RowPullback
from .saving import prepared
from .segments import run_in_segments
from .steps import MAX_WIDTH, lower, widths

ARGUMENTS = "Tensor[] inputs, SymInt[] sizes, str program"

_require = requirement("linear")


class RowOps:
    """Each family has its own, so that profiles name it.

    `run` is differentiable. With `recompute`, its backward pass computes the hidden layers again.
    """

    def __init__(self, family: str) -> None:
        self.forward, self.backward = (
            kernel_op(
                f"{family}_{name}({ARGUMENTS}, bool dynamic=False) -> Tensor[]",
                fake=empty_outputs,
                reference=_reference,
                plan=_plan,
                rows=lambda inputs, sizes, *_: sizes[0],
                pullback=self._pullback if name == "forward" else None,
            )
            for name in ("forward", "backward")
        )
        self.run = composite_op(f"{family}({ARGUMENTS}, bool recompute) -> Tensor[]", self._run)

    def _pullback(self, inputs: Any, sizes: Sequence[int], text: str, dynamic: bool = False) -> RowPullback:
        return RowPullback.of(
            text, lambda stage, its, tensors: self.backward(aligned(stage, tensors), sizes, its, dynamic)
        )

    def _run(self, inputs: Sequence[Tensor], sizes: Sequence[int], text: str, recompute: bool) -> list[Tensor]:
        program = parse(text)
        inputs = aligned(program, inputs)
        if needs_grad(*inputs):
            return list(_Differentiated.apply(self, program, sizes, recompute, *inputs))
        return call(self.forward, inputs, sizes, text)


def call(op: Any, inputs: Sequence[Tensor], sizes: Sequence[int], text: str) -> list[Tensor]:
    """Calls a forward or a backward op, and tells it whether the number of rows is dynamic."""
    return list(op(inputs, sizes, text, is_dynamic(sizes[0])))


def empty_outputs(inputs: Sequence[Tensor], sizes: Sequence[int], text: str, dynamic: bool = False) -> list[Tensor]:
    """Raises unless the kernels could index the tensors safely."""
    program = parse(text)
    lower(tied.apart(program, widths).program)
    _require(len(inputs) == len(program.inputs), f"expected {len(program.inputs)} tensors, not {len(inputs)}")
    places = (x.get("index", x.get("height", 0)) for x in program.instructions)
    _require(max(places, default=0) < len(sizes), "a size is missing")
    seeds = {x.operands[0] for x in program.find("rand") if program.ensemble}
    for x, tensor in zip(program.inputs, inputs, strict=True):
        # The kernels read any of their floats, and under autocast a call may give another than its trace did.
        has_dtype = tensor.dtype == x.dtype or {tensor.dtype, x.dtype} <= CUDA_TYPES.keys()
        networks = (program.ensemble,) if program.ensemble and tensor.dim() > len(x.shape) else ()
        _require(not networks or is_aligned(x, tensor), f"the networks' parts of {x.name} are not aligned alike")
        _require(bool(networks) or x not in seeds, "each network of an ensemble needs a seed of its own")
        shape = (*tensor.shape[:1], *x.shape[1:]) if ANY in x.shape else networks + x.sized(sizes[0])
        if not has_dtype or tuple(tensor.shape) != shape:
            _require(False, f"{x.name} must be {x.dtype} {x.sized(sizes[0])}, and is {tensor.dtype} {tensor.shape}")
    heights = {x: tensor.shape[0] for x, tensor in zip(program.inputs, inputs, strict=True) if ANY in x.shape}
    heights |= {x.result: across.height(x, sizes) for x in program.instructions if ANY in x.result.shape}
    for each in (*program.find("repeat"), *program.find("group_reduce"), *program.find("moments")):
        table = each.operands[0] if each.op == "repeat" else each.result
        _require(across.covers(each, heights[table], sizes[0]), f"the rows do not fit those of {table.name}")
    by_columns = {x.result for x in program.find("outer_sum") if x.get("column_major")}

    def empty(x: Value) -> Tensor:
        networks, shape = program.networks(x), (heights[x], x.width) if x in heights else x.sized(sizes[0])
        if x not in by_columns:
            return inputs[0].new_empty(networks + shape, dtype=x.dtype)
        strides = (shape[0] * shape[1],) * len(networks) + (1, shape[0])
        return inputs[0].new_empty_strided(networks + shape, strides, dtype=x.dtype)

    return list(map(empty, program.outputs))


@torch.no_grad()
def _reference(inputs: Sequence[Tensor], sizes: Sequence[int], text: str, dynamic: bool = False) -> list[Tensor]:
    return interpret(parse(text), inputs, sizes)


def _plan(
    gpu: Any, outputs: Any, inputs: Sequence[Tensor], sizes: Sequence[int], text: str, dynamic: bool = False
) -> Any:
    def planned(program: RowProgram, results: Sequence[Tensor]) -> Any:
        return plan.launches(gpu, program, inputs, sizes, results, typical_rows(sizes[0]) if dynamic else None)

    return tied.launches(gpu, parse(text), outputs, planned)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ops: RowOps, program: RowProgram, sizes: Sequence[int], recompute: bool, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        program, available = prepared(program, sizes[0], recompute)
        tensors = dict(zip(program.inputs, inputs, strict=True))
        tracked = [x for x, needed in zip(program.inputs, ctx.needs_input_grad[4:], strict=True) if needed]
        lookups = [each for each in program.find("lookup") if each.operands[0] in tracked]
        looked_up = [each.result for each in lookups]
        varying = differentiable(program, tracked)
        extremes = {y: each for y, each in across.extremes(program).items() if y in varying}
        ends = tuple(extremes[y].operands[0] if y in extremes else y for y in program.outputs)
        marked, pools = with_marks(program, varying)
        derived = replace(as_inputs(as_masked_sums(marked, pools)), outputs=ends)
        saved = vjp(derived, tracked + looked_up, range(len(ends)), [*available, *ends]).saved
        indices = (x for each in lookups for x in each.operands[1:])
        saved = list(dict.fromkeys([*saved, *indices, *extremes, *(x for y in extremes.values() for x in y.operands)]))

        kept = (x for x in saved if x not in marked.inputs and x not in program.outputs)
        marks = (x for each in pools for x in (each.extremes, each.marks))
        keeping = replace(marked, outputs=(*program.outputs, *kept, *marks)).pruned()
        results = call(ops.forward, [tensors[x] for x in keeping.inputs], sizes, recipe(keeping))
        tensors.update(zip(keeping.outputs, results, strict=True))
        tensors |= {x: table for each in pools for x, table in each.inputs(tensors).items()}

        ctx.ops, ctx.program, ctx.sizes = ops, derived, sizes
        ctx.extremes = list(map(extremes.get, program.outputs))
        ctx.tracked, ctx.values, ctx.inputs, ctx.lookups = tracked + looked_up, saved, program.inputs, lookups
        ctx.by_columns = by_columns(program, {x: tensors[x] for x in tracked})
        ctx.shapes = {x: tensors[x].shape for x in tracked} | {x: x.sized(sizes[0]) for x in looked_up}
        ctx.save_for_backward(*(tensors[x] for x in saved))
        ctx.mark_non_differentiable(*(tensors[x] for x in program.outputs if x not in varying))
        ctx.set_materialize_grads(False)
        return tuple(tensors[x] for x in program.outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
        program: RowProgram = ctx.program
        saved = dict(zip(ctx.values, ctx.saved_tensors, strict=True))
        pairs = zip(ctx.extremes, grads, strict=True)
        grads = tuple(across.to_rows(each, saved, grad) if each and grad is not None else grad for each, grad in pairs)
        graded = [i for i, grad in enumerate(grads) if grad is not None]
        backward, found = vjp(program, ctx.tracked, graded, list(saved), ctx.by_columns), dict[Value, Tensor]()
        backward, sizes = with_table_gradients(backward, ctx.lookups, ctx.shapes, ctx.sizes)
        if backward.targets:
            tensors: list[Any] = [*(grads[i] for i in backward.graded), *(saved[x] for x in backward.saved)]
            tensors = aligned(backward.program, tensors)

            def run(inputs: Sequence[Tensor], part: RowProgram) -> Sequence[Tensor]:
                return call(ctx.ops.backward, inputs, sizes, recipe(part))

            layers = (x.result for x in program.find("map") if x.result.is_matrix)
            if len(program.find("matmul")) > 1 and max(widths(list(layers))) > MAX_WIDTH:
                results: Sequence[Tensor] = run_in_segments(backward.program, tensors, ctx.sizes[0], run)
            else:
                results = run(tensors, backward.program)
            for x, y, result in zip(backward.targets, backward.program.outputs, results, strict=True):
                grad = summed_to(x, ctx.shapes[x], y, result)
                found[x] = found[x] + grad if x in found else grad
        for table in dict.fromkeys(each.operands[0] for each in ctx.lookups if each.result in found):
            own = [each for each in ctx.lookups if each.operands[0] == table and each.result in found]
            grad = table_gradient(own, ctx.shapes[table], saved, found).to(table.dtype)
            found[table] = found[table] + grad if table in found else grad
        return None, None, None, None, *map(found.get, ctx.inputs)


def aligned(program: RowProgram, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not program.ensemble:
        return list(tensors)
    return [y if is_aligned(x, y) else y.contiguous() for x, y in zip(program.inputs, tensors, strict=True)]


LINEAR, VAE = RowOps("linear"), RowOps("vae")
