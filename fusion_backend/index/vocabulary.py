"""How ATen's ops are said in terms. A tensor's axes are labelled by their dims, counted from the end."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch

from ..expression.functions import FUNCTIONS, ROUNDINGS, is_number, spell
from ..graph import sizes
from ..graph.trace import TensorMeta
from ..torch_private import OpOverload, schema, tree_leaves
from .terms import Indexed, Terms

_DTYPES = {torch.float64, torch.float32, *ROUNDINGS, torch.bool}  # and constants may be integers
_SCALINGS = ("mul", "div", "scaled_dot_product_attention")  # which may take a float that sizes decide
_MATRIX_PRODUCTS = "addmm addmv baddbmm bmm einsum inner linalg_matmul linear matmul mm mv tensordot"


@dataclass(frozen=True)
class Value:
    indexed: Indexed
    meta: TensorMeta

    @property
    def rank(self) -> int:
        return len(self.meta.shape)

    def dim(self, dim: int) -> int:
        return dim if dim < 0 else dim - max(self.rank, 1)

    def labelled(self, labels: Sequence[Hashable]) -> Indexed:
        """`labels` has one entry for each of the tensor's dims."""
        return self.indexed.relabelled(labels)


@dataclass(frozen=True)
class Call:
    op: OpOverload
    arguments: list[Any]  # all of the op's, with a `Value` for each tensor
    result: TensorMeta
    earlier_pieces: Sequence[TensorMeta] | None  # if the result is one piece of a split

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    @property
    def rank(self) -> int:
        return len(self.result.shape)

    def values(self) -> list[Value]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Value)]

    def get(self, name: str, default: Any = None) -> Any:
        named = zip(schema(self.op).arguments, self.arguments, strict=True)
        return next((value for declared, value in named if declared.name == name), default)


_Rule = Callable[[Terms, Call], Indexed | None]
_RULES: dict[str, _Rule] = {}
_INTEGER_RULES: dict[str, _Rule] = {}  # for calls that take or give int64. That of pointwise ops is named "".


def translate(terms: Terms, call: Call) -> Indexed | None:
    """The term for the call's result, or None if there is no way to say it."""
    its_rule = _RULES.get(call.name, pointwise)
    if any(isinstance(x, torch.SymFloat) for x in tree_leaves(call.arguments)) and call.name not in _SCALINGS:
        return None
    dtypes = {call.result.dtype, *(x.meta.dtype for x in call.values() if x.indexed.term.op != "const")}
    if its_rule is _fill or dtypes <= _DTYPES:
        return its_rule(terms, call)
    return _INTEGER_RULES.get(call.name, _INTEGER_RULES[""])(terms, call) if dtypes - _DTYPES == {torch.int64} else None


def has_rule(name: str) -> bool:
    return name in _RULES or name in _INTEGER_RULES


def rule(names: str, floats: bool = True, integers: bool = False) -> Callable[[_Rule], _Rule]:
    """For calls without integers, with them, or both."""

    def register(function: _Rule) -> _Rule:
        for rules in compress((_RULES, _INTEGER_RULES), (floats, integers)):
            rules.update(dict.fromkeys(names.split(" "), function))
        return function

    return register


def as_number(x: Any) -> Any:
    """A tensor that is filled with one number becomes that number. All else stays."""
    return float(x.indexed.term.detail) if isinstance(x, Value) and x.indexed.term.op == "const" else x


def _is_constant(x: Indexed, value: float) -> bool:
    return x.term.op == "const" and float(x.term.detail) == value


def apply_function(terms: Terms, dtype: torch.dtype, name: str, *operands: Any) -> Indexed:
    given = [x.indexed if isinstance(x, Value) else terms.const(x) if is_number(x) else x for x in operands]
    for side, neutral in ((0, {"add": 0, "mul": 1}), (1, {"add": 0, "sub": 0, "mul": 1, "div": 1})):
        if name in neutral and _is_constant(given[side], neutral[name]) and given[1 - side].term.dtype != torch.bool:
            return given[1 - side]
    return terms.pointwise(name, given, torch.bool if FUNCTIONS[name].boolean else dtype)


# ---- Pointwise ops and constants


def pointwise(terms: Terms, call: Call) -> Indexed | None:
    dtype = call.result.dtype
    # A size may scale a tensor of one number, as the batch size does a loss.
    counts = call.name in _SCALINGS and dtype.is_floating_point and not sizes.real_dims(call.result.shape)
    if any(isinstance(x, complex) or (isinstance(x, torch.SymInt) and not counts) for x in call.arguments):
        return None
    arguments = [
        Value(terms.size(x), call.result) if isinstance(x, torch.SymFloat | torch.SymInt) else as_number(x)
        for x in call.arguments
    ]
    spelled = spell(call.name, arguments, dtype == torch.bool, functools.partial(apply_function, terms, dtype))
    if spelled is None and torch.Tag.pointwise in call.op.tags:
        return terms.pointwise("unknown", [value.indexed for value in call.values()], dtype, terms.node)
    return spelled


@rule("prelu")
def _prelu(terms: Terms, call: Call) -> Indexed | None:
    """The slopes run along the second dim."""
    x, slopes = call.arguments
    return apply_function(terms, call.result.dtype, "prelu", x, slopes.indexed.relabelled({-1: 1 - x.rank}))


@rule("zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full scalar_tensor")
def _fill(terms: Terms, call: Call) -> Indexed | None:
    value = 0 if "zeros" in call.name else 1 if "ones" in call.name else call.get("fill_value", call.get("s"))
    dtype = call.result.dtype
    if dtype in (torch.int32, torch.int64):
        # Arithmetic first casts an integer tensor to the other's dtype. These are exact in all of ours.
        return terms.const(value) if isinstance(value, int) and abs(value) <= 256 else None
    if not is_number(value) or dtype not in _DTYPES or dtype == torch.bool:
        return None
    if torch.finfo(dtype).max < abs(value) < math.inf:
        return None
    rounding = ROUNDINGS.get(dtype) if value not in (0, 1) else None
    return apply_function(terms, dtype, rounding, value) if rounding else terms.const(value)


@rule("to _to_copy type_as")
def _cast(terms: Terms, call: Call) -> Indexed | None:
    x, target = call.arguments[0], call.result.dtype
    if x.indexed.term.op == "const" and target in (x.meta.dtype, torch.float32):
        return x.indexed
    if x.meta.device != call.result.device:
        return None
    if x.meta.dtype == torch.bool:
        return x.indexed if target == torch.bool else apply_function(terms, target, "real", x)
    if target == x.meta.dtype or (target == torch.float32 and x.meta.dtype in ROUNDINGS):
        return x.indexed
    return apply_function(terms, target, ROUNDINGS[target], x) if target in ROUNDINGS else None


# ---- Views


@rule("alias broadcast_to clone contiguous expand expand_as positive", integers=True)
def _same(terms: Terms, call: Call) -> Indexed | None:
    return call.arguments[0].indexed


@rule("permute numpy_T t mT matrix_H mH adjoint transpose swapaxes swapdims movedim moveaxis", integers=True)
def _permute(terms: Terms, call: Call) -> Indexed | None:
    x, *arguments = call.arguments
    order = list(range(-x.rank, 0))
    if call.name in ("numpy_T", "t") or x.rank < 2:
        order.reverse()
    elif call.name == "permute":
        order = [x.dim(dim) for dim in arguments[0]]
    elif call.name.startswith("move"):
        if not is_number(arguments[0]):
            return None
        order.insert(x.dim(arguments[1]) + x.rank, order.pop(arguments[0]))
    else:
        a, b = arguments or (-2, -1)
        order[a], order[b] = order[b], order[a]
    return x.indexed.relabelled({dim: i - x.rank for i, dim in enumerate(order)})


@rule("view view_as _unsafe_view reshape reshape_as flatten unflatten ravel squeeze unsqueeze", integers=True)
def _reshape(terms: Terms, call: Call) -> Indexed | None:
    x = call.arguments[0]
    return reshaped(terms, x.indexed, x.meta.shape, call.result.shape) if x.meta.dtype == call.result.dtype else None


def reshaped(terms: Terms, x: Indexed, given: Sequence[sizes.Size], shape: Sequence[sizes.Size]) -> Indexed:
    """A "broadcast_reshape" has an operand that lacks some axes. The sizes of all of them stand as its summed ones."""
    old, new = sizes.real_dims(given), sizes.real_dims(shape)
    source, target = [given[dim] for dim in old], [shape[dim] for dim in new]
    if sizes.all_equal(source, target) or not x.axes:
        return x.relabelled(dict(zip(old, new, strict=False)))
    base = x.relabelled({dim: i for i, dim in enumerate(old)})
    detail = tuple(map(sizes.symbolic, target))
    if len(x.axes) != len(old):
        both = detail, tuple(map(sizes.symbolic, source))
        return Indexed(terms.make("broadcast_reshape", [base], target, base.term.dtype, both, source), new)
    if base.term.op == "reshape" and base.axes == tuple(range(len(old))):
        base = base.term.operands[0]
        if sizes.all_equal([size for _, size in sorted(zip(base.axes, base.term.sizes, strict=True))], target):
            return base.relabelled(new)
    return Indexed(terms.make("reshape", [base], target, base.term.dtype, detail), new)


@rule("select slice narrow chunk split split_with_sizes tensor_split unbind", integers=True)
def _slice(terms: Terms, call: Call) -> Indexed | None:
    """A "slice" has the detail (axis, start, step, length). It lacks that axis if the length is 1."""
    x = call.arguments[0]
    dim, drops = x.dim(call.get("dim")), call.rank < x.rank
    length, whole = 1 if drops else call.result.shape[dim], x.meta.shape[dim]
    start, step = call.get("index", call.get("start")) or 0, call.get("step", 1)
    if call.earlier_pieces is not None:
        start = sum(1 if drops else piece.shape[dim] for piece in call.earlier_pieces)
    kept = {other: other + 1 if drops and other < dim else other for other in range(-x.rank, 0)}
    if dim not in x.indexed.axes or sizes.equal(length, whole):
        return x.indexed.relabelled(kept)
    if not all(isinstance(number, int) for number in (start, step, length)):
        return None
    return sliced(terms, x.indexed, dim, start, step, length).relabelled(kept)


def sliced(terms: Terms, x: Indexed, dim: int, start: int, step: sizes.Size, length: sizes.Size) -> Indexed:
    term, axes = x
    axis = axes.index(dim)
    remaining = [i for i in range(len(axes)) if i != axis or length != 1]
    shape = [length if i == axis else term.sizes[i] for i in remaining]
    operand = Indexed(term, tuple(range(len(axes))))
    piece = terms.make("slice", [operand], shape, term.dtype, (axis, start, step, length))
    return Indexed(piece, tuple(axes[i] for i in remaining))


def diagonal(terms: Terms, x: Value, first: int, second: int) -> Indexed | None:
    """That of a square. It runs along the last dim, in place of the two."""
    size, others = sizes.simplified(x.meta.shape[first]), [d for d in range(-x.rank, 0) if d not in (first, second)]
    is_square = isinstance(size, int) and sizes.equal(size, x.meta.shape[second])
    if not is_square or not {first, second} <= set(x.indexed.axes):
        return None
    outer = [x.meta.shape[dim] for dim in others]
    moved = x.indexed.relabelled({dim: i - x.rank for i, dim in enumerate([*others, first, second])})
    return sliced(terms, reshaped(terms, moved, [*outer, size, size], [*outer, size * size]), -1, 0, size + 1, size)


@rule("stack", floats=False, integers=True)
@rule("stack cat concat concatenate hstack vstack row_stack dstack column_stack")
def _join(terms: Terms, call: Call) -> Indexed | None:
    """Pieces of one dtype that all have length 1 make a "stack", and others a "cat"."""
    pieces, dtype, dims = call.arguments[0], call.result.dtype, list(range(-call.rank, 0))
    dim = dims[call.get("dim", {"hstack": min(1, call.rank - 1), "column_stack": 1, "dstack": 2}.get(call.name, 0))]
    operands, lengths = [], []
    for piece in pieces:
        if piece.rank == call.rank:
            operands.append(piece.indexed)
            lengths.append(piece.meta.shape[dim])
        elif piece.rank == call.rank - 1 and call.name.endswith("stack"):
            operands.append(piece.labelled([other for other in dims if other != dim]))
            lengths.append(1)
        else:
            return None
    if all(piece.meta.dtype == dtype for piece in pieces):
        if len(pieces) == 1:
            return operands[0]
        if all(sizes.equal(length, 1) for length in lengths):
            return terms.stack(operands, dim, dtype)
    if any(sizes.equal(length, 0) for length in lengths) or not all(x.term.dtype.is_floating_point for x in operands):
        return None
    return terms.cat(operands, dim, lengths, dtype)


# ---- Sums and products


def _sum(terms: Terms, x: Indexed, over: Sequence[Hashable], dtype: torch.dtype) -> Indexed:
    if x.term.op == "stack" and x.axes[0] in over:
        x = functools.reduce(functools.partial(apply_function, terms, dtype, "add"), x.operands())
    return terms.sum(x, over, dtype)


def _contract(
    terms: Terms, call: Call, factors: Sequence[tuple[Value, Sequence[Hashable]]], result: Sequence[Hashable]
) -> Indexed | None:
    """The product of the factors, summed over the labels that `result` lacks. Labels are given for each dim."""
    dtype = call.result.dtype
    if dtype == torch.bool or any(len(set(labels)) != len(labels) for _, labels in factors):
        return None
    product = functools.reduce(
        lambda a, b: terms.pointwise("mul", [a, b], dtype), (x.labelled(labels) for x, labels in factors)
    )
    summed = {labels[dim] for x, labels in factors for dim in sizes.real_dims(x.meta.shape)} - set(result)
    if not summed <= set(product.axes):  # a sum along a broadcast axis is a multiplication by its size
        return None
    total = _sum(terms, product, list(summed), dtype)
    if len(factors) == 2 and call.name in _MATRIX_PRODUCTS.split() and any(x.rank > 1 for x, _ in factors):
        total.term.matrix_product |= any(label not in result for label in factors[0][1])
    return total.relabelled({label: i - len(result) for i, label in enumerate(result)})


@rule("sum mean norm linalg_norm linalg_vector_norm frobenius_norm")
def _reduce(terms: Terms, call: Call) -> Indexed | None:
    x, dims, dtype = call.arguments[0], call.get("dim"), call.result.dtype
    if x.meta.dtype.itemsize > dtype.itemsize or x.meta.dtype == torch.bool:
        return None
    labels = list(range(-x.rank, 0))
    reduced = [x.dim(dim) for dim in dims] if dims and x.rank else labels
    result = [(dim, "kept") if dim in reduced else dim for dim in labels if call.get("keepdim") or dim not in reduced]
    if "norm" in call.name:
        order = call.get("ord", call.get("p"))
        if order == 1 and len(reduced) == 1:
            return _contract(
                terms, call, [(replace(x, indexed=apply_function(terms, dtype, "abs", x)), labels)], result
            )
        spectral = call.name == "linalg_norm" and order == 2 and len(reduced) > 1
        squares = (
            _contract(terms, call, [(x, labels)] * 2, result) if order in (None, 2, "fro") and not spectral else None
        )
        return squares and apply_function(terms, dtype, "norm_root", squares)
    # Along a dim that x is only broadcast along, a sum is a multiple, and a mean is x.
    repeated = [dim for dim in reduced if dim not in x.indexed.axes and x.indexed.term.op != "const"]
    repeats = math.prod(x.meta.shape[dim] for dim in repeated)
    shape = tuple(1 if dim in repeated else x.meta.shape[dim] for dim in labels)
    total = _contract(terms, call, [(replace(x, meta=replace(x.meta, shape=shape)), labels)], result)
    if total is None or sizes.equal(repeats, 0):
        return None
    if call.name == "sum":
        return apply_function(terms, dtype, "mul", total, terms.count(repeats))
    return averaged(terms, total, math.prod(shape[dim] for dim in reduced), dtype)


def averaged(terms: Terms, total: Indexed, count: sizes.Size, dtype: torch.dtype) -> Indexed:
    return apply_function(terms, dtype, "div", total, terms.count(count))


def _batch(rank: int) -> list[Hashable]:
    return list(range(-rank, 0))


def _product(terms: Terms, call: Call, kind: str, a: Value, b: Value) -> Indexed | None:
    left: list[Hashable]
    right: list[Hashable]
    if kind in ("outer", "ger", "addr"):
        left, right, result = ["i"], ["j"], ["i", "j"]
    elif kind in ("linear", "inner"):
        if not (a.rank and b.rank):
            return None
        left, right = [*(("a", i) for i in range(a.rank - 1)), "k"], [*(("b", i) for i in range(b.rank - 1)), "k"]
        result = left[:-1] + right[:-1]  # type: ignore[assignment]
    else:
        left = [*_batch(a.rank - 2), "i", "k"] if a.rank > 1 else ["k"]
        right = [*_batch(b.rank - 2), "k", "j"] if b.rank > 1 else ["k"]
        result = [*_batch(max(a.rank, b.rank) - 2), *"i"[: a.rank > 1], *"j"[: b.rank > 1]]  # type: ignore[list-item]
    return _contract(terms, call, [(a, left), (b, right)], result)


@rule("matmul linalg_matmul mm bmm mv dot vdot inner outer ger linear")
def _matmul(terms: Terms, call: Call) -> Indexed | None:
    if call.op.__name__.endswith(".dtype"):
        return None
    product, bias = _product(terms, call, call.name, *call.arguments[:2]), call.get("bias")
    return product and (apply_function(terms, call.result.dtype, "add", product, bias) if bias else product)


@rule("addmm addmv baddbmm addr")
def _addmm(terms: Terms, call: Call) -> Indexed | None:
    base, a, b = call.arguments[:3]
    beta, alpha, apply = (
        call.get("beta"),
        call.get("alpha"),
        functools.partial(apply_function, terms, call.result.dtype),
    )
    # With beta 0, the addend's NaNs are ignored, and yet it gets a gradient of zeros.
    if not (is_number(alpha) and is_number(beta) and alpha) or (beta == 0 and base.meta.requires_grad):
        return None
    product = _product(terms, call, call.name, a, b)
    if beta == 0:
        return product and apply("mul", product, alpha)
    return product and apply("add", apply("mul", base, beta), apply("mul", product, alpha))


@rule("linalg_vecdot")
def _vecdot(terms: Terms, call: Call) -> Indexed | None:
    a, b, dim = call.arguments
    labels = _batch(max(a.rank, b.rank))
    return _contract(terms, call, [(a, _batch(a.rank)), (b, _batch(b.rank))], [x for x in labels if x != labels[dim]])


@rule("tensordot")
def _tensordot(terms: Terms, call: Call) -> Indexed | None:
    a, b, dims_a, dims_b = call.arguments
    left: list[Hashable] = [("a", i) for i in range(a.rank)]
    right: list[Hashable] = [("b", i) for i in range(b.rank)]
    for i, j in zip(dims_a, dims_b, strict=True):
        right[j] = left[i]
    result = [x for x in left if x not in right] + [x for x in right if x not in left]
    return _contract(terms, call, [(a, left), (b, right)], result)


@rule("einsum")
def _einsum(terms: Terms, call: Call) -> Indexed | None:
    equation, operands = call.arguments[0].replace(" ", ""), call.arguments[1]
    inputs, arrow, output = equation.partition("->")
    if not arrow:
        once = sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        output = "..." + "".join(once)

    def labels(subscripts: str, rank: int) -> list[Hashable]:
        before, _, after = subscripts.partition("...")
        return [*before, *_batch(rank - len(before) - len(after)), *after]

    factors = [(x, labels(subscripts, x.rank)) for x, subscripts in zip(operands, inputs.split(","), strict=True)]
    x, own = factors[0]
    if x.rank > 1 and own[-1] == own[-2] and (along := diagonal(terms, x, -2, -1)):
        factors[0] = Value(along, replace(x.meta, shape=x.meta.shape[:-1])), own[:-1]
    return _contract(terms, call, factors, labels(output, call.rank))
