"""`fusion::linear_bags`: several calls of `embedding_bag` in one launch, and their tables' gradients in four."""

import functools
import json
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Bag, Config, Gpu, Launch, Work, composite_op, kernel_op

from ..common.checks import requirement
from ..common.sizes import batches, ceil_div
from ..common.tensors import needs_grad, or_absent, pack_of
from ..rows.table_sum import NO_PADDING, Use, table_sums

_THREADS = 128
_CALLS, _CALL_WORDS = 30, 16  # in one launch, whose parameters then take under 4 KB
_START_CYCLES, _TERM_CYCLES = 4300.0, 0.6  # for one call, it takes as long as PyTorch's kernel

_Tensors = Sequence[Tensor]
_ARGUMENTS = "Tensor[] tables, Tensor[] places, Tensor[] offsets, Tensor?[] weights, str calls"

_require = requirement("linear_bags")


class _Call(NamedTuple):
    """What a `Bag` has beside its tensors."""

    table: int  # its number
    averages: bool
    padding: int | None

    def padding_in(self, table: Tensor) -> int:
        return NO_PADDING if self.padding is None else self.padding % len(table)


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> tuple[_Call, ...]:
    return tuple(_Call(*x) for x in json.loads(text))


def _kept_counts(places: _Tensors, text: str, trained: Sequence[int]) -> list[int]:
    return [x.shape[0] if call.table in trained else 0 for x, call in zip(places, _parsed(text), strict=True)]


def _empty(
    tables: _Tensors, places: _Tensors, offsets: _Tensors, weights: Any, text: str, trained: Sequence[int]
) -> list[Tensor]:
    calls, first, indices = _parsed(text), tables[0], (*places, *offsets)
    _require(0 < len(calls) == len(places) == len(offsets) == len(weights), "each call needs its tensors")
    _require({x.table for x in calls} == set(range(len(tables))) >= set(trained), "each table needs a call")
    _require(first.dtype in CUDA_TYPES, "the tables must be float32, float16 or bfloat16")
    are_alike = all(x.dim() == 2 and x.shape[1] == first.shape[1] and x.dtype == first.dtype for x in tables)
    _require(are_alike, "the tables must be matrices of one width and dtype")
    _require(all(x.dim() == 1 and x.dtype == places[0].dtype for x in indices), "indices must be vectors of one dtype")
    _require(places[0].dtype in (torch.int32, torch.int64), "indices must be int32 or int64")
    _require(all(x.numel() > 0 for x in (*tables, *offsets)), "there must be rows and bags")
    pairs = zip(places, weights, strict=True)
    _require(all(w is None or (w.shape == x.shape and w.dtype == first.dtype) for x, w in pairs), "weights do not fit")
    count, kept = sum(_kept_counts(places, text, trained)), (torch.int64, torch.int64, torch.float32) if trained else ()
    sums = (first.new_empty(x.shape[0], first.shape[1]) for x in offsets)
    return [*sums, *(first.new_empty(count, dtype=dtype) for dtype in kept)]


@torch.no_grad()
def _reference(
    tables: _Tensors, places: _Tensors, offsets: _Tensors, weights: Any, text: str, trained: Sequence[int]
) -> list[Tensor]:
    sums, kept = [], []
    for call, index, starts, weight in zip(_parsed(text), places, offsets, weights, strict=True):
        table, lengths = tables[call.table], torch.diff(starts, append=starts.new_tensor([len(index)]))
        bags = torch.repeat_interleave(lengths.long(), output_size=len(index))
        counts = index != call.padding_in(table)
        scales = torch.ones_like(index, dtype=torch.float32) if weight is None else weight.float()
        if call.averages:
            scales = scales / torch.bincount(bags[counts], minlength=len(starts)).clamp(min=1)[bags]
        terms = torch.embedding(table, index) * scales[:, None]
        sums.append(terms.new_zeros(len(starts), table.shape[1]).index_add_(0, bags[counts], terms[counts]))
        if call.table in trained:
            kept.append((index, bags.where(counts, -1), scales))
    return [*sums, *map(torch.cat, zip(*kept, strict=True))]


def _plan(
    gpu: Gpu,
    outputs: _Tensors,
    tables: _Tensors,
    places: _Tensors,
    offsets: _Tensors,
    weights: Any,
    text: str,
    trained: Sequence[int],
) -> list[Launch]:
    calls, width = _parsed(text), tables[0].shape[1]
    starts = list(accumulate(_kept_counts(places, text, trained), initial=0))
    size, pack = min(len(calls), _CALLS), math.gcd(*map(pack_of, tables))
    definitions = Config(kThreads=_THREADS, kCalls=size, kWidth=width, kPack=pack, Element=tables[0].dtype)
    definitions.define(Index="int" if places[0].dtype == torch.int32 else "i64")

    def launch(numbers: Sequence[int]) -> Launch:
        config = Config(*or_absent(outputs[len(calls) :], 3))
        for i in numbers:
            call, table = calls[i], tables[calls[i].table]
            config.add(table[: len(places[i])], *table.stride())  # for estimates, which count an argument's bytes
            for vector in (places[i], offsets[i], weights[i]):
                config.strided(vector, 1)
            config.add(outputs[i], len(table), len(places[i]), len(offsets[i]), int(call.averages))
            config.add(call.padding_in(table), starts[i] if call.table in trained else -1)
        config.add(*[0] * _CALL_WORDS * (size - len(numbers)))
        grid = ceil_div(max(len(offsets[i]) for i in numbers) * width // pack, _THREADS), len(numbers)
        kernel = definitions.kernel("rows/bags.cu", "linear_bags")
        work = Work(_START_CYCLES + _TERM_CYCLES * width * sum(len(places[i]) for i in numbers) / gpu.multiprocessors)
        return Launch(kernel, grid, _THREADS, config.arguments, work=work, checks_index=True)

    return list(map(launch, batches(len(calls), size)))


# Gives each call's sums. If any tables are `trained`, three vectors follow, over the places of their calls: the place,
# its bag or -1 for padding, and its share of that.
forward_op = kernel_op(
    f"linear_bags_forward({_ARGUMENTS}, int[] trained) -> Tensor[]", fake=_empty, reference=_reference, plan=_plan
)


class _Bags(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, places: _Tensors, offsets: _Tensors, weights: Any, *tables: Tensor) -> Any:
        ctx.calls, trained = _parsed(text), [i for i, is_needed in enumerate(ctx.needs_input_grad[4:]) if is_needed]
        *sums, kept, bags, scales = forward_op(tables, places, offsets, weights, text, trained)
        ctx.counts, ctx.heights = _kept_counts(places, text, trained), {i: tables[i].shape[0] for i in trained}
        ctx.save_for_backward(kept, bags, scales)
        ctx.mark_non_differentiable(*(y for y, call in zip(sums, ctx.calls, strict=True) if call.table not in trained))
        ctx.set_materialize_grads(False)
        return tuple(sums)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
        kept = zip(*(x.split_with_sizes(ctx.counts) for x in ctx.saved_tensors), strict=True)
        uses = [
            Use(call.table, places[:, None], grad[:, None], picks=bags, scales=scales)
            for call, grad, (places, bags, scales) in zip(ctx.calls, grads, kept, strict=True)
            if grad is not None and call.table in ctx.heights
        ]
        found = {i: total.to(uses[0].rows.dtype) for i, total in table_sums(uses, ctx.heights).items()} if uses else {}
        return None, None, None, None, *map(found.get, range(len(ctx.needs_input_grad) - 4))


def _bags(tables: _Tensors, places: _Tensors, offsets: _Tensors, weights: Any, text: str) -> list[Tensor]:
    if len({x.dtype for x in (*places, *offsets)}) > 1:
        places, offsets = ([x.long() for x in each] for each in (places, offsets))
    if needs_grad(*tables):
        return list(_Bags.apply(text, places, offsets, weights, *tables))
    return list(forward_op(tables, places, offsets, weights, text, []))


linear_bags = composite_op(f"linear_bags({_ARGUMENTS}) -> Tensor[]", _bags)


def rewrite_bags(bags: Sequence[Bag]) -> _Tensors:
    tables = {id(bag.table): bag.table for bag in bags}
    calls = [_Call(list(tables).index(id(bag.table)), bag.averages, bag.padding) for bag in bags]
    _, places, offsets, weights, *_ = zip(*bags, strict=True)
    return list(linear_bags(list(tables.values()), places, offsets, weights, json.dumps(calls, separators=(",", ":"))))
