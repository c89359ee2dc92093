"""Closes the row IR under differentiation: rules for the ops that only a backward pass has.

A derivative is kept as one program with everything that came before it, so that the next one finds all its paths.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch

from ..expression.chain_rule import chained_vjp
from ..expression.expression import Expression, Operand, constant
from .columns import emit_table
from .derivatives import RULES, Product, Pullback, Rule, differentiable
from .ir import ROWS, Instruction, RowProgram, Value
from .ops import grad_terms, uses
from .residuals import with_residuals


class Total(NamedTuple):
    """A tensor like some value. It is the sum of the `parts`, each of which is first summed to that value's shape."""

    like: Value
    parts: tuple[Value, ...]


class Derivative(NamedTuple):
    """`program` has the inputs and instructions of the one before, and takes the `given` gradients too."""

    program: RowProgram
    given: list[Value]
    gradients: dict[Value, Total]  # of the inputs that get one


def derivative(
    program: RowProgram, tracked: Collection[Value], graded: Sequence[Total], aliases: Mapping[Value, Value]
) -> Derivative:
    """The gradients of the `tracked` inputs. `program` has its residuals, and so has the result.

    `aliases` has inputs that equal some values. They are read in their places, so the next derivative ends there.
    Raises a `NotImplementedError` for an op whose derivative could not be differentiated again.
    """
    pull = _Again(program, differentiable(program, tracked))
    given = [pull.value(like.dtype, like.shape) for like, _ in graded]
    for gradient, total in zip(given, graded, strict=True):
        for y in total.parts:
            fits = y.shape == gradient.shape or pull.op_of(y) == "outer_sum"
            pull.addends[y].append(gradient if fits else pull.cast(gradient, gradient.dtype, y.shape))
    pull.walk(_RULES)

    parts = defaultdict(list)
    for y, x in pull.targets.items():
        parts[x].append(y)
    added = (replace(each, operands=tuple(aliases.get(x, x) for x in each.operands)) for each in pull.instructions)
    inputs, instructions = (*program.inputs, *given), (*program.instructions, *added)
    whole = replace(program, inputs=inputs, instructions=instructions, outputs=tuple(pull.targets))
    return Derivative(with_residuals(whole), given, {x: Total(x, tuple(some)) for x, some in parts.items()})


def inputs_behind(program: RowProgram, values: Collection[Value]) -> set[Value]:
    """Short of a `detach`. Also those that are only compared, since eager gives zeros for a ReLU's curvature."""
    found = set(values)
    for each in reversed(program.instructions):
        if each.op == "map":
            code = each.expression
            reached = {output for output, y in zip(code.outputs, each.results, strict=True) if y in found}
            for i, (function, operands) in reversed(list(enumerate(code.statements))):
                reached.update(operands if i in reached and function != "detach" else ())
            found.update(x for name, x in zip(code.inputs, each.operands, strict=True) if name in reached)
        elif each.result in found and not each.get("detached"):
            found.update(each.operands)
    return found.intersection(program.inputs)


class _Again(Pullback):
    def derivative(self, expression: Expression, live: Sequence[bool]) -> Expression:
        return chained_vjp(expression, live)


def _matmul_grad(pull: Pullback, each: Instruction) -> None:
    (gradient,) = pull.addends[each.result]
    for g, weight, start in grad_terms(each, each.operands):
        before, after = (
            [pull.cast("0.0", gradient.dtype, (ROWS, width))] if width else []
            for width in (start, weight.width - start - gradient.width)
        )
        pull.products[g].append(Product((weight, *before, gradient, *after)))
        if weight in pull.wanted:
            pull.factors[weight, weight.shape] += g, *before, gradient, *after


def _outer_sum(pull: Pullback, each: Instruction) -> None:
    """Its gradient is an input, and so can be a weight."""
    (gradient,) = pull.addends[each.result]
    for g, *pieces in uses(each):
        if pieces:
            pull.products[g].append(Product((gradient, *pieces)))
        else:
            pull.addends[g].append(pull.cast(gradient, g.dtype, g.shape))
        for x, start in zip(pieces, accumulate((x.width for x in pieces), initial=0), strict=False):
            pull.products[x].append(Product((g, gradient), start))


def _broadcast(pull: Pullback, each: Instruction) -> None:
    (x,) = each.operands
    pull.addends[x].append(pull.cast(pull.emit("sum", [pull.added_up(each.result)], torch.float32, x.shape), x.dtype))


def _layer_norm_grad(pull: Pullback, each: Instruction) -> None:
    """It is symmetric in its two gradients, and so is what they give for x."""
    (x, first), (second,), eps = each.operands, pull.addends[each.result], each.get("eps")

    def mapped(write: Callable[..., Operand], *operands: Value) -> Value:
        return pull.emit_map(write, operands, torch.float32, operands[0].shape)

    def normed(op: str, *operands: Value) -> Value:
        return pull.cast(pull.emit(op, [x, *operands], torch.float32, x.shape, eps=eps), torch.float32)

    def mean(a: Value, b: Value) -> Value:
        """That of their product, in each column."""
        total = emit_table(pull, mapped(lambda f, a, b: f("mul", a, b), a, b), [range(x.width)])
        return emit_table(pull, mapped(lambda f, s: f("div", s, constant(x.width)), total), [[0]] * x.width)

    y, of_first, of_second = normed("layer_norm"), normed("layer_norm_grad", first), normed("layer_norm_grad", second)
    pull.addends[first].append(pull.cast(of_second, first.dtype))
    centred = mapped(lambda f, x, mean: f("sub", x, mean), x, mean(x, pull.cast("1.0", torch.float32, x.shape)))
    pairs = y, mean(second, of_first), of_second, mean(first, y), of_first, mean(second, y)

    def write(f: Callable[..., Operand], variance: Operand, *factors: Operand) -> Operand:
        a, b, c = (f("mul", *pair) for pair in zip(factors[::2], factors[1::2], strict=True))
        return f("mul", f("add", f("add", a, b), c), f("neg", f("rsqrt", f("add", variance, constant(eps)))))

    pull.addends[x].append(pull.emit_map(write, [mean(centred, centred), *pairs], x.dtype, x.shape))


def _reduce(pull: Pullback, each: Instruction) -> None:
    if each.get("kind") == "prod":  # its rule leaves zeros out, whose derivatives the next order would need
        raise NotImplementedError("a product along a row has only a first derivative")
    RULES["reduce"](pull, each)


_RULES: dict[str, Rule] = {
    **{op: RULES[op] for op in ("map", "matmul", "layer_norm", "take", "gather", "scatter", "sum")},
    "reduce": _reduce,
    "matmul_grad": _matmul_grad,
    "outer_sum": _outer_sum,
    "broadcast": _broadcast,
    "layer_norm_grad": _layer_norm_grad,
}
