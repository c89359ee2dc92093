"""Lists the launches of each op."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fusion_backend.pattern import Gpu, Launch

from . import layout
from .layout import WARP, Layout, ceil_div
from .source import Source
from .stage import Norm, Stage

_FINISHING_WARPS = 8
_SHORT_SUM = 2 * WARP  # partial sums, which one warp finishes


def channels_last(gpu: Gpu, x: Tensor) -> tuple[Tensor, list[Launch]]:
    """x in the layout that all other kernels take, and the launch that copies it if there must be one."""
    if _is_channels_last(x):
        return x, []
    copy, stage = torch.empty_like(x, memory_format=torch.channels_last), Stage(x.dtype)
    its = layout.streaming(gpu, stage, copy, layout.choose_pack(stage, [copy]), covers=True, turns=True)
    source = Source.over(its, stage, copy, Norm())
    source.add(x, *x.stride())
    return copy, [source.launch("copy", its.blocks, its.threads)]


def statistics(
    gpu: Gpu,
    outputs: Sequence[Tensor],
    stage: Stage,
    x: Tensor,
    norm: Norm,
    running_mean: Tensor | None = None,
    running_variance: Tensor | None = None,
) -> list[Launch]:
    mean, variance, *extremes = outputs
    # Of the activation, only the fact that it is monotone counts here.
    window = stage.window if stage.is_monotone else (1, 1)
    plain = Stage(x.dtype, stage.norm, stage.groups, window=window, ceil_mode=stage.ceil_mode)
    its = layout.streaming(gpu, plain, x, layout.choose_pack(plain, [x]), covers=True)
    # Beside x and the extremes, a sum for each thread block would raise the peak of memory.
    atomic = not stage.ordered and stage.norm == "batch" and plain.pools and its.parts > 1
    parts = replace(its, parts=1) if atomic else its
    partials = _partials(parts, x, 2)
    clear = [Source(partials[0], partials[0].numel()).launch("clear", 1, _FINISHING_WARPS * WARP)] if atomic else []
    moments = Source.over(its, plain, x, Norm(weight=norm.weight), streams=plain.pools)
    moments.define(kAtomic=atomic)
    moments.add(next(iter(extremes), None), *partials)

    blocks, long_sums = _teams(parts, stage, x)
    finish = Source(*partials)
    finish.norm("StageNorm", stage, x, Norm(norm.bias, mean, variance))
    finish.add(long_sums, stage.count(x) // stage.group_size(x))
    finish.values(RunningMean=running_mean, RunningVariance=running_variance)
    finish.add(float(stage.momentum or 0))
    return [
        *clear,
        moments.launch("moments", its.blocks, its.threads),
        finish.launch("statistics", blocks, _FINISHING_WARPS * WARP),
    ]


def forward(gpu: Gpu, output: Tensor, stage: Stage, x: Tensor, norm: Norm) -> list[Launch]:
    turns = not _is_channels_last(output)
    its = layout.streaming(gpu, stage, x, layout.choose_pack(stage, [x]), covers=False, turns=turns)
    source = Source.over(its, stage, x, norm)
    source.define(Output=output.dtype, kTurns=turns)
    source.add(output, *output.stride())
    return [source.launch("forward", its.blocks, its.threads)]


def group(
    gpu: Gpu, outputs: Sequence[Tensor], stage: Stage, following: Stage, x: Tensor, norm: Norm, group_norm: Norm
) -> list[Launch]:
    output, mean, variance, kept = outputs[0], outputs[1], outputs[2], next(iter(outputs[3:]), None)
    group_norm = group_norm._replace(mean=mean, variance=variance)
    if its := layout.grouped(gpu, stage, x, layout.choose_pack(stage, [x]), following.groups):
        source = Source.over(its, stage, x, norm, streams=kept is None)
        source.define(Middle=stage.dtype, Output=output.dtype, kTurns=not _is_channels_last(output))
        source.define(last=following.before.then(following.after))
        source.norm("GroupNorm", following, x, group_norm)
        source.add(its.pitch, 1 / following.count(output), kept, output)
        return [source.launch("group", its.blocks, its.threads, its.group_bytes)]

    if kept is None and stage.is_idle and stage.dtype == torch.float32 and all(each is None for each in norm[1:]):
        launches, group_norm = [], group_norm._replace(bias=norm.bias)
    else:
        scratch = torch.empty_like(output, dtype=stage.dtype, memory_format=torch.channels_last)
        middle = scratch if kept is None else kept
        launches, x = forward(gpu, middle, stage, x, norm), middle
    launches += statistics(gpu, [mean, variance], following, x, group_norm)
    return launches + forward(gpu, output, following, x, group_norm)


def backward(
    gpu: Gpu,
    outputs: Sequence[Tensor],
    stage: Stage,
    grad: Tensor,
    x: Tensor,
    norm: Norm,
    totals: Tensor | None,
    writes: bool,
) -> list[Launch]:
    """The first output is x's gradient if it `writes`, and else the totals. The parameters' gradients may follow."""
    result, *grads = outputs
    turns = not _is_channels_last(grad)
    pack = layout.choose_pack(stage, [x] if turns else [x, grad])
    its = layout.streaming(gpu, stage, x, pack, covers=True, turns=turns, backward=True)
    partials = _partials(its, x, 3) if grads else (None, 0, 0, 0)
    source = Source.over(its, stage, x, norm)
    source.define(Output=grad.dtype, kTurns=turns, kWrites=writes, kSums=bool(grads), kCorrects=totals is not None)
    source.add(grad, *grad.stride(), totals, 1 / stage.count(x), result if writes else None, *partials)
    launches = [source.launch("backward", its.blocks, its.threads)]
    if grads:
        blocks, long_sums = (0, False) if writes else _teams(its, stage, x)
        finish = Source(*partials)
        finish.norm("StageNorm", stage, x, Norm(weight=norm.weight))
        finish.add(long_sums)
        finish.values(GradBias=grads[0], GradWeight=grads[1], GradShift=grads[2])
        finish.add(None if writes else result)
        launches.append(finish.launch("totals", x.shape[1] + blocks, _FINISHING_WARPS * WARP))
    return launches


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)


def _partials(its: Layout, x: Tensor, count: int) -> tuple[Tensor, int, int, int]:
    shape = its.segments, x.shape[1], its.parts
    return torch.empty(*shape, count, dtype=torch.float64, device="meta"), *shape


def _teams(its: Layout, stage: Stage, x: Tensor) -> tuple[int, bool]:
    """The thread blocks that finish the sums of all groups, and whether each takes only one."""
    groups, long_sums = math.prod(stage.statistics_shape(x)), stage.group_size(x) * its.parts > _SHORT_SUM
    return groups if long_sums else ceil_div(groups, _FINISHING_WARPS), long_sums
