"""The launches that pack the filters, pass over the pixels, and add up the sums over each image."""

import math
from collections.abc import Iterable
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Config, Gpu, Launch, size_hint

from ...common.config import FamilyConfig
from ...common.sizes import WARP, ceil_div, fragments_in
from ...common.tensors import DTYPES, scratch
from ..convolve import input_pack
from ..tiling import QUAD_BYTES
from ..work import finish_work
from .boxes import Boxes, best_boxes
from .job import DIMS, Filters, Job, padded

_NO_UNIT = -1
_BEYOND_THE_PATCH = 1 << 20
_SUMMING_WARPS, _SUMMED_CHANNELS = 8, 8  # of a thread block that joins the parts
_LANE_CHANNELS = 4  # that are neighbours in a fragment
_SINKS = {"sum": "Summed", "mean": "Summed", "moments": "Moments"}


class _Config(FamilyConfig):
    family = "conv_norm"

    def threes(self, **values: Iterable[int]) -> None:
        self.write(*(f"constexpr Three {name} = {{{', '.join(map(str, x))}}};" for name, x in values.items()))


def _in_3d(x: Tensor) -> Tensor:
    return x[:, :, *[None] * (2 + DIMS - x.dim())]


class _Units:
    """Lists those of each place in a window, in whole steps. Places with the same taps share their filters."""

    def __init__(self, boxes: Boxes) -> None:
        axes, quads, (_, height, width) = boxes.problem.axes, boxes.problem.quads, boxes.patch
        firsts, _, down, across = [min(x.offsets) for x in axes], *(x.taps for x in axes)
        self.offsets, self.first_steps, places = list[int](), [0], list[tuple[int, ...]]()
        for place in product(*(range(x.window) for x in axes)):
            units = list[int]()
            for reads in product(*(axis.reads(pixel).items() for axis, pixel in zip(axes, place, strict=True))):
                (a, z), (b, y), (c, x) = ((tap, at - first) for (tap, at), first in zip(reads, firsts, strict=True))
                units += (((a * down + b) * across + c) * quads + quad for quad in range(quads))
                self.offsets += (quad * boxes.plane + (z * height + y) * width + x for quad in range(quads))
            self.offsets += [_BEYOND_THE_PATCH] * (len(units) % 2)
            self.first_steps.append(len(self.offsets) // 2)
            places.append((*units, *[_NO_UNIT] * (len(units) % 2)))
        kinds = list(dict.fromkeys(places))
        starts = dict(zip(kinds, accumulate((len(x) // 2 for x in kinds), initial=0), strict=False))
        self.filter_steps = [starts[x] for x in places]
        # The kernel asks for one step beyond its last.
        self.of_filters = [*(x for units in kinds for x in units), _NO_UNIT, _NO_UNIT]
        self.offsets += [0, 0]


def launches(gpu: Gpu, job: Job, output: Tensor) -> list[Launch]:
    if (boxes := best_boxes(gpu, job.problem)) is None:
        raise ValueError("fusion::conv_norm_pixels has no room for this convolution")
    if not job.tail.total:
        return _passing(job, boxes, output)
    channels, is_moments = job.tail.width, job.tail.total == "moments"
    parts = scratch(len(output), math.prod(boxes.grid) * boxes.warps, 2 * channels + 1 if is_moments else channels)
    scale = 1.0 if job.tail.total == "sum" else 1 / math.prod(job.tail.pooled_size(job.images))
    config = _Config(parts, parts.shape[1], channels, scale, output, Output=output.dtype, kMoments=is_moments)
    config.define(kWarps=_SUMMING_WARPS, kChunk=_SUMMED_CHANNELS)
    blocks = len(output) * ceil_div(channels, _SUMMED_CHANNELS)
    summing = config.launch("pixel_totals", blocks, _SUMMING_WARPS * WARP, work=finish_work())
    return [*_passing(job, boxes, parts), summing]


def _passing(job: Job, boxes: Boxes, output: Tensor) -> list[Launch]:
    """One pass over the pixels, and before it the packing of any filters."""
    config, x, axes = _Config(Input=job.x.dtype, kInputs=job.x.shape[1]), _in_3d(job.x), boxes.problem.axes
    config.strided(x, 2 + DIMS)
    if not job.filters:
        config.define(kInputPack=input_pack(job.x, _LANE_CHANNELS))
        return [_with_tail(config, "stored_pixels", job, boxes, output)]
    units, across = _Units(boxes), fragments_in(boxes.problem.outputs)
    packed = scratch(len(units.of_filters) // 2, across * WARP * QUAD_BYTES, dtype=torch.uint8)
    config.add(packed)
    config.define(**_factors(job.filters), kInputPack=input_pack(job.x), kChannelsLast=size_hint(x.stride(1)) == 1)
    config.define(kPlane=boxes.plane)
    config.threes(kInput=x.shape[2:], kPatch=boxes.patch)
    config.threes(kStep=(x.step for x in axes), kFirst=(min(x.offsets) for x in axes))
    config.table("kOffsets", units.offsets)
    config.table("kFirstSteps", units.first_steps)
    config.table("kFilterSteps", units.filter_steps)
    return [_packing(job.filters, units, packed), _with_tail(config, "pixels", job, boxes, output)]


def _factors(filters: Filters) -> dict[str, Any]:
    return {"Factor": DTYPES[filters.convolution.dtype], "kExact": filters.convolution.is_exact}


def _packing(filters: Filters, units: _Units, packed: Tensor) -> Launch:
    weight = _in_3d(filters.convolution.by_output(filters.weight))
    outputs, inputs, _, down, across = weight.shape
    config = _Config(**_factors(filters), Filter=weight.dtype, kOutputs=outputs, kInputs=inputs)
    config.define(kTapsDown=down, kTapsAcross=across)
    config.strided(weight, 2 + DIMS)
    config.add(packed)
    config.table("kUnits", units.of_filters)
    return config.launch("pixel_filters", len(packed), packed.shape[1] // QUAD_BYTES)


def _with_tail(config: _Config, name: str, job: Job, boxes: Boxes, output: Tensor) -> Launch:
    tail, problem = job.tail, boxes.problem
    config.add(output)
    config.define(kWarps=boxes.warps, kBlocksPerSm=boxes.blocks_per_sm)
    config.define(kDown=boxes.down, kAcross=fragments_in(problem.outputs))
    config.threes(kResult=padded(tail.pooled_size(job.images)), kWindow=(x.window for x in problem.axes))
    config.threes(kBox=boxes.box, kBoxes=boxes.grid)
    config.define(kPools=tail.pools, Pool=tail.pool.title(), kPooledWidth=tail.before.outputs[0].width)
    config.define(Output=output.dtype, kResultWidth=tail.width, kTogether=problem.turned or 1)
    config.define(Sink=_SINKS[tail.total] if tail.total else "ByChannels" if job.turns else "ByPixels")
    config.define(kTurningStart=boxes.turning_start)
    _write_tail(config, job, boxes)
    blocks = len(job.x) * math.prod(boxes.grid)
    return config.launch(name, blocks, boxes.warps * WARP, boxes.shared_bytes, boxes.work)


def _write_tail(config: Config, job: Job, boxes: Boxes) -> None:
    starts = (boxes.patch_bytes + i * boxes.operand_bytes for i in range(len(job.operands)))
    operands = [
        f"Operand<{x.shape[-1]}>{{reinterpret_cast<float*>(shared_memory() + {start})}}"
        for x, start in zip(job.operands, starts, strict=True)
    ]
    with config.struct("Operands"):
        config.write("i64 unused;", *(f"Matrix<{CUDA_TYPES[x.dtype]}> v{i};" for i, x in enumerate(job.operands)))
        config.function(
            "void stage(unsigned sample) const", (f"{x}.stage(v{i}, sample);" for i, x in enumerate(operands))
        )
    config.add(0)  # since a kernel's argument cannot be empty
    for x in job.operands:
        config.strided(x, 2)
    unread = iter(operands)
    for name, program in (("before_pool", job.tail.before), ("after_pool", job.tail.after)):
        pixels, *inputs = program.inputs
        lines = [f"const auto {x.name} = {next(unread)};" for x in inputs]
        for each in program.instructions:
            arguments, y = ", ".join(x.name for x in each.operands), each.result
            if each.op == "map":
                config.expression(function := f"{name}_{y.name}", each.expression)
                call = f"map<kDown, {y.width}>({function}(), {arguments})"
            else:
                call = f"reduce<{each.get('kind').title()}, {each.operands[0].width}>({arguments})"
            lines.append(f"const auto {y.name} = {call};")
        given = f"const Tile<float, kDown, {fragments_in(pixels.width)}>& {pixels.name}"
        config.function(f"auto {name}({given})", [*lines, f"return {program.outputs[0].name};"])
