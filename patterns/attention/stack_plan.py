"""Writes the launch of an encoder kernel. cuda_kernels/attention/sublayer.cuh has the structs."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fusion_backend.pattern import Argument, Gpu, Launch, vjp

from ..common.sizes import FRAGMENT, WARP, ceil_div, typical_rows
from ..common.tensors import DTYPES, dtype_of, pack_of
from .heads import Heads, Place
from .source import MAX_PLACES, Source, require
from .stack import Factors, Saved, Stack, Sublayer, Tensors
from .stack_layout import WARPS, choose_layout, tiles, units
from .work import encoder_work

Span = tuple[Tensor, int]  # some tokens, and the number of the first

_NOTHING_SAVED, _NO_FACTORS = Saved(*[None] * 4), Factors(*[None] * 5)


def launch(
    gpu: Gpu,
    stack: Stack,
    dynamic: bool,
    ends: tuple[Sequence[Span], Sequence[Span]],
    tensors: Sequence[Tensors],
    seed: Tensor | None,
    saved: Sequence[Saved],
    factors: Sequence[Factors] = (),
) -> Launch:
    """The `ends` are what the kernel reads and what it writes. With `factors`, it is the backward pass."""
    (batch, _, width), count = ends[1][0][0].shape, len(stack.sublayers)
    typical = ceil_div(typical_rows(batch * stack.tokens), stack.tokens) if dynamic else batch
    mixed = [x.outer.shape[1] for x in tensors[:count]]
    layout = choose_layout(gpu, stack, typical, width, mixed, bool(factors))
    require(batch < MAX_PLACES, "the batch has 2^31 sequences or more")
    require(layout is not None, "this encoder layer does not fit in the GPU's shared memory")
    assert layout is not None

    pack = math.gcd(4, width)
    read = [*(x for x, _ in ends[0]), *(x for each in tensors for x in each[3:6] if x is not None)]
    source = Source(Precision=layout.precision.type, kWidth=width, kTokens=stack.tokens, kPack=pack)
    source.define(kAllPack=all(pack_of(x) == pack and x.stride(-1) == 1 for x in read), kSaves=bool(saved))
    source.define(kRowFragments=layout.row_fragments, kCluster=layout.cluster, kAhead=layout.ahead)
    source.define(kWarps=WARPS, kLayers=stack.layers, kSublayers=count)
    source.macros(CLUSTER=f"__cluster_dims__({layout.cluster}, 1, 1)" if layout.cluster > 1 else "")
    source.add(batch)
    for name, spans in zip(("Source", "Target"), ends, strict=True):
        source.define(**{name: f"Pieces<{', '.join(f'Piece<{Source.type_name(x.dtype)}>' for x, _ in spans)}>"})
        for x, start in spans:
            source.strided(x, 3)
            source.add(start, x.shape[1])

    names, operands = ("Attention", "FeedForward"), [dict[str, str]()] * count
    for layer in range(stack.layers):
        for j in (0, count - 1):
            i = layer * count + j
            kept, left = saved[i] if saved else _NOTHING_SAVED, factors[i] if factors else _NO_FACTORS
            rngs = [word for stream in stack.streams(i) for word in (seed, stream, 0)]
            operands[j] = _add_sublayer(source, stack.sublayers[j], tensors[i], rngs, kept, left)
    for j, kind in enumerate(stack.sublayers):
        with source.struct(names[j]):
            _define_shape(source, stack, kind, tensors[j::count], layout.chunks[j])
            source.define(**operands[j])
    if count == 1:
        source.define(FeedForward=names[0])
    blocks = tiles(stack, batch, layout.row_fragments) * layout.cluster
    name = "encoder_backward" if factors else "encoder_forward"
    work = encoder_work(gpu, stack, layout, blocks, width, mixed, bool(factors))
    return source.launch(name, (blocks,), WARPS * WARP, layout.shared_bytes, work)


def _places(kind: Sublayer, tensors: Tensors) -> Sequence[Place]:
    if kind.heads:
        return kind.heads.places
    mixed, packed = tensors.outer.shape[1], len(tensors.inner) == 1
    return [Place(0, i * mixed, FRAGMENT) if packed else Place(i, 0, FRAGMENT) for i in range(kind.parts)]


def _add_sublayer(
    source: Source, kind: Sublayer, tensors: Tensors, rngs: Sequence[Argument], saved: Saved, factors: Factors
) -> dict[str, str]:
    """Gives the types of its operands and its rotation."""
    operands, tables = kind.heads.split(tensors.operands) if kind.heads else ((), ())
    types = {"Rotation": "Unrotated"}
    if turn := kind.heads and kind.heads.rotation:
        types["Rotation"] = f"Rotated<{turn.pairs}, {turn.step}, {turn.gap}, {source.operands(tables, 2)}>"
    for matrices in (tensors.inner, tensors.inner_biases):
        for place in _places(kind, tensors):
            source.add(None if (x := matrices[place.weight]) is None else x[place.start :])
    source.add(*tensors[2:6])
    types["ScoreOperands"] = source.operands(operands, 2)
    source.add(*rngs)
    source.add(
        saved.norm_input, saved.input, saved.expanded, saved.mixed if kind.heads else factors.mixed, *factors[:4]
    )
    return types


def _weight_type(weights: Sequence[Tensor], unit_pack: int) -> str:
    """For weights as [middle columns, width]. All slots start and end at multiples of `unit_pack`."""
    (row_stride, column_stride), width = weights[0].stride(), weights[0].shape[1]
    multiples = (width, row_stride) if column_stride == 1 else (unit_pack, column_stride) if row_stride == 1 else (1,)
    pack = math.gcd(4, *multiples, *(x.storage_offset() for x in weights))
    return f"Weight<{Source.type_name(weights[0].dtype)}, {width}, {row_stride}, {column_stride}, {pack}>"


def _define_by_part(source: Source, name: str, values: Sequence[int]) -> None:
    choices = "".join(f"part == {i} ? {value} : " for i, value in enumerate(values[:-1]))
    source.function(f"static int {name}(int part)", [f"return {choices}{values[-1]};"])


def _define_shape(source: Source, stack: Stack, kind: Sublayer, layers: Sequence[Tensors], chunk: int) -> None:
    """The members of a sublayer's struct in config.h."""
    first, mixed, heads = layers[0], layers[0].outer.shape[1], kind.heads
    (count, size), places, starts = units(kind, mixed), _places(kind, first), [0, *accumulate(first.expanded)]
    pack = math.gcd(4, mixed, size, *starts, *(n for place in places for n in place[1:]))
    biases = [x for each in layers for x in each.inner_biases if x is not None]
    scores = kind.middle.scores if isinstance(kind.middle, Heads) else None
    function = kind.middle.scores.function if isinstance(kind.middle, Heads) else kind.middle
    source.define(
        Factor=stack.factor_dtype,
        Stream=DTYPES[stack.dtype],
        Inner=_weight_type([x for each in layers for x in each.inner], pack),
        Outer=_weight_type([each.outer.T for each in layers], pack),
        InnerBias=biases[0].dtype if biases else torch.float32,
        OuterBias=dtype_of(first.outer_bias),
        NormWeight=dtype_of(first.norm_weight),
        NormBias=dtype_of(first.norm_bias),
        CoreInput=DTYPES[scores.precision] if scores else torch.float32,
        CorePrecision=scores.factors.type if scores else "Precision",
        kSoftmax=scores.softmax_constant if scores else "Softmax::kPlain",
        kNorm=f"NormAt::k{kind.norm.title()}",
        kCentres=kind.centres,
        kEps=float(kind.eps),
        kGainOffset=float(kind.gain_offset),
        kMiddleDropout=float(kind.dropouts[0]),
        kOutputDropout=float(kind.dropouts[1]),
        kParts=len(places),
        kUnits=count,
        kShares=bool(heads and heads.shares),
        kSize=size,
        kChunk=chunk,
        kExpanded=len(places) * mixed,
        kMixed=mixed,
        kSlotPack=pack,
        kBiasPack=math.gcd(pack, *(x.storage_offset() for x in biases)),
        function=function,
        derivative=vjp(function),
    )
    columns = heads.columns(first.expanded) if heads else [(i * mixed, FRAGMENT) for i in range(kind.parts)]
    _define_by_part(source, "unit_stride", [stride for _, stride in columns])
    _define_by_part(source, "first_column", [start for start, _ in columns])
    if heads and heads.shares:
        source.define(kGroup=heads.group)
        _define_by_part(source, "group_stride", [place.stride for place in places])
        _define_by_part(source, "head_step", [place.step for place in places])
    if heads and heads.rotation:
        source.define(rotation=heads.rotation.function, rotation_back=heads.rotation.back.function)
