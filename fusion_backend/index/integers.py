"""The vocabulary for pointwise code that takes or gives integers, where float32 computes the same.

Each such function is an "integer" term, with the detail (function, bound). Only row programs look inside those.
They hold an integer as the nearest float, which is exact if its magnitude has a small bound. One without a bound, such
as an input, may be compared with a small one, clamped, chosen, made a float, or used as an index, and no more.
"""

import math
from typing import Any

import torch

from ..expression.functions import FUNCTIONS, is_number, spell
from ..graph import sizes
from .axis_ops import reduced
from .terms import Indexed, Term, Terms
from .vocabulary import Call, Value, as_number, rule

aten = torch.ops.aten

EXACT = 1 << 24  # float32 has all integers below this
_EXACT_IN_HALF = 256
_LEAST = -(2.0**63)  # what NaN becomes
_CHOICES = ("where", "maximum", "minimum", "clamp_min", "clamp_max", "abs", "real")
_ARITHMETIC: dict[str, Any] = {"add": sum, "sub": sum, "neg": sum, "mul": math.prod}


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
        return spell(call.name, list(map(as_number, call.arguments)), dtype == torch.bool, apply)
    except _Inexact:
        return None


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
    if x.meta.dtype != torch.bool or call.result.dtype != torch.int64:
        return None
    return reduced(terms, call, x, dims or range(x.rank), call.get("keepdim"), "count")


@rule("arange", floats=False, integers=True)
def _position(terms: Terms, call: Call) -> Indexed | None:
    (size,) = call.result.shape
    if call.op is not aten.arange.default or sizes.equal(size, 1):
        return None
    return Indexed(terms.make("position", (), [size], torch.int64, (sizes.symbolic(size), call.result.device)), (-1,))
