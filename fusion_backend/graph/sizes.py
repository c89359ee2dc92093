"""Questions about sizes that may be symbolic, answered without adding guards unless they say so."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch

from .. import torch_private as private

Size = int | torch.SymInt

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {  # by the names of sympy's classes
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Pow": lambda base, exponent: math.prod([base] * exponent),
}

WIDEST = 256  # of the rows that a region works along
LONGEST_BAG = 64  # of the looked-up rows that a region sums
FEWEST_TURNS = 4  # of a loop


def symbolic(size: Size | torch.SymFloat) -> sympy.Expr:
    return private.expression(size) if isinstance(size, torch.SymInt | torch.SymFloat) else sympy.Integer(size)


def equal(a: Size, b: Size) -> bool:
    """Whether the sizes are equal on every call."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return bool(sympy.expand(symbolic(a) - symbolic(b)) == 0)


def span(shape: Sequence[Any], strides: Sequence[Any]) -> int:
    """The places in memory from a tensor's first element to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def all_equal(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def simplified(size: Size) -> Size:
    """An int, if guards have left the size only one value."""
    expression = symbolic(size)
    return int(expression) if expression.is_number else size


def symbols(shape: Iterable[Size]) -> set[sympy.Symbol]:
    return {symbol for size in shape if not isinstance(size, int) for symbol in symbolic(size).free_symbols}


def is_dynamic(size: Size) -> bool:
    """Whether it may differ in a later call."""
    return bool(symbols([size]))


def is_arithmetic(size: Size) -> bool:
    """Whether `rebuilt` can compute it."""
    parts = sympy.preorder_traversal(symbolic(size))
    return all(x.is_Symbol or x.is_Integer or (x.is_integer and type(x).__name__ in _ARITHMETIC) for x in parts)


def rebuilt(size: Size, known: Iterable[torch.SymInt]) -> Size:
    """The size, computed again from the known symbols, two operands at a time."""
    by_symbol = {symbolic(x): x for x in known}

    def value(x: sympy.Expr) -> Any:
        if x.is_Atom:
            return int(x) if x.is_Integer else by_symbol[x]
        return functools.reduce(_ARITHMETIC[type(x).__name__], map(value, x.args))

    return value(symbolic(size)) if is_arithmetic(size) and symbols([size]) <= by_symbol.keys() else size


def is_derived(number: object) -> bool:
    """Whether this is a symbolic float that only sizes decide, such as the root of one."""
    known = isinstance(number, torch.SymFloat) and private.hint(number) is not None
    return known and all(symbol.is_integer for symbol in symbolic(number).free_symbols)  # type: ignore[arg-type]


def example(size: Size) -> int | None:
    """The size on the call being compiled, or None if it depends on data."""
    hint = private.hint(size) if isinstance(size, torch.SymInt) else size
    return None if hint is None else int(hint)


def size_hint(size: Size) -> int:
    """A matched tensor's size on the call being compiled. Unlike `int(size)`, this adds no guard."""
    hint = example(size)
    assert hint is not None  # sizes that depend on data are never matched
    return hint


def size_with(values: Mapping[sympy.Symbol, int], size: Size) -> int:
    """The size on a call where those symbols have those values, and all others are as they are now."""
    if isinstance(size, int):
        return size
    known = {symbol: sympy.Integer(value) for symbol, value in values.items()}
    return int(symbolic(size).xreplace({**private.hints(size), **known}))


def real_dims(shape: Sequence[Size]) -> tuple[int, ...]:
    """The dims whose size is not 1, counted from the end, so that broadcasting keeps their numbers."""
    return tuple(dim for dim in range(-len(shape), 0) if not equal(shape[dim], 1))


def at_most(a: Size, b: Size) -> bool:
    """Whether a <= b on every call."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return bool(sympy.expand(symbolic(b) - symbolic(a)).is_nonnegative)


def stays_below(size: Size, limit: int) -> bool:
    """Adds a guard, unless that would clash with a range that the user has declared."""
    has_range = isinstance(size, torch.SymInt) and any(map(private.marked_symbols(size).get, symbols([size])))
    return bool((size_hint(size) if has_range else size) < limit)


def quotient(a: Size, b: Size) -> Size | None:
    """a / b, if that is a whole number on every call."""
    whole = simplified(a // b)
    return whole if equal(whole * b, a) else None
