"""The vocabulary for ops that act along an axis, and for the attention and convolutions that are built of products.

The terms inside one call have no holder. So only a match that takes the whole call can replace it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..expression.functions import ROUNDINGS
from ..graph import sizes
from .dropout import dropped
from .terms import Indexed, Term, Terms
from .vocabulary import Call, Value, apply_function, averaged, reshaped, rule


def real_among(x: Value, dims: Sequence[int]) -> list[int] | None:
    """Those of the dims that are longer than 1, or None if x is only broadcast along one."""
    real = [dim for dim in dims if dim in sizes.real_dims(x.meta.shape)]
    return real if set(real) <= set(x.indexed.axes) else None


def reduced(terms: Terms, call: Call, x: Value, dims: Any, keeps: bool, op: str, detail: Any = None) -> Indexed | None:
    """None unless some of the dims are longer than 1, and x varies along all those."""
    gone = [x.dim(dim) for dim in ([dims] if isinstance(dims, int) else dims)]
    if not (over := real_among(x, gone)):
        return None
    labels = [dim for dim in range(-x.rank, 0) if keeps or dim not in gone]
    total = terms.sum(x.indexed, over, call.result.dtype, op, detail)
    return total.relabelled({dim: i - len(labels) for i, dim in enumerate(labels)})


@rule("softmax _softmax special_softmax _safe_softmax")
def _softmax(terms: Terms, call: Call) -> Indexed | None:
    """The detail says what a row of -inf gives: "plain" for NaN, and "safe" for zeros."""
    x, dim = call.arguments[:2]
    if not isinstance(dim, int) or x.meta.dtype.itemsize > call.result.dtype.itemsize:
        return None
    over, kind = real_among(x, [x.dim(dim)]), "safe" if call.name == "_safe_softmax" else "plain"
    return None if over is None else terms.along("softmax", [x.indexed], over, call.result.dtype, kind)


@rule("layer_norm")
def _layer_norm(terms: Terms, call: Call) -> Indexed | None:
    """The operands are x, the gain and the shift, with the constants 1 and 0 for none. The detail is eps."""
    x, shape, gain, shift, eps = call.arguments[:5]
    if not (over := real_among(x, range(-len(shape), 0))):
        return None
    parameters = [each.indexed if each else terms.const(neutral) for each, neutral in ((gain, 1), (shift, 0))]
    return terms.along("layer_norm", [x.indexed, *parameters], over, call.result.dtype, eps)


@rule("batch_norm")
def _batch_norm(terms: Terms, call: Call) -> Indexed | None:
    """Of a matrix, or of points after a layer, with running statistics. Images are left to sequences."""
    x, gain, shift, mean, variance, training, _, eps = call.arguments[:8]
    if training or not (x.rank == 2 or _is_layer(x.indexed.term)) or not (mean and variance):
        return None
    gain, shift, mean, variance = (y and y.labelled([1 - x.rank]) for y in (gain, shift, mean, variance))
    apply = functools.partial(apply_function, terms, call.result.dtype)
    scale = apply("mul", apply("rsqrt", apply("add", variance, eps)), gain or 1)
    return apply("add", apply("mul", apply("sub", x, mean), scale), shift or 0)


def _is_layer(term: Term) -> bool:
    return term.matrix_product or (term.op == "add" and term.operands[0].term.matrix_product)


@rule("rms_norm")
def _rms_norm(terms: Terms, call: Call) -> Indexed | None:
    """Half precision is computed in float32, and has that one's default eps."""
    x, shape, gain, eps = call.arguments
    if not (over := real_among(x, range(-len(shape), 0))):
        return None
    dtype = torch.promote_types(call.result.dtype, torch.float32)
    apply = functools.partial(apply_function, terms, dtype)
    mean = averaged(terms, terms.sum(apply("mul", x, x), over, dtype), math.prod(shape), dtype)
    y = apply("mul", x, apply("rsqrt", apply("add", mean, torch.finfo(dtype).eps if eps is None else eps)))
    y = apply("mul", y, gain) if gain else y
    return (
        y if dtype == call.result.dtype else apply_function(terms, call.result.dtype, ROUNDINGS[call.result.dtype], y)
    )


def matrix_product(
    terms: Terms, a: Indexed, b: Indexed, label: Hashable, size: sizes.Size, dtype: torch.dtype
) -> Indexed | None:
    product = terms.pointwise("mul", [a, b], dtype)
    if label not in product.axes and not sizes.equal(size, 1):
        return None
    total = terms.sum(product, [label], dtype)
    total.term.matrix_product = True
    return total


def _for_each_head(terms: Terms, x: Value, heads: sizes.Size) -> Indexed | None:
    """Keys or values that groups of heads share, repeated for each."""
    *batch, own, tokens, size = x.meta.shape
    if sizes.equal(own, heads) or sizes.equal(own, 1):
        return x.indexed
    if (group := sizes.quotient(heads, own)) is None:
        return None
    spread = x.indexed.relabelled({dim: dim - (dim < -2) for dim in x.indexed.axes})
    return reshaped(terms, spread, [*batch, own, group, tokens, size], [*batch, heads, tokens, size])


@rule("scaled_dot_product_attention")
def _attention(terms: Terms, call: Call) -> Indexed | None:
    """A "position" counts along its axis."""
    query, key, value, mask, p, causal, scale, grouped = call.arguments
    dtype, (queries, size), keys = call.result.dtype, query.meta.shape[-2:], key.meta.shape[-2]
    k, v = (_for_each_head(terms, x, query.meta.shape[-3]) if grouped else x.indexed for x in (key, value))
    if k is None or v is None or isinstance(scale, torch.SymInt) or sizes.example(size) == 0:
        return None

    def labelled(x: Indexed, *last: str) -> Indexed:
        return x.relabelled({dim: last[dim] if dim >= -2 else dim for dim in x.axes})

    def apply(name: str, *operands: Indexed | float) -> Indexed:
        return apply_function(terms, dtype, name, *operands)

    def position(label: str, count: sizes.Size) -> Indexed:
        if sizes.equal(count, 1):
            return terms.const(0)
        return Indexed(terms.make("position", (), [count], torch.float32, sizes.symbolic(count)), (label,))

    scores = matrix_product(terms, labelled(query.indexed, "i", "d"), labelled(k, "j", "d"), "d", size, dtype)
    if scores is None:
        return None
    if scale is None and isinstance(size := sizes.simplified(size), int):
        scale = 1 / math.sqrt(size)
    elif scale is None:
        scale = apply("rsqrt", terms.size(size))
    elif isinstance(scale, torch.SymFloat):
        scale = terms.size(scale)
    scores = apply("mul", scores, scale)
    if mask:
        bias = labelled(mask.indexed, "i", "j")
        scores = apply("add", scores, apply("where", bias, 0, -math.inf) if mask.meta.dtype == torch.bool else bias)
    if causal:
        scores = apply("where", apply("le", position("j", keys), position("i", queries)), scores, -math.inf)
    over = [] if sizes.equal(keys, 1) else ["j"]
    if not set(over) <= set(scores.axes):
        return None
    weights = terms.along("softmax", [scores], over, dtype, "safe")
    if p:
        shape = dict(zip([*range(-call.rank, -2), "i", "j"], [*call.result.shape[:-1], keys], strict=True))
        weights = dropped(terms, weights, shape, p, dtype)
    mixed = matrix_product(terms, weights, labelled(v, "j", "e"), "j", keys, dtype)
    return mixed and mixed.relabelled({axis: {"i": -2, "e": -1}.get(axis, axis) for axis in mixed.axes})


def patch_convolution(terms: Terms, call: Call) -> Indexed | None:
    """A convolution whose windows tile the image is a product with a reshape of it."""
    x, weight, bias, stride, padding, dilation, groups = call.arguments
    window, patches, dtype = weight.meta.shape[2:], call.result.shape[2:], call.result.dtype
    if x.rank != 4 or groups != 1 or isinstance(padding, str) or any(padding) or set(dilation) != {1}:
        return None
    tiles = sizes.all_equal([n * k for n, k in zip(patches, window, strict=True)], x.meta.shape[2:])
    if sizes.equal(math.prod(patches), 1) or not tiles or not sizes.all_equal([stride[0], stride[-1]], window):
        return None
    if any(real_among(each, range(-4, 0)) is None for each in (x, weight)):
        return None
    shape = [*x.meta.shape[:2], patches[0], window[0], patches[1], window[1]]
    pixels = reshaped(terms, x.indexed, x.meta.shape, shape).relabelled([-4, "c", -2, "y", -1, "x"])
    product = terms.pointwise("mul", [pixels, weight.labelled([-3, "c", "y", "x"])], dtype)
    y = terms.sum(product, ["c", "y", "x"], dtype)
    return apply_function(terms, dtype, "add", y, bias.labelled([-3])) if bias else y
