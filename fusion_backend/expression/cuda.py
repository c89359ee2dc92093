"""Prints an expression as a CUDA device function."""

import math
import struct

import numpy

from .expression import Expression, Operand
from .functions import FUNCTIONS
from .index_code import INDEX_FUNCTIONS, INTEGER_FUNCTIONS
from .tracing import lowered, without_division


def device_function(name: str, expression: Expression, uniform: int = 0) -> str:
    """Source for `name(Floats<uniform>)(Floats<other inputs>) -> Floats<outputs>`.

    The first call does the work that needs only the first `uniform` inputs, so that a kernel can
    keep it out of a loop. The source needs common/types.cuh. With a sine or a cosine, the second call may
    also be given one of the ways to compute those that are defined there.
    """
    expression = lowered(expression)
    names: dict[Operand, str] = {
        x: f"uniform[{i}]" if i < uniform else f"varying[{i - uniform}]" for i, x in enumerate(expression.inputs)
    }
    varying: set[Operand] = set(expression.inputs[uniform:])

    def printed(operand: Operand) -> str:
        return names[operand] if operand in names else _literal(float(operand))

    outer, inner = [], []
    for i, (called, args) in enumerate(expression.statements):
        function = FUNCTIONS[called]
        assert function.cuda is not None
        names[i] = f"t{i}"
        is_uniform = varying.isdisjoint(args)
        code = function.cuda.format(*map(printed, args), angles="" if is_uniform else ", angles...")
        line = f"const {'bool' if function.boolean else 'float'} t{i} = {code};"
        if is_uniform:
            outer.append(f"  {line}\n")
        else:
            varying.add(i)
            inner.append(f"    {line}\n")
    angles = ", auto&&... angles" * any("angles..." in line for line in inner)
    results = ", ".join(f"float({printed(output)})" for output in expression.outputs)
    return (
        f"__device__ __forceinline__ auto {name}({f'const Floats<{uniform}>& uniform' if uniform else ''}) {{\n"
        f"{''.join(outer)}"
        f"  return [=](const Floats<{len(expression.inputs) - uniform}>& varying{angles}) {{\n"
        f"{''.join(inner)}"
        f"    return Floats<{len(expression.outputs)}>{{{{{results}}}}};\n"
        "  };\n"
        "}\n"
    )


def index_function(name: str, code: Expression) -> str:
    """Source for `name()(inputs...) -> Pick`, for index code that gives a place and a weight.

    Each product is rounded by itself, as in eager, since the last bit may decide a place.
    """
    names: dict[Operand, str] = {x: x for x in code.inputs}
    lines = []
    for i, (called, args) in enumerate(without_division(x, code.inputs) for x in code.statements):
        function, is_integer = INDEX_FUNCTIONS[called], called in INTEGER_FUNCTIONS
        printed = (names.get(x) or (f"({int(float(x))}LL)" if is_integer else _literal(float(x))) for x in args)
        text = "__fmul_rn({0}, {1})" if called == "mul" else str(function.cuda)
        kind, names[i] = "i64" if is_integer else "bool" if function.boolean else "float", f"t{i}"
        lines.append(f"    const {kind} t{i} = {text.format(*printed, angles='')};\n")
    place, weight = (names.get(x) or _literal(float(x)) for x in code.outputs)
    return (
        f"__device__ __forceinline__ auto {name}() {{\n"
        f"  return []({', '.join(f'const auto {x}' for x in code.inputs)}) {{\n"
        f"{''.join(lines)}"
        f"    return Pick{{{place}, float({weight})}};\n"
        "  };\n"
        "}\n"
    )


def _literal(value: float) -> str:
    with numpy.errstate(over="ignore"):
        single = float(numpy.float32(value))
    if math.isfinite(single):
        return f"({single!r}f)"
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', single))[0]:#x}u)"
