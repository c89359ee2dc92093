"""`fusion::linear_table_sum`: the gradients of tables, with the same bits at each call, as in eager.

Inductor would add them up with atomics on floats, and PyTorch's own kernels sort the places, which takes much longer.
"""

import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Config, Gpu, Launch, Work, kernel_op

from ..common.checks import requirement
from ..common.sizes import WARP, batches, ceil_div, power_of_two
from ..common.tensors import scratch

NO_PADDING = -1

_THREADS, _BLOCKS = 256, 8  # on one multiprocessor
_FEWEST_LANES, _LANE_COLUMNS = 8, 8  # of a row. Fewer would use only a part of each sector that they touch.
_USES = 28  # in one launch, whose parameters then take under 4 KB
_TABLE_WORDS, _USE_WORDS = 3, 17
_CLEARED_BYTES = 16  # at a time
_SUM_BITS = 62
# Cycles on an H200: of a multiprocessor for a place and for a term, and of the wait for an atomic on the same row.
_PLACE_CYCLES, _MEASURE_CYCLES, _ADD_CYCLES, _REPEAT_CYCLES = 8.0, 0.35, 0.95, 16.0

_Tensors = Sequence[Tensor]

_require = requirement("linear_table_sum")


class Use(NamedTuple):
    """What one lookup adds to its table's gradient."""

    table: int
    places: Tensor  # [samples, fields], which may count from the end
    rows: Tensor  # [samples, fields, width]
    padding: int = NO_PADDING  # the place that gets nothing
    picks: Tensor | None = None  # with these two, the rows are `rows[picks] * scales[:, None, None]`,
    scales: Tensor | None = None  # and a pick of -1 adds nothing


def table_sums(uses: Sequence[Use], heights: Mapping[int, int]) -> dict[int, Tensor]:
    """In float32, for each table that has a use. They have one width, and take no more launches than one would."""
    numbers, places, rows, paddings, *optional = zip(*uses, strict=True)
    tables, dtype = list(dict.fromkeys(numbers)), functools.reduce(torch.promote_types, (x.dtype for x in rows))
    arguments = [heights[i] for i in tables], list(map(tables.index, numbers)), places, [x.to(dtype) for x in rows]
    picks, scales = ([x for x in each if x is not None] for each in optional)
    return dict(zip(tables, _op(*arguments, paddings, picks, scales), strict=True))


class _Phase(enum.IntEnum):
    """As in cuda_kernels/rows/table_sum.cu."""

    CLEAR, MEASURE, ADD, FINISH = range(4)


def _uses(*columns: Sequence[Any]) -> list[Use]:
    """From the op's arguments after the heights."""
    given = columns if any(columns[-2:]) else columns[:-2]
    _require(all(given) and len(set(map(len, given))) == 1, "the uses' arguments differ in number")
    return [Use(*each) for each in zip(*given, strict=True)]


def _empty(heights: Sequence[int], *arguments: Any) -> list[Tensor]:
    uses = _uses(*arguments)
    first, width = uses[0].rows, uses[0].rows.shape[-1]
    _require({use.table for use in uses} == set(range(len(heights))), "each table needs a use")
    for _, places, rows, _, picks, scales in uses:
        _require(places.dim() == 2 and places.dtype == torch.int64, "the places must be matrices of int64")
        _require(rows.dtype == first.dtype in CUDA_TYPES, "the rows must have one dtype of floats")
        samples = (places if picks is None else rows).shape[0]
        _require(rows.shape == (samples, places.shape[1], width), "each place needs a row")
        for x, dtype in ((picks, torch.int64), (scales, torch.float32)):
            fits = x is None or (x.shape == places.shape[:1] and x.is_contiguous() and x.dtype == dtype)
            _require(fits, "a pick or a scale does not fit")
    return [first.new_empty(height, width, dtype=torch.float32) for height in heights]


@torch.no_grad()
def _reference(heights: Sequence[int], *arguments: Any) -> list[Tensor]:
    totals = [x.zero_() for x in _empty(heights, *arguments)]
    for table, places, rows, padding, picks, scales in _uses(*arguments):
        places = torch.arange(heights[table], device=places.device)[places]
        counts = places != padding
        if picks is not None and scales is not None:
            rows, counts = rows[picks] * scales[:, None, None], counts & (picks >= 0)[:, None]
        totals[table].index_add_(0, places[counts], rows[counts].float())
    return totals


def _plan(gpu: Gpu, tables: _Tensors, heights: Sequence[int], *arguments: Any) -> list[Launch]:
    uses, width = _uses(*arguments), tables[0].shape[1]
    *first_places, count = accumulate((use.places.numel() for use in uses), initial=0)
    *first_rows, height = accumulate(heights, initial=0)
    _require(count < 1 << 32, "there are too many rows")
    sums = scratch(min(count, height), width, dtype=torch.int64)
    owners = scratch(height, dtype=torch.int32) if count < height else None
    lanes = min(power_of_two(width), max(_FEWEST_LANES, power_of_two(width // _LANE_COLUMNS)), WARP)
    size, picks = min(len(uses), _USES), uses[0].picks is not None
    definitions = Config(kThreads=_THREADS, kLanes=lanes, kUses=size, kWidth=width, kPicks=picks)
    definitions.define(Term=uses[0].rows.dtype)
    kernel = definitions.kernel("rows/table_sum.cu", "linear_table_sum")

    def begin(phase: _Phase, its_sums: Tensor | None, its_owners: Tensor | None) -> Config:
        """A launch is given only the tensors that it touches, since estimates count their bytes."""
        return Config(int(phase), its_sums, its_owners, len(sums), _SUM_BITS - count.bit_length())

    def launch(config: Config, threads: int, group: range, cycles: float = 0.0) -> Launch:
        config.add(*[0] * _USE_WORDS * (size - len(group)))
        grid = ceil_div(threads, _THREADS), len(group)
        return Launch(kernel, grid, _THREADS, config.arguments, work=Work(cycles), checks_index=True)

    def over_tables(phase: _Phase) -> Iterator[Launch]:
        for group in batches(len(tables), size):
            config = begin(phase, None if phase is _Phase.CLEAR and group.start else sums, None)
            for i in group:
                config.add(tables[i], heights[i], first_rows[i], *[0] * (_USE_WORDS - _TABLE_WORDS))
            longest = max(sums.nbytes // len(group), *(tables[i].nbytes for i in group))
            threads = ceil_div(longest, _CLEARED_BYTES) if phase is _Phase.CLEAR else lanes * max(heights)
            yield launch(config, min(threads, gpu.multiprocessors * _BLOCKS * _THREADS), group)

    def over_places(phase: _Phase) -> Iterator[Launch]:
        for group in batches(len(uses), size):
            config = begin(phase, None if phase is _Phase.MEASURE else sums, owners)
            for i in group:
                table, places, rows, padding, *optional = uses[i]
                config.add(tables[table][: places.numel()], heights[table], first_rows[table])
                config.strided(places, 2)
                config.strided(None if phase is _Phase.FINISH else rows, 3)
                config.add(*optional, len(rows), places.shape[1], places.numel(), first_places[i], padding)
            counts = [uses[i].places.numel() for i in group]
            term = {_Phase.MEASURE: _MEASURE_CYCLES, _Phase.ADD: _ADD_CYCLES}.get(phase, 0.0)
            repeats = max(uses[i].places.numel() / max(1, heights[uses[i].table]) for i in group) if term else 0.0
            cycles = max((_PLACE_CYCLES + term * width) * sum(counts) / gpu.multiprocessors, _REPEAT_CYCLES * repeats)
            yield launch(config, lanes * max(counts), group, cycles)

    finishing = (over_tables if owners is None else over_places)(_Phase.FINISH)
    return [*over_tables(_Phase.CLEAR), *over_places(_Phase.MEASURE), *over_places(_Phase.ADD), *finishing]


# After the tables' heights, it takes a list for each field of a `Use`. The last two may be empty.
_op = kernel_op(
    "linear_table_sum(SymInt[] heights, int[] tables, Tensor[] places, Tensor[] rows, int[] paddings, Tensor[] picks, "
    "Tensor[] scales) -> Tensor[]",
    fake=_empty,
    reference=_reference,
    plan=_plan,
)
