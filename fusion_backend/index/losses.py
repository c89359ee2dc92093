"""The vocabulary for PyTorch's losses: a term for each element, then a weight, then a sum or a mean."""

import functools
import math
from collections.abc import Sequence

import torch

from ..expression.functions import ROUNDINGS
from ..graph import sizes
from ..graph.trace import MEAN, UNREDUCED
from .composites import distance, without
from .integers import EXACT, integer
from .row_ops import along, picked
from .terms import Indexed, Terms
from .vocabulary import Call, Value, apply_function, averaged, rule

_COSINE_EPS = 1e-12  # that ATen adds to each squared norm


def _element(terms: Terms, call: Call) -> Indexed:
    def apply(name: str, *operands: object) -> Indexed:
        return apply_function(terms, call.result.dtype, name, *operands)

    x, target = call.arguments[:2]
    if call.name == "binary_cross_entropy":
        return apply("bce", x, target)
    if call.name == "binary_cross_entropy_with_logits":
        if (positive := call.get("pos_weight")) is None:
            return apply("bce_with_logits", x, target)
        weight = apply("add", apply("mul", apply("sub", positive, 1), target), 1)
        return apply("sub", apply("mul", apply("sub", 1, target), x), apply("mul", weight, apply("log_sigmoid", x)))
    if call.name == "kl_div" and call.get("log_target"):
        return apply("mul", apply("exp", target), apply("sub", target, x))
    if call.name == "kl_div":
        return apply("sub", apply("xlogy", target, target), apply("mul", target, x))
    if call.name == "poisson_nll_loss" and call.get("log_input"):
        return apply("sub", apply("exp", x), apply("mul", target, x))
    if call.name == "poisson_nll_loss":
        return apply("sub", x, apply("mul", target, apply("log", apply("add", x, call.get("eps")))))
    if call.name == "margin_ranking_loss":
        lead = apply("mul", apply("neg", call.get("target")), apply("sub", x, call.get("input2")))
        return apply("clamp_min", apply("add", lead, call.get("margin")), 0)
    if call.name == "huber_loss":
        return apply("huber", x, target, call.get("delta"))
    if call.get("beta"):
        return apply("smooth_l1", x, target, call.get("beta"))
    error = apply("sub", x, target)
    return apply("mul", error, error) if call.name == "mse_loss" else apply("abs", error)


@rule("poisson_nll_loss margin_ranking_loss")
@rule("mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits")
def _loss(terms: Terms, call: Call) -> Indexed | None:
    x, target, *weights = call.values()
    shape, dtype = x.meta.shape, call.result.dtype
    # Autograd refuses weights that need a gradient, and has to go on doing so.
    if any(each.meta.requires_grad for each in weights) or call.get("full"):
        return None
    if [*map(sizes.example, shape)] != [*map(sizes.example, target.meta.shape)]:
        return None
    loss = _element(terms, call)
    if weight := call.get("weight"):
        loss = apply_function(terms, dtype, "mul", loss, weight)
    return _reduced(terms, call, loss, shape)


def _reduced(terms: Terms, call: Call, loss: Indexed, shape: Sequence[sizes.Size]) -> Indexed | None:
    if (reduction := call.get("reduction")) == UNREDUCED:
        return loss
    if set(loss.axes) != set(sizes.real_dims(shape)):
        return None
    total = terms.sum(loss, loss.axes, dtype := call.result.dtype)
    return averaged(terms, total, math.prod(shape), dtype) if reduction == MEAN else total


def _are_embeddings(tensors: Sequence[Value]) -> bool:
    """Whether they have one shape, and vary along its last dim."""
    return all(-1 in x.indexed.axes and sizes.all_equal(x.meta.shape, tensors[0].meta.shape) for x in tensors)


@rule("triplet_margin_loss")
def _triplet(terms: Terms, call: Call) -> Indexed | None:
    anchor, positive, negative, margin, order, eps, swaps, _ = call.arguments
    if order not in (1, 2) or not _are_embeddings(call.values()):
        return None
    apply = functools.partial(apply_function, terms, dtype := call.result.dtype)
    near, far = (distance(terms, anchor, x, order, eps, dtype) for x in (positive, negative))
    far = apply("minimum", far, distance(terms, positive, negative, order, eps, dtype)) if swaps else far
    loss = apply("clamp_min", apply("sub", apply("add", near, margin), far), 0)
    return _reduced(terms, call, without(loss, -1), anchor.meta.shape[:-1])


@rule("cosine_embedding_loss", integers=True)
def _cosine_embedding(terms: Terms, call: Call) -> Indexed | None:
    a, b, target, margin, _ = call.arguments
    if not _are_embeddings([a, b]) or a.rank != 2 or not sizes.all_equal(target.meta.shape, a.meta.shape[:1]):
        return None
    if not all(x.meta.dtype.is_floating_point for x in (a, b)) or target.meta.dtype == torch.bool:
        return None
    apply = functools.partial(apply_function, terms, dtype := call.result.dtype)
    dot, *squares = (without(terms.sum(apply("mul", x, y), [-1], dtype), -1) for x, y in ((a, b), (a, a), (b, b)))
    cosine = apply("div", dot, apply("sqrt", apply("mul", *(apply("add", x, _COSINE_EPS) for x in squares))))
    same, other = (integer(terms, torch.bool, "eq", target, label) for label in (1, -1))
    pushed = apply("where", other, apply("clamp_min", apply("sub", cosine, margin), 0), 0)
    return _reduced(terms, call, apply("where", same, apply("sub", 1, cosine), pushed), target.meta.shape)


@rule("cross_entropy_loss nll_loss nll_loss_nd", integers=True)
def _classification(terms: Terms, call: Call) -> Indexed | None:
    x, target, weight = call.arguments[:3]
    dtype, classes = torch.promote_types(call.result.dtype, torch.float32), x.dim(min(1, x.rank - 1))
    apply, count = functools.partial(apply_function, terms, dtype), sizes.simplified(x.meta.shape[classes])
    scores = along(terms, "log_softmax", x, classes, dtype) if call.name == "cross_entropy_loss" else x.indexed
    if scores is None or not isinstance(count, int) or set(scores.axes) != set(sizes.real_dims(x.meta.shape)):
        return None
    if (weight and weight.meta.requires_grad) or len(target.indexed.axes) < len(sizes.real_dims(target.meta.shape)):
        return None
    if not isinstance(ignored := call.get("ignore_index"), int) or abs(ignored) >= EXACT:
        return None
    samples, smoothing = [dim for dim in range(-x.rank, 0) if dim != classes], call.get("label_smoothing", 0.0)
    weights = weight.labelled([classes]) if weight else terms.const(1)
    if target.meta.dtype.is_floating_point:
        shares = apply("add", apply("mul", target, 1 - smoothing), smoothing / count)
        loss = apply("neg", terms.sum(apply("mul", apply("mul", scores, shares), weights), [classes], dtype))
        total_weight = terms.count(math.prod(x.meta.shape[dim] for dim in samples))
    else:
        counts = integer(terms, torch.bool, "ne", label := target.labelled(samples), ignored)
        label = integer(terms, torch.int64, "where", counts, label, 0)
        if (score := picked(terms, scores, classes, label)) is None:
            return None
        own = picked(terms, weights, classes, label) or weights
        loss = apply("mul", apply("mul", score, own), smoothing - 1)
        if smoothing:
            spread = terms.sum(apply("mul", scores, weights), [classes], dtype)
            loss = apply("sub", loss, apply("mul", spread, smoothing / count))
        loss, own = (apply("where", counts, each, 0) for each in (loss, own))
        total_weight = terms.sum(own, samples, dtype)
    if call.get("reduction") == UNREDUCED:
        loss = loss.relabelled({dim: i - len(samples) for i, dim in enumerate(samples)})
    else:
        loss = terms.sum(loss, samples, dtype)
        loss = apply("div", loss, total_weight) if call.get("reduction") == MEAN else loss
    return (
        loss
        if dtype == call.result.dtype
        else apply_function(terms, call.result.dtype, ROUNDINGS[call.result.dtype], loss)
    )
