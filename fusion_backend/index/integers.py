"""The vocabulary for pointwise code that takes or gives integers, where float32 computes the same.

Each such function is an "integer" term, with the detail (function, bound). Only row programs look inside those.
They hold an integer as the nearest float, which is exact if its magnitude has a small bound. One without a bound, such
as an input, may be compared with a small one, clamped, chosen, made a float, or used as an index, and no more.

Other arithmetic is a "long" term, whose detail is one of the `INTEGER_FUNCTIONS`. Only a lookup's index code has those.
"""

import functools
import math
from typing import Any

import torch

from ..expression.functions import FUNCTIONS, is_number, spell
from ..graph import sizes
from .axis_ops import reduced
from .terms import Indexed, Term, Terms
from .vocabulary import Call, Value, as_number, rule, sliced

aten = torch.ops.aten

EXACT = 1 << 24  # float32 has all integers below this
_EXACT_IN_HALF = 256
_EXACT_QUOTIENTS = 1 << 20
_LEAST = -(2.0**63)  # what NaN becomes
_CHOICES = ("where", "maximum", "minimum", "clamp_min", "clamp_max", "abs", "real")
_ARITHMETIC: dict[str, Any] = {"add": sum, "sub": sum, "neg": sum, "mul": math.prod}
_EXACT_IN_DOUBLE = 1 << 53  # in which a constant is held
_FEW_TERMS = 8
_WRAPPING = {"add": "wrapping_add", "sub": "wrapping_sub", "mul": "wrapping_mul"}
_WRAPPING |= {spelled: f"bit_{name}" for name in ("and", "or", "xor") for spelled in (f"__{name}__", f"bitwise_{name}")}
_SHIFTS = {
    spelled: f"shift_{side}"
    for side in ("left", "right")
    for spelled in (f"__{side[0]}shift__", f"bitwise_{side}_shift")
}


class _Inexact(Exception):
    pass


def bound(term: Term) -> float:
    """Of an integer's magnitude."""
    match term.op:
        case "const":
            return abs(float(term.detail))
        case "integer":
            return float(term.detail[1])
        case "slice" | "reshape" | "broadcast_reshape":
            return bound(term.operands[0].term)
        case "stack":
            return max(bound(x.term) for x in term.operands)
        case "argmax" | "argmin" | "count" | "position":
            size = sizes.simplified(math.prod(term.summed or term.sizes))
            return size if isinstance(size, int) else math.inf
    return 1 if term.op == "one_hot" or term.dtype == torch.bool else math.inf


def function_of(term: Term) -> str | None:
    """That of a pointwise term, with integers or without."""
    return term.op if term.op in FUNCTIONS else term.detail[0] if term.op == "integer" else None


def integer(terms: Terms, dtype: torch.dtype, name: str, *operands: Any, most: float = math.inf) -> Indexed:
    """The caller knows that it is exact, and that its magnitude is at `most` that."""
    given = [x.indexed if isinstance(x, Value) else terms.const(x) if is_number(x) else x for x in operands]
    is_boolean = FUNCTIONS[name].boolean
    return terms.pointwise("integer", given, torch.bool if is_boolean else dtype, (name, 1 if is_boolean else most))


@rule("", floats=False, integers=True)
def _pointwise(terms: Terms, call: Call) -> Indexed | None:
    dtype, given = call.result.dtype, {x.meta.dtype for x in call.values()}
    floats = {each for each in (dtype, *given) if each.is_floating_point}
    most = (
        max(bound(x.indexed.term) for x in call.values() if x.meta.dtype == torch.int64) if torch.int64 in given else 0
    )
    if len(floats) > 1 or torch.float64 in floats or (floats - {torch.float32} and most > _EXACT_IN_HALF):
        return None
    if any(isinstance(x, complex | torch.SymInt | torch.SymFloat) for x in call.arguments):
        return None
    in_floats = bool(floats) or any(isinstance(x, float) for x in call.arguments)

    def apply(name: str, *operands: Any) -> Indexed:
        if in_floats:  # to which eager converts the integers too
            return integer(terms, next(iter(floats), torch.float32), name, *operands)
        bounds = [abs(x) if is_number(x) else bound((x.indexed if isinstance(x, Value) else x).term) for x in operands]
        return integer(terms, torch.int64, name, *operands, most=_bound_of(name, bounds))

    try:
        spelled = None if in_floats else _quotient(terms, call)
        spelled = spelled or spell(call.name, list(map(as_number, call.arguments)), dtype == torch.bool, apply)
    except _Inexact:
        spelled = None
    return spelled or (_wrapping(terms, call) if given == {dtype} == {torch.int64} else None)


def _divides(call: Call) -> bool:
    return call.name == "floor_divide" or (call.name == "div" and call.get("rounding_mode") == "floor")


def _quotient(terms: Terms, call: Call) -> Indexed | None:
    """Of a small integer and a positive number."""
    if not _divides(call) or not isinstance(x := call.arguments[0], Value):
        return None
    divisor, most = as_number(call.arguments[1]), bound(x.indexed.term)
    if not (is_number(divisor) and 0 < divisor < _EXACT_QUOTIENTS and most < _EXACT_QUOTIENTS):
        return None
    middle = integer(terms, torch.float32, "add", x, 0.5)  # so that no rounding takes the quotient past an integer
    return integer(terms, torch.int64, "floor", integer(terms, torch.float32, "div", middle, divisor), most=most)


def _wrapping(terms: Terms, call: Call) -> Indexed | None:
    if len(call.arguments) < 2:
        return None
    name, (x, y, *options) = call.name, map(as_number, call.arguments)
    if not all(isinstance(z, Value) or (is_number(z) and abs(z) <= _EXACT_IN_DOUBLE) for z in (x, y)):
        return None
    function, is_positive = None, is_number(y) and y > 0
    if name in _WRAPPING and options in ([], [1]):
        function = _WRAPPING[name]
    elif name in _SHIFTS and is_positive and y < 64:
        function = _SHIFTS[name]
    elif name == "remainder" and is_positive:
        function, y = ("modulo", y) if int(y) & int(y - 1) else ("bit_and", y - 1)
    elif is_positive and _divides(call):
        function = "floor_divide"
    operands = [z.indexed if isinstance(z, Value) else terms.const(z) for z in (x, y)]
    # A result that repeats its values could not be read as an index.
    is_whole = {axis for z in operands for axis in z.axes} == set(sizes.real_dims(call.result.shape))
    if function is None or not is_whole or (is_number(x) and is_number(y)):
        return None
    return terms.pointwise("long", operands, torch.int64, function)


def _bound_of(function: str, bounds: list[float]) -> float:
    if FUNCTIONS[function].boolean and (len(bounds) == 1 or min(bounds) < EXACT):
        return 1
    if function in _CHOICES or function == "clamp":
        return max(bounds[function == "clamp" :])
    if function in ("remainder", "fmod") and max(bounds) < EXACT:
        return bounds[1]
    if function in _ARITHMETIC and (most := _ARITHMETIC[function](bounds)) < EXACT:
        return float(most)
    raise _Inexact


@rule("to _to_copy type_as", floats=False, integers=True)
def _cast(terms: Terms, call: Call) -> Indexed | None:
    x, dtype = call.arguments[0], call.result.dtype
    if x.meta.device != call.result.device:
        return None
    if x.meta.dtype == dtype:
        return x.indexed
    if dtype == torch.bool:
        return integer(terms, dtype, "ne", x, 0)
    if x.meta.dtype == torch.bool or dtype == torch.float32:
        return integer(terms, dtype, "real", x, most=bound(x.indexed.term))
    if x.meta.dtype != torch.float32:
        return None
    whole = integer(terms, dtype, "trunc", integer(terms, dtype, "detach", x))
    return integer(terms, dtype, "where", integer(terms, dtype, "isnan", whole), _LEAST, whole)


@rule("sum", floats=False, integers=True)
def _count(terms: Terms, call: Call) -> Indexed | None:
    """A "count" is the sum of a mask."""
    x, dims = call.arguments[0], call.get("dim")
    if x.meta.dtype == call.result.dtype == torch.int64 and len(dims or ()) == 1 and not call.get("keepdim"):
        return _short_sum(terms, x, x.dim(dims[0]))
    if x.meta.dtype != torch.bool or call.result.dtype != torch.int64:
        return None
    return reduced(terms, call, x, dims or range(x.rank), call.get("keepdim"), "count")


def _short_sum(terms: Terms, x: Value, dim: int) -> Indexed | None:
    """Such as that of coordinates times their strides."""
    length, is_whole = (
        sizes.simplified(x.meta.shape[dim]) if x.rank else 1,
        len(x.indexed.axes) == len(sizes.real_dims(x.meta.shape)),
    )
    if not (isinstance(length, int) and 1 < length <= _FEW_TERMS and is_whole):
        return None
    parts = (sliced(terms, x.indexed, dim, i, 1, 1) for i in range(length))
    total = functools.reduce(lambda a, b: terms.pointwise("long", [a, b], torch.int64, "wrapping_add"), parts)
    return total.relabelled({axis: axis + (axis < dim) for axis in total.axes})


@rule("arange", floats=False, integers=True)
def _position(terms: Terms, call: Call) -> Indexed | None:
    (size,) = call.result.shape
    if call.op is not aten.arange.default or sizes.equal(size, 1):
        return None
    return Indexed(terms.make("position", (), [size], torch.int64, (sizes.symbolic(size), call.result.device)), (-1,))
