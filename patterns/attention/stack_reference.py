"""Runs a stack with PyTorch's ops, off CUDA. It rounds where the kernels do, and gives float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusion_backend.pattern import vjp

from . import layer_norm
from .stack import Factors, Heads, Saved, Stack, Tensors


def _times(stack: Stack, x: Tensor, weight: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return x.to(stack.factor_dtype).float() @ weight.to(stack.factor_dtype).float()


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _by_head(stack: Stack, heads: Heads, expanded: Tensor, tensors: Tensors) -> list[Tensor]:
    """Views of q, k and v as [batch, heads, tokens, size]."""
    by_weight = expanded.unflatten(0, (-1, stack.tokens)).split(tensors.expanded, -1)
    return [heads.part(by_weight[place.weight], place, 2).transpose(1, 2) for place in heads.places]


def forward(stack: Stack, x: Tensor, tensors: Sequence[Tensors]) -> tuple[Tensor, list[Saved]]:
    """x has a row for each token."""
    saved = []
    for kind, each in zip(stack.all_sublayers, tensors, strict=True):
        given = layer_norm.forward(x, each.gain, each.shift, kind.eps) if kind.norm == "before" else x
        pairs = zip(each.inner, each.inner_biases, strict=True)
        expanded = torch.cat([_plus(_times(stack, given, weight.T), bias) for weight, bias in pairs], 1)
        if isinstance(heads := kind.middle, Heads):
            q, k, v = _by_head(stack, heads, expanded, each)
            mixed = heads.scores.forward(q, k, v, each.operands)[0].transpose(1, 2).flatten(2).flatten(0, 1)
        else:
            (mixed,) = heads(expanded)
        total = x + _plus(_times(stack, mixed, each.outer.T), each.outer_bias)
        norm_input = {"before": x, "after": total}.get(kind.norm)
        saved.append(Saved(given, expanded, norm_input, mixed if kind.heads else None))
        x = layer_norm.forward(total, each.gain, each.shift, kind.eps) if kind.norm == "after" else total
    return x, saved


def backward(
    stack: Stack, grad: Tensor, tensors: Sequence[Tensors], saved: Sequence[Saved]
) -> tuple[Tensor, list[Factors]]:
    factors = []
    for kind, each, kept in reversed(list(zip(stack.all_sublayers, tensors, saved, strict=True))):
        gain_terms = shift_terms = mixed = None
        if kind.norm == "after":
            shift_terms, (grad, gain_terms) = grad, layer_norm.backward(kept.norm_input, each.gain, kind.eps, grad)
        grad_mixed = _times(stack, grad, each.outer)
        if isinstance(heads := kind.middle, Heads):
            q, k, v = _by_head(stack, heads, kept.expanded, each)
            by_head = grad_mixed.view(-1, stack.tokens, heads.number, heads.size).transpose(1, 2)
            grad_expanded = torch.empty_like(kept.expanded, dtype=torch.float32)
            grads = heads.scores.backward(q, k, v, each.operands, by_head, None)
            for part, values in zip(_by_head(stack, heads, grad_expanded, each), grads, strict=False):
                part.copy_(values)
        else:
            grad_expanded, mixed = vjp(heads)(kept.expanded.float(), grad_mixed)
        branch = _times(stack, grad_expanded, torch.cat(list(each.inner)))
        if kind.norm == "before":
            shift_terms, (branch, gain_terms) = (
                branch,
                layer_norm.backward(kept.norm_input, each.gain, kind.eps, branch),
            )
        factors.append(Factors(grad, grad_expanded, gain_terms, shift_terms, mixed))
        grad = grad + branch
    return grad, factors[::-1]
