"""Derivatives of expressions that can be differentiated again.

`tracing.vjp` records a whole backward pass, in which nothing says where the model had a `detach`, and in which each
function is decomposed. Here the model's statements stay as they are, and only each one's own derivative is recorded.
"""

from collections.abc import Sequence

from .expression import Builder, Expression, Operand
from .functions import FUNCTIONS
from .tracing import vjp

# PyTorch's formulas for these choose between two values, of which the other may be infinite and would give NaN. They
# take the operand, the gradient, and the function's constants.
_SLOPES = {
    "elu": "t0 = lt(x, 0.0); t1 = where(t0, x, 0.0); t2 = mul(t1, {2}); t3 = exp(t2); t4 = mul({0}, {2}); "
    "t5 = mul(t3, t4); t6 = le(x, 0.0); t7 = where(t6, t5, 1.0); t8 = mul(t7, {1}); t9 = mul(g, t8); return t9",
    "softplus": "t0 = mul(x, {0}); t1 = gt(t0, {1}); t2 = sigmoid(t0); t3 = where(t1, 1.0, t2); t4 = mul(g, t3); "
    "return t4",
    "mish": "t0 = softplus(x, 1.0, 20.0); t1 = tanh(t0); t2 = mul(t1, t1); t3 = sub(1.0, t2); t4 = sigmoid(x); "
    "t5 = mul(x, t4); t6 = mul(t5, t3); t7 = add(t1, t6); t8 = mul(g, t7); return t8",
    "log_sigmoid": "t0 = neg(x); t1 = sigmoid(t0); t2 = mul(g, t1); return t2",  # PyTorch's has an `abs`
}


def chained_vjp(expression: Expression, live: Sequence[bool]) -> Expression:
    """Gives what `tracing.vjp` does. Only the `live` outputs pass their gradients on."""
    builder, names = Builder(), [f"grad_{i}" for i in range(len(expression.outputs))]
    values: dict[Operand, Operand] = {name: name for name in expression.inputs}
    for i, (function, operands) in enumerate(expression.statements):
        values[i] = builder.call(function, *(values.get(x, x) for x in operands))
    gradients: dict[Operand, Operand] = {}

    def add(x: Operand, gradient: Operand) -> None:
        if x in values and gradient != "0.0":
            gradients[x] = builder.call("add", gradients[x], gradient) if x in gradients else gradient

    for output, name, is_live in zip(expression.outputs, names, live, strict=True):
        add(output, name if is_live else "0.0")
    for i, (function, operands) in reversed(list(enumerate(expression.statements))):
        if i in gradients and function != "detach" and not FUNCTIONS[function].boolean:
            given = [values.get(x, x) for x in operands]
            varying = [x in values for x in operands]
            for x, gradient in zip(
                operands, _pulled(builder, function, given, varying, values[i], gradients[i]), strict=False
            ):
                add(x, gradient)
    outputs = [*(gradients.get(x, "0.0") for x in expression.inputs), *(values.get(x, x) for x in expression.outputs)]
    return builder.finish([*expression.inputs, *names], outputs)


def _pulled(
    builder: Builder,
    function: str,
    operands: Sequence[Operand],
    varying: Sequence[bool],
    result: Operand,
    gradient: Operand,
) -> list[Operand]:
    """The gradients of one statement's operands. Where they need its result, they read that."""
    if function in _SLOPES:
        slope = Expression.parse(f"(x, g) {_SLOPES[function].format(*operands[1:])}")
        return builder.inline(slope, [operands[0], gradient])
    names = tuple(f"a{i}" for i in range(len(operands)))
    arguments = tuple(name if varies else x for name, x, varies in zip(names, operands, varying, strict=True))
    derivative = vjp(Expression(names, ((function, arguments),), (0,)))
    bound: dict[Operand, Operand] = dict(zip(derivative.inputs, [*operands, gradient], strict=True))
    for i, (called, its) in enumerate(derivative.statements):
        bound[i] = result if i == derivative.outputs[-1] else builder.call(called, *(bound.get(x, x) for x in its))
    return [bound.get(x, x) for x in derivative.outputs[:-1]]
