"""Prints an expression as a CUDA device function."""

import math
import struct

import numpy

from .expression import Expression, Operand
from .functions import FUNCTIONS
from .tracing import lowered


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
        return names[operand] if operand in names else literal(float(operand))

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


def literal(value: float) -> str:
    with numpy.errstate(over="ignore"):
        single = float(numpy.float32(value))
    if math.isfinite(single):
        return f"({single!r}f)"
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', single))[0]:#x}u)"
