"""Chooses the kernels' shapes and lists their launches. The kernels are in cuda_kernels/planar_flow/."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Argument, Expression, Gpu, Kernel, Launch, device_function, vjp

from .flow import RESPONSE_INPUTS, Flow

THREADS = 128
REDUCE_THREADS = 256
WARPS = THREADS // 32


@dataclass(frozen=True)
class Layout:
    """How rows are spread over lanes and blocks."""

    pack: int  # values in one access
    lanes: int  # lanes that share a row
    elements: int  # values of a row in one lane
    rows: int  # rows that a group of lanes holds at once
    chunk: int  # steps in shared memory at once
    blocks_per_sm: int
    shared_bytes: int

    @property
    def tile_rows(self) -> int:
        return THREADS // self.lanes * self.rows


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _step_floats(width: int) -> int:
    """The size of a staged step, and of its gradient sums: two vectors and the scalars, each in whole quads."""
    return 2 * 4 * _ceil_div(width, 4) + 8


def choose_layout(gpu: Gpu, flow: Flow, backward: bool) -> Layout:
    rows, dim = flow.z.shape
    pack = next(size for size in (4, 2, 1) if dim % size == 0)
    # A small batch is bound by latency, so it gets as many threads as it can use.
    small = rows * dim < gpu.multiprocessors * THREADS * 32
    share = 4 if small or flow.per_sample else 8
    lanes = next((n for n in (1, 2, 4, 8, 16) if n * share >= dim), 32)
    elements = _ceil_div(dim, lanes * pack) * pack
    if flow.per_sample:
        return Layout(pack, lanes, elements, 1, flow.steps, 1, 0)

    registers = 32 if elements <= 8 else 64  # for the rows themselves
    held = 1 if small else next(n for n in (8, 4, 2, 1) if n <= lanes and n * elements <= registers)
    blocks_per_sm = (4 if backward else 6) if elements <= 8 else 2 if backward else 3
    step_bytes = 4 * _step_floats(lanes * elements) * (1 + WARPS if backward else 1)
    chunk = max(1, min(flow.steps, gpu.shared_bytes // blocks_per_sm // step_bytes))
    return Layout(pack, lanes, elements, held, chunk, blocks_per_sm, chunk * step_bytes)


def _config(flow: Flow, layout: Layout) -> str:
    direction, response = Expression.parse(flow.direction), Expression.parse(flow.response)
    dtypes = [flow.z.dtype, *(group[0].dtype if group else torch.float32 for group in flow.parameters), flow.dtype]
    if unsupported := [dtype for dtype in dtypes if dtype not in CUDA_TYPES]:
        raise ValueError(f"fusion::planar_flow has no kernel for {unsupported[0]}")
    scalars = RESPONSE_INPUTS[:-1]
    by_row = [name for name, group in (("b", flow.b), ("c", flow.c)) if flow.varies_by_row(group, 1)]
    constants = {
        "kDim": flow.z.shape[1],
        "kSteps": flow.steps,
        "kSumLogDet": flow.log_det == "sum",
        "kEachLogDet": flow.log_det == "each",
        "kSlotsRead": sum(response.reads(name) << slot for slot, name in enumerate(scalars)),
        "kSlotsByRow": sum(1 << scalars.index(name) for name in by_row),
        "kThreads": THREADS,
        "kReduceThreads": REDUCE_THREADS,
        "kPack": layout.pack,
        "kLanes": layout.lanes,
        "kRows": layout.rows,
        "kChunk": layout.chunk,
        "kBlocksPerSm": layout.blocks_per_sm,
        "kStepFloats": _step_floats(layout.lanes * layout.elements),
    }
    types = zip(("Z", "W", "U", "B", "C", "Out"), dtypes, strict=True)
    return "\n".join(
        [
            *(f"using {name} = {CUDA_TYPES[dtype]};" for name, dtype in types),
            *(f"constexpr int {name} = {int(value)};" for name, value in constants.items()),
            device_function("direction", direction, uniform=2),
            device_function("direction_vjp", vjp(direction), uniform=2),
            device_function("respond", response, uniform=len(scalars)),
            device_function("respond_vjp", vjp(response), uniform=len(scalars)),
        ]
    )


def _strided(tensor: Tensor, rank: int) -> list[Argument]:
    """A `Vector` or a `Matrix`. The tensor broadcasts to that rank."""
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [tensor, *[0] * (rank - tensor.dim()), *strides]


def _parameters(flow: Flow) -> list[Argument]:
    words: list[Argument] = []
    for group, rank in zip(flow.parameters, (2, 2, 1, 1), strict=True):
        words += [word for tensor in flow.by_step(group) for word in _strided(tensor, rank)] or [None, 0] * flow.steps
    return words


def _blocks(gpu: Gpu, flow: Flow, layout: Layout) -> int:
    tiles = _ceil_div(flow.z.shape[0], layout.tile_rows)
    return tiles if flow.per_sample else min(tiles, gpu.multiprocessors * layout.blocks_per_sm)


def _kernel(flow: Flow, layout: Layout, name: str) -> Kernel:
    if flow.per_sample:
        return Kernel("planar_flow/per_sample.cu", f"planar_flow_per_sample_{name}", _config(flow, layout))
    return Kernel("planar_flow/shared.cu", f"planar_flow_{name}", _config(flow, layout))


def _scratch(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="meta")


def forward(gpu: Gpu, outputs: Sequence[Tensor], flow: Flow, save: bool) -> list[Launch]:
    layout = choose_layout(gpu, flow, backward=False)
    z, log_det, projections = outputs
    arguments = [len(z), *_strided(flow.z, 2), z, log_det, projections if save else None, *_parameters(flow)]
    grid = (_blocks(gpu, flow, layout),)
    return [Launch(_kernel(flow, layout, "forward"), grid, THREADS, arguments, layout.shared_bytes)]


def backward(
    gpu: Gpu,
    outputs: Sequence[Tensor],
    flow: Flow,
    grad_z: Tensor,
    grad_log_det: Tensor,
    projections: Tensor,
    needs_z: bool,
) -> list[Launch]:
    layout = choose_layout(gpu, flow, backward=True)
    rows, blocks = len(flow.z), _blocks(gpu, flow, layout)
    tables, unused = _parameters(flow), iter(outputs[1:])
    for group in flow.parameters:
        tables += flow.by_step([next(unused) for _ in group]) or [None] * flow.steps
    arguments = [rows, *_strided(flow.z, 2), *_strided(grad_z, 2), *_strided(grad_log_det, 2), projections]
    arguments.append(outputs[0] if needs_z else None)
    kernel = _kernel(flow, layout, "backward")
    if flow.per_sample:
        return [Launch(kernel, (blocks,), THREADS, [*arguments, _scratch(flow.steps, rows, 2), *tables])]

    trail = _scratch(blocks, flow.steps, layout.tile_rows, 2)
    sums = _scratch(flow.steps, blocks, _step_floats(layout.lanes * layout.elements))
    return [
        Launch(kernel, (blocks,), THREADS, [*arguments, trail, sums, *tables], layout.shared_bytes),
        Launch(_kernel(flow, layout, "parameter_gradients"), (flow.steps,), REDUCE_THREADS, [blocks, sums, *tables]),
    ]
