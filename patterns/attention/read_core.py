"""Reads softmax(score(q k^T)) v. The score is any pointwise expression of the product, masks and positions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import Element, Expression, Noise, Reading, Root, atoms, extent, size_hint

from ..common.checks import Refusal
from ..common.tensors import dtype_name
from .core import attention, draw
from .parts import CASTS, Axes, check_count, check_dtypes, either_way, given, noise_view, same, within, without
from .scores import FIXED_INPUTS, MAX_OPERANDS, MAX_SIZE, MAX_TOKENS, Scores

_MAX_STEPS = 64  # of the score's expression
_UNREADABLE = "its scores are made in a way for which there is no CUDA code"


class Core(NamedTuple):
    q: Element
    k: Element
    v: Element
    operands: Sequence[Element]
    weights: Element
    queries: Axes
    keys: Axes
    size: Axes
    values: Axes
    scores: Scores
    noise: Element | None  # of the weights' dropout


def read_core(y: Element, device: torch.device) -> Core | None:
    product = y.product(device)
    if product is None:
        if y.call == "scaled_dot_product_attention" and not y.function:
            raise Refusal(f"{y} has dropout that must be eager's, or a scale that is not a plain number")
        return None
    for weights, v in (product[:2], product[1::-1]):
        whole = dropout.x if (dropout := weights.dropout()) else weights
        if not dropout and weights.call == "dropout" and weights.follows("softmax"):
            raise Refusal(f"{weights} has to draw eager's numbers")
        if dropout and whole.function in CASTS and dtype_name(whole.dtype) == product.precision:
            (whole,) = whole.operands
        if any(x.softmax() and same(x.axes, whole.axes) and within(product.summed, x.axes) for x in whole.operands):
            raise Refusal(f"{whole} changes the weights between the softmax and the product")
        if softmax := whole.softmax():
            if not same(softmax.over, product.summed):
                raise Refusal(f"{whole} does not run over the keys")
            if found := _read_scores(softmax.x, product.summed, v, device):
                core = _core(weights, softmax.x, softmax.kind, product.summed, v, product.precision, *found)
                if dropout is None:
                    return core
                return core._replace(scores=core.scores._replace(dropout=dropout.probability), noise=dropout.noise)
    return None


def _read_scores(
    scores: Element, keys: Axes, v: Element, device: torch.device
) -> tuple[Element, Element, Element, Axes, str] | None:
    """The product in the scores, its q and k, what it sums over, and its precision."""
    queue = [scores]
    for x in queue:
        if product := x.product(device):
            for q, k in (product[:2], product[1::-1]):
                summed = within(product.summed, q.axes) and within(product.summed, k.axes)
                if summed and within(keys, k.axes) and within(keys, v.axes) and same(without(q.axes, keys), q.axes):
                    return x, q, k, product.summed, product.precision
        elif len(queue) < _MAX_STEPS:
            queue += x.operands
    return None


def _unscaled(x: Element, precision: str) -> tuple[Element, float]:
    """x as another of the model's tensors times a number, unless the cast of that one could overflow."""
    if precision == "float16" and x.dtype != torch.float16:
        return x, 1.0
    choices = [*either_way(x, "mul"), *either_way(x, "div")[:1]]
    for rest, factor in choices:
        if (number := factor.number()) and rest.stored and rest.dtype.is_floating_point:
            inner, scale = _unscaled(rest, precision)
            return inner, scale * number if x.function == "mul" else scale / number
    return x, 1.0


def _leaves(x: Element, product: Element, known: dict[Element, list[Element] | None]) -> list[Element] | None:
    """The positions and tensors that the pointwise code for x starts from, apart from the product."""
    if x not in known:
        known[x] = None
        if x == product or x.number() is not None:
            known[x] = []
        elif x.position() is not None:
            known[x] = [x]
        elif x.dtype != torch.float64:
            is_computed = len(known) < _MAX_STEPS and not x.must_be_read(product)
            inner = [_leaves(each, product, known) for each in x.operands] if is_computed else []
            if inner and all(each is not None for each in inner):
                known[x] = list(dict.fromkeys(leaf for each in inner for leaf in each or ()))
            elif x.stored:
                known[x] = [x]
    return known[x]


def _core(
    weights: Element,
    scores: Element,
    softmax: str,
    keys: Axes,
    v: Element,
    outer_precision: str,
    product: Element,
    q: Element,
    k: Element,
    size: Axes,
    precision: str,
) -> Core:
    own = [group for group in product.groups if same(without(group, k.axes, v.axes), group)]
    values = without(v.axes, scores.axes)
    for name, axes in (("keys", keys), *(("queries", group) for group in own)):
        if extent(axes) > MAX_TOKENS:
            raise Refusal(f"it has {size_hint(extent(axes))} {name}, above the limit of {MAX_TOKENS}")
    for axes in (size, values):
        if extent(axes) > MAX_SIZE:
            raise Refusal(f"a head has size {size_hint(extent(axes))}, above the limit of {MAX_SIZE}")

    check_dtypes(x.dtype for x in (q, k, v, scores, weights))
    leaves = _leaves(scores, product, {})
    if leaves is None:
        raise Refusal(_UNREADABLE)
    positions = {x.position(): x for x in leaves if x.position() is not None}
    operands = [x for x in leaves if x.position() is None]
    queries = max(own, key=lambda group: (atoms(group) in positions, size_hint(extent(group))), default=())
    if not positions.keys() <= {atoms(queries), atoms(keys)}:
        raise Refusal("only some of its causal mask is used")
    if len(operands) > MAX_OPERANDS:
        raise Refusal(f"its scores read more than {MAX_OPERANDS} other tensors")
    inputs = [product, positions.get(atoms(queries)), positions.get(atoms(keys)), *operands]
    names = [*FIXED_INPUTS, *(f"a{i}" for i in range(len(operands)))]
    function = scores.expression(dict(zip(names, inputs, strict=True)))
    (q, q_scale), (k, k_scale) = _unscaled(q, precision), _unscaled(k, precision)
    if not function.reads(names[0]) or not all(x.stored for x in (q, k, v)):
        raise Refusal(_UNREADABLE)
    if q_scale * k_scale != 1:
        listed = ", ".join(names[1:])
        scaling = f"({names[0]}, {listed}) t0 = mul({names[0]}, {q_scale * k_scale!r}); return t0, {listed}"
        function = Expression.parse(scaling).then(function)

    check_dtypes(x.dtype for x in operands)
    if torch.bool in (q.dtype, k.dtype, v.dtype):
        raise Refusal("it multiplies by a mask")
    precision = precision if precision == outer_precision != "tf32" else "float32"
    return Core(q, k, v, operands, weights, queries, keys, size, values, Scores(softmax, precision, function), None)


def readings(root: Root) -> Iterator[Reading]:
    """Without the weights as a second output, and then with them."""
    core = read_core(root.element, root.device)
    if core is None or not within(root.axes, root.element.axes):
        return
    batch = [[axis] for axis in without(root.axes, core.queries, core.values)] or [[]]
    check_count(atoms(*batch), "heads in all")
    own = (core.q, core.queries, core.size), (core.k, core.keys, core.size), (core.v, core.keys, core.values)
    varying = [axis for x in (core.q, core.k, core.v, *core.operands) for axis in x.axes]
    if not within(atoms(*batch), varying) or not all(within(atoms(*dims), x.axes) for x, *dims in own):
        raise Refusal("its inputs only repeat along the batch or the tokens, as after `expand`")
    groups = [*batch, core.queries, core.values]
    inputs = given(
        [
            core.q.view(*batch, core.queries, core.size),
            core.k.view(*batch, core.keys, core.size),
            core.v.view(*batch, core.keys, core.values),
            *(x.view(*batch, core.queries, core.keys) for x in core.operands),
        ]
    )
    in_memory = atoms(root.axes)
    order = sorted(range(len(groups)), key=lambda i: min(map(in_memory.index, atoms(groups[i])), default=-1))
    function, text = core.scores.function, str(core.scores)
    passes = [function.differentiates(name) for name in (*FIXED_INPUTS[:1] * 2, *core.scores.operands)]

    queries, keys, size = (extent(axes) for axes in (core.queries, core.keys, core.size))
    summary = f"{queries} x {keys} tokens, {extent(atoms(*batch))} heads in all of size {size}"
    weights = core.weights.view(*batch, core.queries, core.keys)
    noise = [Noise(noise_view(core.noise, *batch, core.queries, core.keys), draw)] if core.noise else []
    whole = weights and weights.stored and weights.is_whole and same(core.weights.axes, atoms(*groups[:-1], core.keys))
    for others in ([], given([weights]))[: 1 + bool(whole)]:
        dtypes = " ".join(map(dtype_name, (root.dtype, *(view.dtype for view in others))))

        def rewrite(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor, dtypes: str = dtypes) -> Sequence[Tensor]:
            operands, seed = rest[: len(core.operands)], rest[len(core.operands) :]
            tensors = [x if passed else x.detach() for x, passed in zip((q, k, *operands), passes, strict=True)]
            return attention(*tensors[:2], v, tensors[2:], text, order, dtypes, *seed)

        yield Reading(summary, inputs, groups, rewrite, others, noise=noise)
