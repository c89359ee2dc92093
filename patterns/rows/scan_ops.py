"""A family's ops for scans. Each takes tensors, sizes, and the recipe of a scan with no slices or concats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, RowProgram, Value, composite_op, kernel_op
from fusion_backend.rows import text
from fusion_backend.rows.derivatives import differentiable
from fusion_backend.rows.scan import Scan, interpret_scan, parse, recipe
from fusion_backend.rows.scan_derivative import ScanBackward, scan_vjp

from ..common.checks import requirement
from ..common.sizes import typical_rows
from ..common.tensors import needs_grad
from . import scan_plan
from .ensemble import is_aligned
from .gradients import by_columns, summed_to
from .ops import ARGUMENTS, LINEAR, VAE, RowOps, aligned, call
from .scan_saving import Saving, saving

_require = requirement("linear_scan")


class ScanOps:
    """`run` is differentiable. The family's `rows` ops add up the weights' gradients."""

    def __init__(self, family: str, rows: RowOps) -> None:
        self.rows = rows
        self.forward, self.backward = (
            kernel_op(
                f"{family}_scan_{name}({ARGUMENTS}, bool dynamic=False) -> Tensor[]",
                fake=_empty_outputs,
                reference=_reference,
                plan=_plan,
                rows=lambda inputs, sizes, *_: sizes[0],
            )
            for name in ("forward", "backward")
        )
        self.run = composite_op(f"{family}_scan({ARGUMENTS}) -> Tensor[]", self._run)

    def _run(self, inputs: Sequence[Tensor], sizes: Sequence[int], text: str) -> list[Tensor]:
        scan = parse(text)
        if needs_grad(*inputs):
            _require(not scan.body.ensemble, "the loop of an ensemble has no derivative")
            return list(_Differentiated.apply(self, scan, sizes, *inputs))
        dense = [y if _is_aligned(scan, x, y) else y.contiguous() for x, y in zip(scan.inputs, inputs, strict=True)]
        return call(self.forward, dense, sizes, text)


def _is_aligned(scan: Scan, x: Value, tensor: Tensor) -> bool:
    return not scan.body.ensemble or is_aligned(x, tensor[0] if x in scan.varying else tensor)


def _empty_outputs(inputs: Sequence[Tensor], sizes: Sequence[int], text: str, dynamic: bool = False) -> list[Tensor]:
    """Raises unless the kernel could index the tensors safely."""
    scan_plan.lowered(scan := parse(text))
    _require(len(inputs) == len(scan.inputs) and bool(sizes), f"expected {len(scan.inputs)} tensors, and the rows")
    for x, tensor in zip(scan.inputs, inputs, strict=True):
        shape = scan_plan.shape_of(scan, x, sizes[0], x in scan.varying)
        has_dtype = tensor.dtype == x.dtype or {tensor.dtype, x.dtype} <= CUDA_TYPES.keys()
        if not has_dtype or tuple(tensor.shape) != shape:
            _require(False, f"{x.name} must be {x.dtype} {shape}, and is {tensor.dtype} {tensor.shape}")
        _require(_is_aligned(scan, x, tensor), f"the networks' parts of {x.name} are not aligned alike")
    return scan_plan.empty_outputs(scan, inputs[0], sizes[0])


@torch.no_grad()
def _reference(inputs: Sequence[Tensor], sizes: Sequence[int], text: str, dynamic: bool = False) -> list[Tensor]:
    return interpret_scan(parse(text), inputs, sizes)


def _plan(
    gpu: Any, outputs: Any, inputs: Sequence[Tensor], sizes: Sequence[int], text: str, dynamic: bool = False
) -> Any:
    return scan_plan.launches(gpu, parse(text), inputs, sizes[0], outputs, typical_rows(sizes[0]) if dynamic else None)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: ScanOps, scan: Scan, sizes: Sequence[int], *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = dict(zip(scan.inputs, inputs, strict=True))
        tracked = {x: tensors[x] for x, needed in zip(scan.inputs, ctx.needs_input_grad[3:], strict=True) if needed}
        kept = saving(scan, tracked)
        results = call(ops.forward, [tensors[x] for x in kept.keeping.inputs], sizes, recipe(kept.keeping))
        tensors.update(zip(kept.keeping.stacks, results[len(scan.finals) :], strict=True))

        ctx.ops, ctx.kept, ctx.sizes = ops, kept, sizes
        ctx.shapes, ctx.by_columns = {x: y.shape for x, y in tracked.items()}, by_columns(scan.body, tracked)
        ctx.save_for_backward(*(tensors[x] for x in kept.holders.values()))
        varying, results = scan.forwards(differentiable, tracked), results[: len(scan.outputs)]
        ctx.mark_non_differentiable(*(y for x, y in zip(scan.outputs, results, strict=True) if x not in varying))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
        kept: Saving = ctx.kept
        graded = [i for i, grad in enumerate(grads) if grad is not None]
        backward = scan_vjp(kept.scan, ctx.shapes, graded, kept.available, ctx.by_columns)
        tensors: dict[Value, Any] = dict(zip(kept.holders, ctx.saved_tensors, strict=True))
        tensors |= {x: grads[i] for x, i in backward.graded.items()}
        if (scan := backward.scan).outputs:
            results = call(ctx.ops.backward, [tensors[x] for x in scan.inputs], ctx.sizes, recipe(scan))
            tensors.update(zip(scan.stacks, results[len(scan.finals) :], strict=True))
            finals = dict(zip(scan.finals, results, strict=False))
        else:
            finals = {}
        tensors |= _sums(ctx.ops.rows, kept.scan, backward, tensors, ctx.sizes[0]) | finals

        found: dict[Value, Tensor] = {}
        for y, x in backward.gradients.items():
            grad = summed_to(x, ctx.shapes[x], y, tensors[y])
            found[x] = found[x] + grad if x in found else grad
        return None, None, None, *map(found.get, kept.scan.inputs)


def _sums(
    ops: RowOps, scan: Scan, backward: ScanBackward, tensors: dict[Value, Tensor], rows: int
) -> dict[Value, Tensor]:
    """A tied weight takes the turns for more rows. Where each has its own, they are an ensemble."""
    own = [y for y in backward.sums.outputs if backward.gradients[y] in scan.varying]
    tied = [y for y in backward.sums.outputs if y not in own]
    found: dict[Value, Tensor] = {}

    def run(program: RowProgram, given: list[Tensor], rows: int) -> None:
        results = call(ops.backward, aligned(program, given), [rows], text.recipe(program))
        found.update(zip(program.outputs, results, strict=True))

    if own:
        program = replace(backward.sums, outputs=tuple(own), ensemble=scan.turns).pruned()
        run(program, [tensors[x] for x in program.inputs], rows)
    if tied:
        program = replace(backward.sums, outputs=tuple(tied)).pruned()
        stacks = (tensors[x].expand(scan.turns, rows, x.width) for x in program.inputs)
        run(program, [x.flatten(0, 1) for x in stacks], scan.turns * rows)
    return found


LINEAR_SCAN, VAE_SCAN = ScanOps("linear", LINEAR), ScanOps("vae", VAE)
