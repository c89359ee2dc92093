"""Lists the launches of the planar-flow ops. The kernels are in cuda_kernels/planar_flow/."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Config, Expression, Gpu, Kernel, Launch, Work, vjp

from ..common.tensors import broadcast_strides, or_absent, scratch
from .flow import RESPONSE_INPUTS, Flow
from .layout import THREADS, Layout, choose_layout

# For estimates: a step's cycles, and how many times as many the backward pass takes.
_STEP_CYCLES, _ROW_CYCLES, _ELEMENT_CYCLES, _BACKWARD = 350.0, 0.45, 0.015, 4.5
_REDUCE_THREADS = 256


def forward(gpu: Gpu, outputs: Sequence[Any], flow: Flow, save: bool) -> list[Launch]:
    layout, rows = choose_layout(gpu, flow, backward=False), len(flow.z)
    z, log_det, kept, projections, b = outputs
    config = _config(flow, layout, [flow.z], training=save)
    config.add(z, log_det, projections, b)
    _add_parameters(config, flow)
    config.add(*or_absent(kept))
    kernel = _kernel(flow, "forward", config)
    return [
        Launch(kernel, (layout.blocks(gpu, rows),), THREADS, config.arguments, layout.shared_bytes, _work(gpu, flow, 1))
    ]


def backward(
    gpu: Gpu,
    outputs: Sequence[Tensor],
    flow: Flow,
    grad_z: Tensor,
    grad_log_det: Tensor,
    grad_kept: Sequence[Tensor],
    projections: Tensor,
    needs_z: bool,
) -> list[Launch]:
    layout, rows = choose_layout(gpu, flow, backward=True), len(flow.z)
    config, blocks = _config(flow, layout, [flow.z, grad_z, *grad_kept], training=True), layout.blocks(gpu, rows)
    config.strided(grad_z, 2)
    config.strided(grad_log_det, 2)
    config.add(projections, outputs[0] if needs_z else None)
    if flow.per_sample:
        config.add(scratch(flow.steps, rows, 2))
    else:
        sums = scratch(flow.steps, blocks, layout.step_floats)
        config.add(None if layout.shared_trail else scratch(blocks, flow.steps, layout.tile_rows, 2), sums)

    first_table, unused = len(config.arguments), iter(outputs[1:])
    _add_parameters(config, flow)
    for group in flow.parameters:
        config.add(*or_absent(flow.by_step([next(unused) for _ in group]), flow.steps))
    tables = config.arguments[first_table:]
    for grad in or_absent(grad_kept):
        config.strided(grad, 2)

    kernel, work = _kernel(flow, "backward", config), _work(gpu, flow, _BACKWARD)
    if flow.per_sample:
        return [Launch(kernel, (blocks,), THREADS, config.arguments, work=work)]
    return [
        Launch(kernel, (blocks,), THREADS, config.arguments, layout.shared_bytes, work),
        Launch(_kernel(flow, "parameter_gradients", config), (flow.steps,), _REDUCE_THREADS, [blocks, sums, *tables]),
    ]


def _work(gpu: Gpu, flow: Flow, passes: float) -> Work:
    rows, dim = flow.z.shape
    step = _STEP_CYCLES + rows / gpu.multiprocessors * (_ROW_CYCLES + _ELEMENT_CYCLES * dim)
    return Work(passes * flow.steps * step)


def _kernel(flow: Flow, name: str, config: Config) -> Kernel:
    if flow.per_sample:
        return config.kernel("planar_flow/per_sample.cu", f"planar_flow_per_sample_{name}")
    return config.kernel(f"planar_flow/{'forward' if name == 'forward' else 'backward'}.cu", f"planar_flow_{name}")


def _config(flow: Flow, layout: Layout, samples: Sequence[Tensor], training: bool) -> Config:
    """With the first arguments: the rows and z. `samples` are the [rows, dim] tensors that it reads besides w and u."""
    direction, response = Expression.parse(flow.direction), Expression.parse(flow.response)
    parameter_dtypes = (group[0].dtype if group else torch.float32 for group in flow.parameters)
    dtypes = [flow.z.dtype, *parameter_dtypes, flow.z_dtype, flow.log_det_dtype]
    if unsupported := [dtype for dtype in dtypes if dtype not in CUDA_TYPES]:
        raise ValueError(f"fusion::planar_flow has no kernel for {unsupported[0]}")
    scalars = RESPONSE_INPUTS[:-1]
    by_row = [name for name, group in (("b", flow.b), ("c", flow.c)) if flow.varies_by_row(group, 1)]
    constants = {
        "kDim": flow.z.shape[1],
        "kSteps": flow.steps,
        "kKept": len(flow.kept),
        "kTraining": training,
        "kSumLogDet": flow.log_det == "sum",
        "kEachLogDet": flow.log_det == "each",
        "kSlotsRead": sum(response.reads(name) << slot for slot, name in enumerate(scalars)),
        "kSlotsByRow": sum(1 << scalars.index(name) for name in by_row),
        "kAllPack": all(_packs(x, layout.pack) for x in (*samples, *flow.by_step(flow.w), *flow.by_step(flow.u))),
        "kThreads": THREADS,
        "kReduceThreads": _REDUCE_THREADS,
        "kPack": layout.pack,
        "kLanes": layout.lanes,
        "kRows": layout.rows,
        "kBlocksPerSm": layout.blocks_per_sm,
        "kOneTile": layout.one_tile,
        "kChunk": layout.chunk,
        "kSharedTrail": layout.shared_trail,
        "kStepFloats": layout.step_floats,
    }
    types = dict(zip(("Z", "W", "U", "B", "C", "Out", "LogDet"), dtypes, strict=True))
    config = Config(len(flow.z), **types, **constants)
    config.strided(flow.z, 2)
    config.table("kKeptAt", (flow.kept.index(k) if k in flow.kept else -1 for k in range(flow.steps)))
    for name, expression, uniform in (("direction", direction, 2), ("respond", response, len(scalars))):
        config.expression(name, expression, uniform)
        config.expression(f"{name}_vjp", vjp(expression), uniform)
    return config


def _packs(matrix: Tensor, pack: int) -> bool:
    row_stride, column_stride = [0, 0, *broadcast_strides(matrix)][-2:]
    aligned = row_stride % pack == int(matrix.storage_offset()) % pack == 0
    return (column_stride == 1 or matrix.shape[-1] == 1) and aligned


def _add_parameters(config: Config, flow: Flow) -> None:
    for group, dims in zip(flow.parameters, (2, 2, 1, 1), strict=True):
        for tensor in or_absent(flow.by_step(group), flow.steps):
            config.strided(tensor, dims)
