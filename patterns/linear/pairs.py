"""`fusion::linear_pairs`: the pairwise products of each sample's vectors, and the two kernel ops under it.

The arguments are those of a `PairsRewrite`, with the `Interaction` as text.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, composite_op, kernel_op
from fusion_backend.rows.pairs.interaction import MAX_PAIRS, MAX_SIZE, MAX_VECTORS, Interaction

from ..common.checks import requirement
from ..common.tensors import DTYPES, dtype_name, needs_grad, times
from ..rows.table_sum import Use, table_sums
from . import pairs_plan
from .pairs_plan import Run, runs_of

_Tensors = Sequence[Tensor]
_ARGUMENTS = "Tensor[] sources, Tensor[] indices, Tensor[] picks, str interaction"

_require = requirement("linear_pairs")


def _factors(interaction: Interaction) -> torch.dtype:
    """The dtype that they are rounded to, which is also that of the products."""
    return DTYPES.get(interaction.precision, torch.float32)


def _kept_dtype(interaction: Interaction, dtype: torch.dtype) -> torch.dtype:
    return min(dtype, _factors(interaction), key=lambda each: each.itemsize)


def _has_unit_stride(x: Tensor) -> bool:
    return x.stride(-1) == 1 or x.shape[-1] == 1 or x.numel() == 0


def _count_pairs(interaction: Interaction, vectors: int, size: int, picks: _Tensors) -> int:
    """Raises unless the kernels can take these."""
    _require(0 < vectors <= MAX_VECTORS, f"there must be 1 to {MAX_VECTORS} vectors")
    _require(0 < size <= MAX_SIZE, f"their size must be 1 to {MAX_SIZE}")
    if picks:
        fits = len(picks) == 2 and all(x.dtype == torch.int64 and x.shape == picks[0].shape[:1] for x in picks)
        _require(fits and interaction.listed is None, "the pairs must be two vectors of int64 of one length, or listed")
    _require(all(0 <= x < vectors**2 for x in interaction.listed or ()), "a listed pair is out of range")
    count = picks[0].shape[0] if picks else vectors**2 if interaction.listed is None else len(interaction.listed)
    _require(count <= MAX_PAIRS, f"there must be at most {MAX_PAIRS} pairs")
    return count


def _places(interaction: Interaction, vectors: Tensor, picks: _Tensors) -> Tensor:
    """Of the pairs, among all products."""
    count = vectors.shape[1]
    places = torch.arange(count**2, device=vectors.device)
    if picks:
        return places.view(count, count)[tuple(picks)]
    return places if interaction.listed is None else places[list(interaction.listed)]


def _empty_forward(
    sources: _Tensors, indices: _Tensors, picks: _Tensors, text: str, keeps: bool, notes_rows: bool
) -> list[Tensor]:
    interaction = Interaction.parse(text)
    _require({piece.source for piece in interaction.pieces} == set(range(len(sources))), "each source needs a piece")
    _require(sum(piece.is_lookup for piece in interaction.pieces) == len(indices), "each lookup needs an index")
    _require(
        all(x.dim() == 2 and x.dtype == indices[0].dtype for x in indices), "indices must be matrices of one dtype"
    )
    _require(all(x.dtype in (torch.int32, torch.int64) for x in indices), "indices must be int32 or int64")
    _require(all(sources[x.source].dim() == 3 - x.is_lookup for x in interaction.pieces), "a source has other dims")
    first, runs = sources[0], runs_of(interaction, sources, indices)
    samples, *others = ((run.source if run.ids is None else run.ids).shape[0] for run in runs)
    vectors, size = runs[-1].stop, first.shape[-1]
    _require(all(n == samples for n in others), "the pieces differ in their number of samples")
    _require(
        all(x.dtype == first.dtype and x.shape[-1] == size for x in sources), "the sources differ in dtype or size"
    )
    _require(first.dtype in CUDA_TYPES, "the sources must be float32, float16 or bfloat16")
    _require(all(map(_has_unit_stride, sources)), "the values of a vector must lie side by side")
    outputs = [first.new_empty(samples, _count_pairs(interaction, vectors, size, picks), dtype=_factors(interaction))]
    if keeps:
        outputs.append(first.new_empty(samples, vectors, size, dtype=_kept_dtype(interaction, first.dtype)))
    if notes_rows:
        outputs.append(first.new_empty(samples, vectors, dtype=torch.int64))
    return outputs


@torch.no_grad()
def _forward(
    sources: _Tensors, indices: _Tensors, picks: _Tensors, text: str, keeps: bool, notes_rows: bool
) -> list[Tensor]:
    interaction = Interaction.parse(text)

    def vectors_of(run: Run) -> Tensor:
        if run.ids is None:
            return run.source
        return run.source[run.ids] if run.piece.wraps else torch.embedding(run.source, run.ids)

    def places_of(run: Run) -> Tensor:
        if run.ids is None:
            return torch.arange(len(vectors), device=vectors.device)[:, None].expand(-1, run.stop - run.start)
        return run.ids.long() + len(run.source) * (run.ids < 0)

    runs = runs_of(interaction, sources, indices)
    vectors = torch.cat(list(map(vectors_of, runs)), 1)
    products = times(vectors, vectors.mT, _factors(interaction)).flatten(1)[:, _places(interaction, vectors, picks)]
    return [products, *[vectors] * keeps, *([torch.cat(list(map(places_of, runs)), 1)] if notes_rows else [])]


def _empty_backward(vectors: Tensor, picks: _Tensors, text: str, grad: Tensor, dtype: str) -> Tensor:
    _require(vectors.dim() == 3 and vectors.is_contiguous(), "the vectors must have three dims, and be contiguous")
    _require({vectors.dtype, grad.dtype} <= CUDA_TYPES.keys(), "the tensors must be float32, float16 or bfloat16")
    pairs = _count_pairs(Interaction.parse(text), vectors.shape[1], vectors.shape[2], picks)
    _require(pairs > 0 and grad.shape == (vectors.shape[0], pairs), "the gradient has the wrong shape, or no pairs")
    return vectors.new_empty(vectors.shape, dtype=DTYPES[dtype])


@torch.no_grad()
def _backward(vectors: Tensor, picks: _Tensors, text: str, grad: Tensor, dtype: str) -> Tensor:
    interaction, (samples, count, _) = Interaction.parse(text), vectors.shape
    square = grad.new_zeros(samples, count**2, dtype=torch.float32)
    square = square.index_add(1, _places(interaction, vectors, picks), grad.float()).unflatten(1, (count, count))
    return times(square, vectors, _factors(interaction)) + times(square.mT, vectors, _factors(interaction))


# Gives the products. If it `keeps` them, the vectors follow. With `notes_rows`, so does each one's row in its source.
forward_op = kernel_op(
    f"linear_pairs_forward({_ARGUMENTS}, bool keeps, bool notes_rows) -> Tensor[]",
    fake=_empty_forward,
    reference=_forward,
    plan=pairs_plan.forward,
)
# Gives the gradient of the vectors, in that dtype.
backward_op = kernel_op(
    "linear_pairs_backward(Tensor vectors, Tensor[] picks, str interaction, Tensor grad, str dtype) -> Tensor",
    fake=_empty_backward,
    reference=_backward,
    plan=pairs_plan.backward,
)


class _Pairs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, indices: _Tensors, picks: _Tensors, *sources: Tensor) -> Tensor:
        interaction, needed, first = Interaction.parse(text), ctx.needs_input_grad[3:], sources[0]
        runs = [run for run in runs_of(interaction, sources, indices) if needed[run.piece.source]]
        ctx.heights = {run.piece.source: run.source.shape[0] for run in runs if run.piece.is_lookup}
        is_joined = len(interaction.pieces) == 1 and not indices and first.is_contiguous()
        keeps = not is_joined or interaction.only_joins or _kept_dtype(interaction, first.dtype) != first.dtype
        products, *kept = forward_op(sources, indices, picks, text, keeps, bool(ctx.heights))
        vectors = None if interaction.only_joins else kept[0] if keeps else first
        ctx.save_for_backward(vectors, kept[-1] if ctx.heights else None, *picks)
        ctx.text, ctx.dtype, ctx.count = text, first.dtype, len(sources)
        ctx.spans = [(run.piece, slice(run.start, run.stop)) for run in runs]
        return kept[0] if interaction.only_joins else products

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        vectors, places, *picks = ctx.saved_tensors
        if vectors is not None:
            grad = backward_op(vectors, picks, ctx.text, grad, dtype_name(ctx.dtype))
        found = {piece.source: grad[:, span] for piece, span in ctx.spans if not piece.is_lookup}
        if uses := [Use(x.source, places[:, span], grad[:, span], x.padding) for x, span in ctx.spans if x.is_lookup]:
            found |= {i: total.to(grad.dtype) for i, total in table_sums(uses, ctx.heights).items()}
        return None, None, None, *map(found.get, range(ctx.count))


def _pairs(sources: _Tensors, indices: _Tensors, picks: _Tensors, text: str) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in sources))
    sources = [(x if _has_unit_stride(x) else x.contiguous()).to(dtype) for x in sources]
    indices = [x.long() for x in indices] if len({x.dtype for x in indices}) > 1 else indices
    if needs_grad(*sources):
        return _Pairs.apply(text, indices, picks, *sources)
    return forward_op(sources, indices, picks, text, Interaction.parse(text).only_joins, False)[-1]


linear_pairs = composite_op(f"linear_pairs({_ARGUMENTS}) -> Tensor", _pairs)


def rewrite_pairs(interaction: Interaction, sources: _Tensors, indices: _Tensors, picks: _Tensors) -> Tensor:
    return linear_pairs(sources, indices, picks, str(interaction))
