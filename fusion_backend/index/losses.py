"""The vocabulary for PyTorch's losses: a term for each element, then a weight, then a sum or a mean."""

import math

from ..graph import sizes
from .terms import Indexed, Terms
from .vocabulary import Call, apply_function, averaged, rule

_NONE, _MEAN = 0, 1  # of ATen's reductions; the third is the sum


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
    if call.name == "huber_loss":
        return apply("huber", x, target, call.get("delta"))
    if call.get("beta"):
        return apply("smooth_l1", x, target, call.get("beta"))
    error = apply("sub", x, target)
    return apply("mul", error, error) if call.name == "mse_loss" else apply("abs", error)


@rule("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _loss(terms: Terms, call: Call) -> Indexed | None:
    x, target, *weights = call.values()
    shape, dtype, reduction = x.meta.shape, call.result.dtype, call.get("reduction")
    # Autograd refuses weights that need a gradient, and has to go on doing so.
    if any(each.meta.requires_grad for each in weights):
        return None
    if [*map(sizes.example, shape)] != [*map(sizes.example, target.meta.shape)]:
        return None
    loss = _element(terms, call)
    if weight := call.get("weight"):
        loss = apply_function(terms, dtype, "mul", loss, weight)
    if reduction == _NONE:
        return loss
    if set(loss.axes) != set(sizes.real_dims(shape)):
        return None
    total = terms.sum(loss, loss.axes, dtype)
    return averaged(terms, total, math.prod(shape), dtype) if reduction == _MEAN else total
