"""The launches of the kernels in cuda_kernels/pairs, and what they ask of a multiprocessor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import Config, Gpu, Launch
from fusion_backend.rows.pairs.interaction import Interaction, Piece

from ..common.sizes import FRAGMENT, RESERVED_BYTES, WARP, ceil_div, fragments_in
from ..common.tensors import pack_of
from ..rows.layout import SCHEDULERS
from ..rows.precision import PRECISIONS
from ..rows.work import work_of

_WARPS = 4
# The thread blocks whose registers fit on a multiprocessor, by the fragments along a square's side. The first number is
# for vectors of one fragment, and the second for longer ones.
_BLOCKS = {
    "forward": {1: (6, 5), 2: (4, 3), 3: (2, 2), 4: (2, 2)},
    "backward": {1: (6, 5), 2: (4, 2), 3: (2, 2), 4: (2, 2)},
}
_CELLS = FRAGMENT * (FRAGMENT + 2)  # of a fragment in a `SharedColumns`
_SOURCE_BYTES = 48

# Cycles, set by hand and on the high side: a wait for memory, and a scheduler's for a fragment or for 32 pairs.
_WAIT, _MOVED, _PICKED, _LINKED = 1100.0, 190.0, 20.0, 400.0


class Shape(NamedTuple):
    samples: int
    vectors: int
    size: int
    pairs: int


class Run(NamedTuple):
    """A piece, with its tensors and the numbers of its vectors."""

    piece: Piece
    source: Tensor
    ids: Tensor | None  # the index, if the source is a table
    start: int
    stop: int


def runs_of(interaction: Interaction, sources: Sequence[Tensor], indices: Sequence[Tensor]) -> list[Run]:
    runs, start, rest = [], 0, iter(indices)
    for piece in interaction.pieces:
        source, index = sources[piece.source], next(rest) if piece.is_lookup else None
        runs.append(Run(piece, source, index, start, start := start + (source if index is None else index).shape[1]))
    return runs


def forward(
    gpu: Gpu,
    outputs: Sequence[Tensor],
    sources: Sequence[Tensor],
    indices: Sequence[Tensor],
    picks: Sequence[Tensor],
    text: str,
    keeps: bool,
    notes_rows: bool,
) -> list[Launch]:
    interaction, products = Interaction.parse(text), outputs[0]
    runs, kept = runs_of(interaction, sources, indices), outputs[1] if keeps else None
    shape = Shape(products.shape[0], runs[-1].stop, sources[0].shape[-1], products.shape[1])
    config = Config(Element=sources[0].dtype, Product=products.dtype, Kept=(products if kept is None else kept).dtype)
    config.define(kPack=math.gcd(*map(pack_of, sources)), kKeptPack=math.gcd(4, shape.size))
    config.define(Index="int" if indices and indices[0].dtype == torch.int32 else "i64")
    config.define(kKeeps=keeps, kPlaces=notes_rows)
    for piece, source, index, start, stop in runs:
        for i in range(stop - start):
            if index is None:
                config.add(source[:, i], source.stride(0), None, 0, shape.samples, 0)
            else:
                read = source[: index.numel()]  # for estimates, which count the bytes of each argument
                config.add(read, source.stride(0), index[:, i], index.stride(0), source.shape[0], int(piece.wraps))
    _add_pairs(config, interaction, shape, picks)
    config.add(products, kept, outputs[-1] if notes_rows else None)

    side, depth, precision = fragments_in(shape.vectors), fragments_in(shape.size), PRECISIONS[interaction.precision]
    triangle = side * (side + 1) // 2 * bool(shape.pairs)
    each = side * depth * (_MOVED * (1 + keeps) + precision.cast_cycles) + triangle * _MOVED
    cost = _Cost(start=2 * _WAIT, waits=1 + depth, cycles=each, pairs=triangle * depth)
    listed = _SOURCE_BYTES * shape.vectors + 2 * max(1, shape.pairs)
    return [_launch(gpu, "forward", config, interaction, shape, listed, cost, bool(indices or picks))]


def backward(
    gpu: Gpu, result: Tensor, kept: Tensor, picks: Sequence[Tensor], text: str, grad: Tensor, dtype: str
) -> list[Launch]:
    interaction, shape = Interaction.parse(text), Shape._make((*kept.shape, grad.shape[1]))
    may_repeat = bool(picks) or len(set(interaction.listed or ())) < len(interaction.listed or ())
    config = Config(Element=result.dtype, Product=grad.dtype, Kept=kept.dtype, kMayRepeat=may_repeat)
    config.define(kPack=math.gcd(4, shape.size), kKeptPack=math.gcd(2, shape.size, kept.storage_offset()))
    _add_pairs(config, interaction, shape, picks)
    config.strided(grad, 2)
    config.add(kept, result)

    side, depth, precision = fragments_in(shape.vectors), fragments_in(shape.size), PRECISIONS[interaction.precision]
    columns = min(depth, 2 if side < 4 else 1)  # more would not fit in the registers
    config.define(kColumns=columns)
    turns = ceil_div(depth, columns)
    each = side * depth * (2 * _MOVED + precision.cast_cycles)
    each += 2 * side**2 * turns * (precision.read_cycles + precision.cast_cycles)
    start = 2 * _WAIT + _LINKED * ceil_div(shape.pairs, WARP) * may_repeat
    cost = _Cost(start, waits=1 + turns * ceil_div(side, 2), cycles=each, pairs=2 * side**2 * depth)
    listed = 4 * shape.pairs + 2 * side**2 * _CELLS
    return [_launch(gpu, "backward", config, interaction, shape, listed, cost, bool(picks))]


def _add_pairs(config: Config, interaction: Interaction, shape: Shape, picks: Sequence[Tensor]) -> None:
    """Adds the `Pairs` and the number of samples."""
    config.define(kVectors=shape.vectors, kSize=shape.size, kPairs=shape.pairs, kPairsAreGiven=bool(picks))
    if interaction.listed:  # in global memory, since lanes would take turns at a table of constants
        config.write(f"__device__ const int kListed[] = {{{', '.join(map(str, interaction.listed))}}};")
    config.function("int known_pair(int p)", ["return kListed[p];" if interaction.listed else "return p;"])
    for x in picks or (None, None):
        config.strided(x, 1)
    config.add(shape.samples)


class _Cost(NamedTuple):
    start: float  # the cycles before a thread block's first sample
    # For each sample:
    waits: int  # for memory, one after the other
    cycles: float  # of a scheduler, apart from those for the products and the picks
    pairs: int  # of fragments, that are multiplied


def _launch(
    gpu: Gpu, name: str, config: Config, interaction: Interaction, shape: Shape, listed: int, cost: _Cost, checks: bool
) -> Launch:
    """A thread block has `listed` bytes of shared memory beside its squares, and stays for many samples."""
    side, precision = fragments_in(shape.vectors), PRECISIONS[interaction.precision]
    shared = 4 * _WARPS * side**2 * _CELLS + 8 * ceil_div(listed, 8)
    most = _BLOCKS[name][side][shape.size > FRAGMENT]
    config.define(Precision=precision.type, kWarps=_WARPS, kBlocks=most, kSharedBytes=shared)
    resident = min(most, (gpu.shared_bytes + RESERVED_BYTES) // (shared + RESERVED_BYTES))
    blocks = min(ceil_div(shape.samples, _WARPS), resident * gpu.multiprocessors)

    share, turns = ceil_div(shape.samples, gpu.multiprocessors), ceil_div(shape.samples, max(1, blocks) * _WARPS)
    each = cost.cycles + cost.pairs * precision.product_cycles + _PICKED * ceil_div(shape.pairs, WARP)
    cycles = cost.start + turns * cost.waits * _WAIT + ceil_div(share, SCHEDULERS) * each
    work = work_of(precision, cycles, share * cost.pairs)
    kernel = config.kernel(f"pairs/{name}.cu", f"linear_pairs_{name}")
    return Launch(kernel, (blocks,), _WARPS * WARP, config.arguments, shared, work, checks)
