"""Lists the launches of each op."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fusion_backend.pattern import Argument, Gpu, Launch

from ..common.sizes import WARP, ceil_div
from . import layout
from .layout import Layout
from .source import Source
from .stage import Incoming, Norm, Operands, Stage, channels_last_format, is_channels_last
from .work import finish_work, pass_work

_FINISHING_WARPS = 8
_SHORT_SUM = 2 * WARP  # partial sums, which one warp finishes


def channels_last(gpu: Gpu, x: Tensor, tuned_samples: int | None) -> tuple[Tensor, list[Launch]]:
    """x in the layout that pools take, and the launch that copies it if there must be one."""
    if is_channels_last(x):
        return x, []
    copy, stage = (
        torch.empty_like(x, memory_format=channels_last_format(x)),
        Stage(x.dtype, tuned_samples=tuned_samples),
    )
    its = layout.streaming(gpu, stage, copy, layout.choose_pack(stage, [copy]), covers=True, turns=True)
    source = Source.over(its, stage, copy, Norm())
    source.images(x)
    return copy, [source.launch("copy", its.blocks, its.threads, work=pass_work(gpu, "forward", its, stage, True))]


def statistics(
    gpu: Gpu, outputs: Sequence[Tensor], stage: Stage, x: Tensor, norm: Norm, *running: Tensor | None
) -> list[Launch]:
    mean, variance, *extremes = outputs
    # Of the activation, only the fact that it is monotone counts here.
    window = stage.window if stage.is_monotone else (1, 1)
    plain = Stage(
        x.dtype, stage.norm, stage.groups, window=window, ceil_mode=stage.ceil_mode, tuned_samples=stage.tuned_samples
    )
    turns = not is_channels_last(x)
    its = layout.streaming(gpu, plain, x, layout.choose_pack(plain, [x]), covers=True, turns=turns)
    # Beside x and the extremes, a sum for each thread block would raise the peak of memory.
    atomic = not stage.ordered and stage.norm == "batch" and plain.pools and bool(its.parts > 1 or stage.tuned_samples)
    parts = replace(its, parts=1) if atomic else its
    partials = partial_sums(parts, x, 2)
    clear = [Source(partials[0], partials[0].numel()).launch("clear", 1, _FINISHING_WARPS * WARP)] if atomic else []
    moments = Source.over(its, plain, x, Norm(weight=norm.weight), streams=plain.pools)
    moments.define(kAtomic=atomic)
    moments.add(next(iter(extremes), None), *partials)
    finish = finish_statistics(parts, partials, stage, x, Norm(norm.input_bias, mean, variance), *running)
    return [
        *clear,
        moments.launch("moments", its.blocks, its.threads, work=pass_work(gpu, "moments", its, plain, turns)),
        finish,
    ]


def finish_statistics(
    its: Layout,
    partials: Sequence[Argument],
    stage: Stage,
    x: Tensor,
    norm: Norm,
    running_mean: Tensor | None = None,
    running_variance: Tensor | None = None,
) -> Launch:
    """Writes the norm's mean and variance."""
    blocks, long_sums = _teams(its, stage, x)
    finish = Source(*partials)
    finish.norm("StageNorm", stage, x, norm)
    finish.add(long_sums, stage.count(x) // stage.group_size(x))
    finish.values(RunningMean=running_mean, RunningVariance=running_variance)
    finish.add(float(stage.momentum or 0))
    return finish.launch("statistics", blocks, _FINISHING_WARPS * WARP, work=finish_work())


def forward(
    gpu: Gpu, outputs: Sequence[Tensor], stage: Stage, x: Tensor, norm: Norm, operands: Operands
) -> list[Launch]:
    """The skip or the choices may follow the result."""
    output, side = outputs[0], next(iter(outputs[1:]), None)
    pack, turns = _pack(stage, [x, operands.residual, output])
    its = layout.streaming(gpu, stage, x, pack, covers=stage.skip is not None, turns=turns)
    source = Source.over(its, stage, x, norm)
    source.operands(operands)
    source.images(output)
    source.add(side)
    source.define(Output=output.dtype, kTurns=not is_channels_last(output))
    if stage.slides:
        source.frames(stage)
        source.define(kChooses=side is not None)
    else:
        source.define(Skip=stage.skip or x.dtype)
    work = pass_work(gpu, "forward", its, stage, turns)
    return [source.launch("slide" if stage.slides else "forward", its.blocks, its.threads, work=work)]


def group(
    gpu: Gpu, outputs: Sequence[Tensor], stage: Stage, following: Stage, x: Tensor, norm: Norm, group_norm: Norm
) -> list[Launch]:
    output, mean, variance, kept = outputs[0], outputs[1], outputs[2], next(iter(outputs[3:]), None)
    group_norm = group_norm._replace(mean=mean, variance=variance)
    if its := layout.grouped(gpu, stage, x, layout.choose_pack(stage, [x]), following.groups):
        source = Source.over(its, stage, x, norm, streams=kept is None)
        source.define(Middle=stage.dtype, Output=output.dtype, kTurns=not is_channels_last(output))
        source.define(last=following.before.then(following.after))
        source.norm("GroupNorm", following, x, group_norm)
        source.add(its.pitch, 1 / following.count(output), kept, output)
        return [source.launch("group", its.blocks, its.threads, its.group_bytes, pass_work(gpu, "group", its, stage))]

    if kept is None and stage.is_idle and stage.dtype == torch.float32 and all(each is None for each in norm[1:]):
        launches, group_norm = [], group_norm._replace(input_bias=norm.input_bias)
    else:
        scratch = torch.empty_like(output, dtype=stage.dtype, memory_format=channels_last_format(x))
        middle = scratch if kept is None else kept
        launches, x = forward(gpu, [middle], stage, x, norm, Operands()), middle
    launches += statistics(gpu, [mean, variance], following, x, group_norm)
    return launches + forward(gpu, [output], following, x, group_norm, Operands())


def backward(
    gpu: Gpu,
    outputs: Sequence[Tensor],
    stage: Stage,
    x: Tensor,
    norm: Norm,
    operands: Operands,
    incoming: Incoming,
    totals: Tensor | None,
    writes: bool,
) -> list[Launch]:
    """The first output is x's gradient if it `writes`, and else the totals.

    The parameters' gradients may follow, and then the residual's.
    """
    result, *grads = outputs
    grad_residual = grads.pop() if operands.residual is not None and totals is None else None
    (grad, grad_skip, choices), launches = _readable(gpu, stage, incoming)
    grad_x = result if writes else None
    pack, turns = _pack(stage, [x, operands.residual, grad, choices, grad_x], backward=True)
    if grad_skip is not None:
        pack = math.gcd(pack, layout.choose_pack(stage, [grad_skip], backward=True))
    its = layout.streaming(gpu, stage, x, pack, covers=True, turns=turns, backward=True)
    count = max(3, len(grads))
    partials = partial_sums(its, x, count) if grads else (None, 0, 0, 0)

    source = Source.over(its, stage, x, norm)
    source.frames(stage)
    source.operands(operands)
    source.images(grad)
    source.add(grad_skip, 0 if grad_skip is None else layout.pitch(grad_skip), choices, totals, 1 / stage.count(x))
    source.images(grad_x)
    source.add(grad_residual, *partials)
    source.define(Output=grad.dtype, Skip=x.dtype if grad_skip is None else grad_skip.dtype)
    source.define(kTurns=not is_channels_last(grad), kTurnsResult=writes and not is_channels_last(result))
    source.define(kWrites=writes, kSums=bool(grads), kCount=count, kCorrects=totals is not None)
    launches.append(
        source.launch("backward", its.blocks, its.threads, work=pass_work(gpu, "backward", its, stage, turns))
    )
    if grads:
        by_sample = writes and norm.by_sample
        blocks, long_sums = (0, False) if writes else _teams(its, stage, x)
        if by_sample:
            blocks = ceil_div(grads[0].numel(), _FINISHING_WARPS)
        finish = Source(*partials)
        finish.define(kCount=count, kBiasBySample=by_sample)
        finish.norm("StageNorm", stage, x, Norm(weight=norm.weight))
        finish.add(long_sums)
        finish.values(GradInputBias=grads[0], GradWeight=grads[1], GradBias=grads[2])
        finish.values(GradSlope=next(iter(grads[3:]), None))
        finish.add(None if writes else result)
        launches.append(finish.launch("totals", x.shape[1] + blocks, _FINISHING_WARPS * WARP, work=finish_work()))
    return launches


def _readable(gpu: Gpu, stage: Stage, incoming: Incoming) -> tuple[Incoming, list[Launch]]:
    """Copies the tensors that the kernel cannot turn."""
    grad, grad_skip, choices = incoming
    launches = list[Launch]()
    if stage.slides:
        grad, launches = channels_last(gpu, grad, stage.tuned_samples)
        if choices is not None:
            choices, copying = channels_last(gpu, choices, stage.tuned_samples)
            launches += copying
    elif grad_skip is not None and layout.pitch(grad_skip) is None:
        grad_skip, launches = channels_last(gpu, grad_skip, stage.tuned_samples)
    return Incoming(grad, grad_skip, choices), launches


def _pack(stage: Stage, tensors: Sequence[Tensor | None], backward: bool = False) -> tuple[int, bool]:
    """With whether any of the tensors has to be turned."""
    given = [x for x in tensors if x is not None]
    direct = [x for x in given if is_channels_last(x)]
    return math.gcd(layout.choose_pack(stage, direct, backward), given[0].shape[1]), len(direct) < len(given)


def partial_sums(its: Layout, x: Tensor, count: int) -> tuple[Tensor, int, int, int]:
    shape = its.segments, x.shape[1], its.parts
    return torch.empty(*shape, count, dtype=torch.float64, device="meta"), *shape


def _teams(its: Layout, stage: Stage, x: Tensor) -> tuple[int, bool]:
    """The thread blocks that finish the sums of all groups, and whether each takes only one."""
    groups, long_sums = math.prod(stage.statistics_shape(x)), stage.group_size(x) * its.parts > _SHORT_SUM
    return groups if long_sums else ceil_div(groups, _FINISHING_WARPS), long_sums
