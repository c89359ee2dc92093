"""Lists the launches of each op. The structs that the arguments fill are in cuda_kernels/conv_norm."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Argument, Gpu, Kernel, Launch, device_function, vjp

from . import layout
from .layout import WARP, Layout, ceil_div
from .stage import MAX_PIXELS, Norm, Stage

_VALUE_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_FINISHING_WARPS = 8
_SHORT_SUM = 2 * WARP  # partial sums, which one warp finishes


def statistics(
    gpu: Gpu, outputs: Sequence[Tensor], stage: Stage, x: Tensor, norm: Norm, *running: Tensor | None
) -> list[Launch]:
    mean, variance, *extremes = outputs
    # Of the activation, only the fact that it is monotone counts here.
    plain = Stage(
        x.dtype,
        stage.norm,
        stage.groups,
        window=stage.window if stage.is_monotone else (1, 1),
        ceil_mode=stage.ceil_mode,
    )
    its = layout.streaming(gpu, plain, x, layout.choose_pack(plain, [x]), covers=True)
    partials, signs = _partials(its, x, 2), _norm(stage, x, Norm(weight=norm.weight))
    moments = _launch(
        "moments", its, plain, x, [*signs, next(iter(extremes), None), *partials], {"kStreams": plain.pools}
    )

    blocks, long_sums = _teams(its, stage, x)
    arguments = [
        *partials,
        *_norm(stage, x, Norm(norm.bias, mean, variance)),
        long_sums,
        stage.count(x) // stage.group_size(x),
    ]
    arguments += [*_values(running or (None, None)), float(stage.momentum or 0)]
    return [moments, _finishing("statistics", blocks, arguments)]


def forward(gpu: Gpu, output: Tensor, stage: Stage, x: Tensor, norm: Norm) -> list[Launch]:
    pack, turns = layout.choose_pack(stage, [x]), not _is_channels_last(output)
    its = layout.streaming(gpu, stage, x, pack, covers=False, turns=turns)
    arguments = [*_norm(stage, x, norm), output, *output.stride()]
    return [_launch("forward", its, stage, x, arguments, {"kTurns": turns})]


def group(
    gpu: Gpu, outputs: Sequence[Tensor], stage: Stage, following: Stage, x: Tensor, norm: Norm, group_norm: Norm
) -> list[Launch]:
    output, mean, variance, kept = outputs[0], outputs[1], outputs[2], next(iter(outputs[3:]), None)
    group_norm = group_norm._replace(mean=mean, variance=variance)
    if its := layout.grouped(gpu, stage, x, layout.choose_pack(stage, [x]), following.groups):
        norms = *_norm(stage, x, norm), *_norm(following, x, group_norm)
        arguments = [*norms, its.pitch, 1 / following.count(output), kept, output]
        extra = f"using Middle = {CUDA_TYPES[stage.dtype]};\n"
        extra += device_function("last", following.before.then(following.after))
        flags = {"kTurns": not _is_channels_last(output), "kStreams": kept is None}
        return [_launch("group", its, stage, x, arguments, flags, following.dtype, extra, its.group_bytes)]

    if kept is None and stage.is_idle and stage.dtype == torch.float32 and all(each is None for each in norm[1:]):
        launches, group_norm = [], group_norm._replace(bias=norm.bias)
    else:
        middle = (
            torch.empty_like(output, dtype=stage.dtype, memory_format=torch.channels_last) if kept is None else kept
        )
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
    turns, sums = not _is_channels_last(grad), bool(grads)
    pack = layout.choose_pack(stage, [x] if turns else [x, grad])
    its = layout.streaming(gpu, stage, x, pack, covers=True, turns=turns, backward=True)
    partials, its_norm = _partials(its, x, 3) if sums else [None] * 4, _norm(stage, x, norm)
    arguments = [*its_norm, grad, *grad.stride(), totals, 1 / stage.count(x), result if writes else None, *partials]
    flags = {"kTurns": turns, "kWrites": writes, "kSums": sums, "kCorrects": totals is not None}
    launches = [_launch("backward", its, stage, x, arguments, flags, grad.dtype)]
    if sums:
        blocks, long_sums = (0, False) if writes else _teams(its, stage, x)
        arguments = [*partials, *its_norm, long_sums, *_values(grads), None if writes else result]
        launches.append(_finishing("totals", x.shape[1] + blocks, arguments))
    return launches


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)


def _divisor(value: int) -> tuple[int, int, int]:
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift


def _values(tensors: Iterable[Tensor | None]) -> Iterator[Argument]:
    for x in tensors:
        yield from (None, 0, 0) if x is None else (x, x.view(-1).stride(0), _VALUE_TYPES.index(x.dtype))


def _norm(stage: Stage, x: Tensor, norm: Norm) -> list[Argument]:
    return [*_values(norm), *_divisor(stage.group_size(x)), stage.groups, float(stage.eps)]


def _partials(its: Layout, x: Tensor, count: int) -> Sequence[Argument]:
    shape = its.segments, x.shape[1], its.parts
    return [torch.empty(*shape, count, dtype=torch.float64, device="meta"), *shape]


def _teams(its: Layout, stage: Stage, x: Tensor) -> tuple[int, bool]:
    """The thread blocks that finish the sums of all groups, and whether each takes only one."""
    groups, long_sums = math.prod(stage.statistics_shape(x)), stage.group_size(x) * its.parts > _SHORT_SUM
    return groups if long_sums else ceil_div(groups, _FINISHING_WARPS), long_sums


def _finishing(name: str, blocks: int, arguments: Sequence[Argument]) -> Launch:
    kernel = Kernel(f"conv_norm/{name}.cu", f"conv_norm_{name}")
    return Launch(kernel, (blocks,), _FINISHING_WARPS * WARP, arguments)


def _launch(
    name: str,
    its: Layout,
    stage: Stage,
    x: Tensor,
    arguments: Sequence[Argument],
    flags: Mapping[str, bool],
    output_dtype: torch.dtype | None = None,
    extra: str = "",
    shared_bytes: int = 0,
) -> Launch:
    """A kernel whose first two arguments are the `Grid` and x."""
    samples, channels, height, width = x.shape
    if not _is_channels_last(x) or samples * height * width >= MAX_PIXELS:
        raise ValueError("fusion::conv_norm takes channels-last images with fewer than 2^31 pixels in all")
    flags = {
        "kStreams": False,
        **flags,
        "kRagged": its.down * stage.window[0] > height or its.across * stage.window[1] > width,
        "kMonotone": stage.is_monotone,
        "kAverages": stage.pools and stage.pool == "mean",
    }
    numbers = {
        **{"kThreads": its.threads, "kBlocksPerSm": its.blocks_per_sm, "kLanes": its.lanes, "kPack": its.pack},
        **{"kAhead": its.ahead, "kWindowHeight": stage.window[0], "kWindowWidth": stage.window[1]},
    }
    activations = {"before": stage.before, "after": stage.after}
    config = [
        f"using Input = {CUDA_TYPES[x.dtype]};",
        f"using Output = {CUDA_TYPES[output_dtype or stage.dtype]};",
        *(f"constexpr int {key} = {value};" for key, value in numbers.items()),
        *(f"constexpr bool {key} = {str(value).lower()};" for key, value in flags.items()),
        *(device_function(key, f) + device_function(f"{key}_vjp", vjp(f)) for key, f in activations.items()),
        extra,
    ]
    images = channels, height, width, *stage.pooled_shape(x)[2:], *_divisor(its.down), *_divisor(its.across)
    grid = *images, its.segment_cells, its.slab_channels, *_divisor(its.slabs), *_divisor(its.parts)
    kernel = Kernel(f"conv_norm/{name}.cu", f"conv_norm_{name}", "\n".join(config))
    return Launch(kernel, (its.blocks,), its.threads, [*grid, x, *arguments], shared_bytes)
