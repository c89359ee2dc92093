"""Runs a stack with PyTorch's ops, off CUDA. It rounds where the kernels do, and gives float32."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from fusion_backend.pattern import noise, vjp

from ..common import layer_norm
from ..common.tensors import DTYPES, times
from . import dropout
from .heads import Heads
from .stack import Factors, Saved, Stack, Sublayer, Tensors


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _by_head(stack: Stack, heads: Heads, expanded: Tensor, tensors: Tensors) -> list[Tensor]:
    """Views of q, k and v as [batch, heads, tokens, size]."""
    x, columns = expanded.unflatten(0, (-1, stack.tokens)), heads.columns(tensors.expanded)
    return [x[..., start:].unfold(2, heads.size, n)[:, :, : heads.number].transpose(1, 2) for start, n in columns]


def _rows(kind: Sublayer, tensors: Tensors) -> list[int] | slice:
    """For each column of the inner layer's output, the row among those of all its weights."""
    if not (kind.heads and kind.heads.shares):
        return slice(None)
    starts = [0, *accumulate(tensors.expanded)]
    return [starts[place.weight] + row for place in kind.heads.places for row in kind.heads.rows(place)]


def _gain(kind: Sublayer, tensors: Tensors) -> Tensor | None:
    return None if tensors.norm_weight is None else tensors.norm_weight.float() + kind.gain_offset


def _normed(kind: Sublayer, tensors: Tensors, x: Tensor) -> Tensor:
    return layer_norm.forward(x, _gain(kind, tensors), tensors.norm_bias, kind.eps, kind.centres)


def _through_norm(kind: Sublayer, tensors: Tensors, saved: Saved, grad: Tensor) -> tuple[Tensor, Tensor]:
    return layer_norm.backward(saved.norm_input, _gain(kind, tensors), kind.eps, grad, kind.centres)


def draw(stack: Stack, sublayer: int, which: int, seed: Tensor, batch: int, columns: int) -> Tensor:
    """The noise for one of a sublayer's `dropouts`, as [batch, heads or 1, tokens, columns]."""
    stream, heads = stack.streams(sublayer)[which], stack.all_sublayers[sublayer].heads
    if heads and which == 0:
        return dropout.weights_noise(seed, stream, batch, heads.number, stack.tokens, stack.tokens)
    return noise(seed, stream, batch * stack.tokens, columns).view(batch, 1, stack.tokens, columns)


def _factors(stack: Stack, sublayer: int, seed: Tensor | None, rows: int, tensors: Tensors) -> list[Tensor | float]:
    """What its `dropouts` multiply with."""
    kind = stack.all_sublayers[sublayer]

    def drawn(which: int, seed: Tensor) -> Tensor:
        numbers = draw(stack, sublayer, which, seed, rows // stack.tokens, tensors.outer.shape[1 - which])
        return numbers if kind.heads and which == 0 else numbers.flatten(0, 2)

    return [dropout.factors(p, seed, partial(drawn, which)) for which, p in enumerate(kind.dropouts)]


def forward(stack: Stack, x: Tensor, tensors: Sequence[Tensors], seed: Tensor | None) -> tuple[Tensor, list[Saved]]:
    """x has a row for each token."""
    saved = []
    for i, (kind, each) in enumerate(zip(stack.all_sublayers, tensors, strict=True)):
        in_middle, at_output = _factors(stack, i, seed, len(x), each)
        given = _normed(kind, each, x) if kind.norm == "before" else x
        pairs = zip(each.inner, each.inner_biases, strict=True)
        expanded = torch.cat([_plus(times(given, weight.T, stack.factor_dtype), bias) for weight, bias in pairs], 1)
        expanded = expanded[:, _rows(kind, each)]
        if isinstance(heads := kind.middle, Heads):
            (q, k, v), (operands, tables) = _by_head(stack, heads, expanded, each), heads.split(each.operands)
            if heads.rotation:
                heads.rotation.apply(q, k, tables, DTYPES[heads.scores.precision])
            mixed = heads.scores.forward(q, k, v, operands, in_middle)[0].transpose(1, 2).flatten(2).flatten(0, 1)
        else:
            mixed = heads(*expanded.chunk(kind.parts, 1))[0] * in_middle
        total = x + _plus(times(mixed, each.outer.T, stack.factor_dtype), each.outer_bias) * at_output
        norm_input = {"before": x, "after": total}.get(kind.norm)
        saved.append(Saved(given, expanded, norm_input, mixed if kind.heads else None))
        x = _normed(kind, each, total) if kind.norm == "after" else total
    return x, saved


def backward(
    stack: Stack, grad: Tensor, tensors: Sequence[Tensors], seed: Tensor | None, saved: Sequence[Saved]
) -> tuple[Tensor, list[Factors]]:
    factors = []
    for i, (kind, each, kept) in reversed(list(enumerate(zip(stack.all_sublayers, tensors, saved, strict=True)))):
        in_middle, at_output = _factors(stack, i, seed, len(grad), each)
        norm_weight_terms = norm_bias_terms = mixed = None
        if kind.norm == "after":
            norm_bias_terms = grad
            grad, norm_weight_terms = _through_norm(kind, each, kept, grad)
        grad_output = grad * at_output
        grad_mixed = times(grad_output, each.outer, stack.factor_dtype)
        if isinstance(heads := kind.middle, Heads):
            (q, k, v), (operands, tables) = _by_head(stack, heads, kept.expanded, each), heads.split(each.operands)
            by_head = grad_mixed.view(-1, stack.tokens, heads.number, heads.size).transpose(1, 2)
            grad_expanded = torch.empty_like(kept.expanded, dtype=torch.float32)
            grads = heads.scores.backward(q, k, v, operands, in_middle, by_head, None)
            if heads.rotation:
                heads.rotation.back.apply(grads[0], grads[1], tables, DTYPES[heads.scores.precision])
            for part, values in zip(_by_head(stack, heads, grad_expanded, each), grads, strict=False):
                part.copy_(values)
        else:
            *parts, mixed = vjp(heads)(*kept.expanded.float().chunk(kind.parts, 1), grad_mixed * in_middle)
            grad_expanded, mixed = torch.cat(parts, 1), mixed * in_middle
        branch = times(grad_expanded, torch.cat(list(each.inner))[_rows(kind, each)], stack.factor_dtype)
        if kind.norm == "before":
            norm_bias_terms = branch
            branch, norm_weight_terms = _through_norm(kind, each, kept, branch)
        factors.append(Factors(grad_output, grad_expanded, norm_weight_terms, norm_bias_terms, mixed))
        grad = grad + branch
    return grad, factors[::-1]
