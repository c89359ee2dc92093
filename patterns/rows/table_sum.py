"""`fusion::linear_table_sum`: a table's gradient, with the same bits at each call, as in eager.

Inductor would add it up with atomics on floats, and PyTorch's own kernels sort the places, which takes much longer.
"""

import enum
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Config, Gpu, Launch, kernel_op

from ..common.checks import requirement
from ..common.sizes import ceil_div
from ..common.tensors import scratch

NO_PADDING = -1

_THREADS, _ROUNDS = 256, 4
_USES = 32  # in one launch, whose parameters then take under 4 KB
_USE_WORDS = 14
_CLEARED_BYTES = 16  # at a time
_SUM_BITS = 62

_Tensors = Sequence[Tensor]

_require = requirement("linear_table_sum")


class _Phase(enum.IntEnum):
    """As in cuda_kernels/rows/table_sum.cu."""

    CLEAR, MEASURE, ADD, FINISH = range(4)


def _empty(
    places: _Tensors, rows: _Tensors, paddings: Sequence[int], height: int, picks: _Tensors, scales: _Tensors
) -> Tensor:
    _require(0 < len(places) == len(rows) == len(paddings), "each use needs its places, its rows and its padding")
    _require(len(picks) == len(scales) in (0, len(places)), "all uses or none have picks and scales")
    _require(all(x.dim() == 2 and x.dtype == torch.int64 for x in places), "the places must be matrices of int64")
    width, dtype = rows[0].shape[-1], rows[0].dtype
    for x, y in zip(places, rows, strict=True):
        _require(y.shape == ((y if picks else x).shape[0], x.shape[1], width), "each place needs a row")
    for x, pick, scale in zip(places, picks, scales, strict=False):
        fits = all(y.shape == x.shape[:1] and y.is_contiguous() for y in (pick, scale))
        _require(fits and (pick.dtype, scale.dtype) == (torch.int64, torch.float32), "a pick or a scale does not fit")
    _require(dtype in CUDA_TYPES and all(x.dtype == dtype for x in rows), "the rows must have one dtype of floats")
    return rows[0].new_empty(height, width, dtype=torch.float32)


@torch.no_grad()
def _reference(
    places: _Tensors, rows: _Tensors, paddings: Sequence[int], height: int, picks: _Tensors, scales: _Tensors
) -> Tensor:
    total = rows[0].new_zeros(height, rows[0].shape[-1], dtype=torch.float32)
    for i, (index, terms, padding) in enumerate(zip(places, rows, paddings, strict=True)):
        index = torch.arange(height, device=index.device)[index]
        terms = terms.index_select(0, picks[i]) * scales[i][:, None, None] if picks else terms.float()
        total.index_add_(0, index[index != padding], terms[index != padding])
    return total


def _plan(
    gpu: Gpu,
    table: Tensor,
    places: _Tensors,
    rows: _Tensors,
    paddings: Sequence[int],
    height: int,
    picks: _Tensors,
    scales: _Tensors,
) -> list[Launch]:
    *firsts, count = accumulate((x.numel() for x in places), initial=0)
    width, size = table.shape[1], min(len(places), _USES)
    sums = scratch(min(count, height), width, dtype=torch.int64)
    owners = scratch(height, dtype=torch.int32) if count < height else None
    _require(owners is None or count < 1 << 32, "there are too many rows")
    definitions = Config(kThreads=_THREADS, kRounds=_ROUNDS, kUses=size, kWidth=width, kPicks=bool(picks))
    definitions.define(Term=rows[0].dtype)
    kernel = definitions.kernel("rows/table_sum.cu", "linear_table_sum")

    def launch(phase: _Phase, elements: int, uses: Sequence[int] = ()) -> Launch:
        """It is given only the tensors that it touches, since estimates count their bytes."""
        config = Config(int(phase), table, None if phase is _Phase.MEASURE else sums, owners if uses else None)
        config.add(height, len(sums), _SUM_BITS - count.bit_length())
        for i in uses:
            config.strided(places[i], 2)
            config.strided(None if phase is _Phase.FINISH else rows[i], 3)
            config.add(*((picks[i], scales[i]) if picks else (None, None)))
            config.add(len(rows[i]), places[i].shape[1], places[i].numel(), firsts[i], paddings[i])
        config.add(*[0] * _USE_WORDS * (size - len(uses)))
        grid = ceil_div(elements, _ROUNDS * _THREADS), max(1, len(uses))
        return Launch(kernel, grid, _THREADS, config.arguments, checks_index=True)

    def over_uses(phase: _Phase) -> list[Launch]:
        groups = (range(len(places))[first : first + size] for first in range(0, len(places), size))
        return [launch(phase, width * max(places[i].numel() for i in uses), uses) for uses in groups]

    clearing = launch(_Phase.CLEAR, ceil_div(max(table.nbytes, sums.nbytes), _CLEARED_BYTES))
    finishing = [launch(_Phase.FINISH, table.numel())] if owners is None else over_uses(_Phase.FINISH)
    return [clearing, *over_uses(_Phase.MEASURE), *over_uses(_Phase.ADD), *finishing]


# Each use of the table has places, [samples, fields], which may count from the end, and their rows, [samples, fields,
# width]. Those at its padding are left out. With picks and scales, the rows are `rows[picks] * scales[:, None, None]`.
# Gives the sums, [height, width], in float32.
table_sum = kernel_op(
    "linear_table_sum(Tensor[] places, Tensor[] rows, int[] paddings, SymInt height, Tensor[] picks, Tensor[] scales)"
    " -> Tensor",
    fake=_empty,
    reference=_reference,
    plan=_plan,
)
