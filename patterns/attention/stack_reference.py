"""Runs a stack with PyTorch's ops, off CUDA. It rounds where the kernels do, and gives float32."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fusion_backend.pattern import noise, vjp

from ..common import layer_norm
from ..common.tensors import times
from . import dropout
from .stack import Factors, Heads, Saved, Stack, Tensors


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _by_head(stack: Stack, heads: Heads, expanded: Tensor, tensors: Tensors) -> list[Tensor]:
    """Views of q, k and v as [batch, heads, tokens, size]."""
    by_weight = expanded.unflatten(0, (-1, stack.tokens)).split(tensors.expanded, -1)
    return [heads.part(by_weight[place.weight], place, 2).transpose(1, 2) for place in heads.places]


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
        given = layer_norm.forward(x, each.norm_weight, each.norm_bias, kind.eps) if kind.norm == "before" else x
        pairs = zip(each.inner, each.inner_biases, strict=True)
        expanded = torch.cat([_plus(times(given, weight.T, stack.factor_dtype), bias) for weight, bias in pairs], 1)
        if isinstance(heads := kind.middle, Heads):
            q, k, v = _by_head(stack, heads, expanded, each)
            mixed = heads.scores.forward(q, k, v, each.operands, in_middle)[0].transpose(1, 2).flatten(2).flatten(0, 1)
        else:
            mixed = heads(*expanded.chunk(kind.parts, 1))[0] * in_middle
        total = x + _plus(times(mixed, each.outer.T, stack.factor_dtype), each.outer_bias) * at_output
        norm_input = {"before": x, "after": total}.get(kind.norm)
        saved.append(Saved(given, expanded, norm_input, mixed if kind.heads else None))
        x = layer_norm.forward(total, each.norm_weight, each.norm_bias, kind.eps) if kind.norm == "after" else total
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
            grad, norm_weight_terms = layer_norm.backward(kept.norm_input, each.norm_weight, kind.eps, grad)
        grad_output = grad * at_output
        grad_mixed = times(grad_output, each.outer, stack.factor_dtype)
        if isinstance(heads := kind.middle, Heads):
            q, k, v = _by_head(stack, heads, kept.expanded, each)
            by_head = grad_mixed.view(-1, stack.tokens, heads.number, heads.size).transpose(1, 2)
            grad_expanded = torch.empty_like(kept.expanded, dtype=torch.float32)
            grads = heads.scores.backward(q, k, v, each.operands, in_middle, by_head, None)
            for part, values in zip(_by_head(stack, heads, grad_expanded, each), grads, strict=False):
                part.copy_(values)
        else:
            *parts, mixed = vjp(heads)(*kept.expanded.float().chunk(kind.parts, 1), grad_mixed * in_middle)
            grad_expanded, mixed = torch.cat(parts, 1), mixed * in_middle
        branch = times(grad_expanded, torch.cat(list(each.inner)), stack.factor_dtype)
        if kind.norm == "before":
            norm_bias_terms = branch
            branch, norm_weight_terms = layer_norm.backward(kept.norm_input, each.norm_weight, kind.eps, branch)
        factors.append(Factors(grad_output, grad_expanded, norm_weight_terms, norm_bias_terms, mixed))
        grad = grad + branch
    return grad, factors[::-1]
