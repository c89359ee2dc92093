"""Reverse mode for row programs: a rule for each op, and one walk. A backward pass is a row program too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ..expression.expression import Expression, Operand
from ..expression.tracing import vjp as expression_vjp
from .across import scattered
from .columns import Runs, Table, emit_table, transposed
from .ir import Emitter, Instruction, MapBuilder, RowProgram, Shape, Value
from .ops import LAZY, SOURCES, TRANSIENT
from .residuals import inner_dtype


class Backward(NamedTuple):
    """`program` takes gradients for the outputs at the places in `graded`, and then the values in `saved`.

    It gives a gradient for each of the `targets`. An input that is there twice gets their sum. Like one of autograd's,
    a gradient may still have to be summed to the input's shape.
    """

    program: RowProgram
    graded: list[int]
    saved: list[Value]
    targets: list[Value]


def differentiable(program: RowProgram, inputs: Iterable[Value]) -> set[Value]:
    """The values whose gradients reach some of these inputs."""
    found = set(inputs)
    for each in program.instructions:
        found.update(y for y in each.results if not found.isdisjoint(_passes_to(each, y)))
    return found


def differentiated(program: RowProgram, outputs: Iterable[Value]) -> set[Value]:
    """The values that the gradients of these outputs reach."""
    found = set(outputs)
    for each in reversed(program.instructions):
        found.update([x for y in each.results if y in found for x in _passes_to(each, y)])
    return found


def _passes_to(each: Instruction, result: Value) -> Sequence[Value]:
    if each.op in ("fold", "moments") or each.get("detached"):
        return ()
    if each.op != "map":
        return each.operands[:1] if each.op in (*LAZY, "lookup") else each.operands
    code = each.expression if len(each.results) == 1 else each.expression.output(each.results.index(result))
    return [x for name, x in zip(code.inputs, each.operands, strict=True) if code.differentiates(name)]


def vjp(
    forward: RowProgram,
    tracked: Collection[Value],
    graded: Sequence[int],
    available: Sequence[Value],
    column_major: Collection[Value] = (),
) -> Backward:
    """The gradients of the `tracked` inputs, given those of the outputs at the places in `graded`.

    `forward` has its maps fused, and its residuals. The result may read its inputs and the `available` values, and
    computes all others again. A `column_major` weight gets a gradient in that layout.
    """
    pull = Pullback(forward, differentiable(forward, tracked))
    given = [pull.value(forward.outputs[i].dtype, forward.outputs[i].shape) for i in graded]
    for i, gradient in zip(graded, given, strict=True):
        pull.addends[forward.outputs[i]].append(gradient)
    pull.walk(RULES, column_major)

    inputs = tuple(dict.fromkeys([*given, *forward.inputs, *available]))
    instructions = (*forward.instructions, *pull.instructions)
    program = replace(forward, inputs=inputs, instructions=instructions, outputs=tuple(pull.targets)).pruned()
    used = [i for i, gradient in zip(graded, given, strict=True) if gradient in program.inputs]
    return Backward(program, used, list(program.inputs[len(used) :]), list(pull.targets.values()))


class Product(NamedTuple):
    """A `matmul`, or one term of a `matmul_grad`."""

    operands: tuple[Value, ...]
    start: int | None = None  # of such a term


class Pullback(Emitter):
    """A value's gradient is the sum of its `addends` and its `products`, which wait so that they become one op.

    So do the `factors` from all uses of a weight or a bias.
    """

    def __init__(self, forward: RowProgram, wanted: set[Value]) -> None:
        super().__init__(forward.values)
        self.forward, self.definitions = forward, forward.definitions()
        self.wanted = wanted
        self.addends: dict[Value, list[Value]] = defaultdict(list)
        self.products: dict[Value, list[Product]] = defaultdict(list)
        self.factors: dict[tuple[Value, Shape], list[Value]] = defaultdict(list)  # by the input and the sum's shape
        self.targets: dict[Value, Value] = {}  # for each finished gradient, its input

    def walk(self, rules: Mapping[str, Rule], column_major: Collection[Value] = ()) -> None:
        """From the gradients that the outputs have to the `targets`."""
        for each in reversed(self.forward.instructions):
            if any(map(self.has_gradient, each.results)):
                if each.op not in rules:
                    raise NotImplementedError(f"its `{each.op}` has no such derivative")
                rules[each.op](self, each)
        for x in filter(self.has_gradient, self.forward.inputs):
            self.targets[self.added_up(x)] = x
        for (x, shape), factors in self.factors.items():
            layout = {"column_major": True} if x in column_major and len(shape) == 2 else {}
            self.targets[self.emit("outer_sum", factors, x.dtype, shape, **layout)] = x

    def derivative(self, expression: Expression, live: Sequence[bool]) -> Expression:
        """That of a map of which only the `live` results have a gradient."""
        return expression_vjp(_detaching(expression, live))

    def has_gradient(self, x: Value) -> bool:
        return x in self.wanted and bool(self.addends[x] or self.products[x])

    def op_of(self, x: Value) -> str:
        return self.definitions[x].op if x in self.definitions else "input"

    def is_stored(self, x: Value) -> bool:
        return self.op_of(x) not in LAZY | SOURCES

    def terms(self, x: Value) -> list[Value]:
        """What adds up to the gradient. Only the next map may read the first, if it is a product."""
        if not (products := self.products.pop(x, None)):
            return self.addends[x]
        ops: list[tuple[str, Sequence[Value], Any]] = [
            ("matmul", p.operands, None) for p in products if p.start is None
        ]
        if terms := [p for p in products if p.start is not None]:
            ops.append(("matmul_grad", [y for p in terms for y in p.operands], tuple(p.start for p in terms)))
        for i, (op, operands, starts) in enumerate(ops, 1):
            product = self.emit(op, operands, torch.float32, x.shape, starts=starts)
            self.addends[x] += [self.cast(product, torch.float32)] if i < len(ops) else []
        return [product, *self.addends[x]]

    def add(self, instruction: Instruction) -> Value:
        self.definitions |= dict.fromkeys(instruction.results, instruction)
        return super().add(instruction)

    def stored(self, x: Value) -> Value:
        """The gradient, as a value that any op can read."""
        is_ready = not self.products[x] and len(self.addends[x]) == 1 and self.is_stored(self.addends[x][0])
        return self.addends[x][0] if is_ready else self.added_up(x)

    def added_up(self, x: Value) -> Value:
        code, terms = MapBuilder(), self.terms(x)
        return self.add(code.instruction({self.value(x.dtype, x.shape): _total(code, terms)}))


Rule = Callable[[Pullback, Instruction], None]


def _total(code: MapBuilder, terms: Sequence[Value]) -> Operand:
    total, *others = map(code.read, terms)
    for other in others:
        total = code.call("add", total, other)
    return total


def _matmul(pull: Pullback, each: Instruction) -> None:
    (gradient,), (weight, *pieces) = pull.addends[each.result], each.operands
    for x, start in zip(pieces, accumulate((x.width for x in pieces), initial=0), strict=False):
        pull.products[x].append(Product((gradient, weight), start))
    if weight in pull.wanted:
        pull.factors[weight, weight.shape] += gradient, *pieces


def _layer_norm(pull: Pullback, each: Instruction) -> None:
    (gradient,), (x,) = pull.addends[each.result], each.operands
    pulled = pull.emit("layer_norm_grad", [x, gradient], torch.float32, x.shape, eps=each.get("eps"))
    pull.addends[x].append(pull.cast(pulled, x.dtype))


def _sum(pull: Pullback, each: Instruction) -> None:
    (gradient,), (x,) = pull.addends[each.result], each.operands
    pull.addends[x].append(pull.emit("broadcast", [gradient], gradient.dtype, x.shape))


def _across(pull: Pullback, each: Instruction) -> None:
    """A row gets the gradient of the sum that it went into."""
    if each.get("kind") != "sum":
        raise NotImplementedError(f"a {each.get('kind')} across the rows has no derivative")
    (gradient,) = pull.addends[each.result]
    if each.op == "group_reduce":
        (x,) = each.operands
        pull.addends[x].append(pull.emit("repeat", [gradient], gradient.dtype, x.shape, times=each.get("size")))
    for x, index in scattered(each.operands) if each.op == "index_reduce" else ():
        pull.addends[x].append(pull.emit("lookup", [gradient, index], gradient.dtype, x.shape, wraps=each.get("wraps")))


def _table(pull: Pullback, each: Instruction) -> None:
    """A `take` or a `reduce`."""
    (x,), y, table = each.operands, each.result, Runs.of(each).table
    gradient, back, kind = pull.stored(y), transposed(table, x.width), each.get("kind", "sum")
    rule = {"prod": _product_grad, "max": _extreme_grad, "min": _extreme_grad}.get(kind)
    pull.addends[x].append(rule(pull, x, y, gradient, table, back) if rule else emit_table(pull, gradient, back))


def _extreme_grad(pull: Pullback, x: Value, y: Value, gradient: Value, table: Table, back: Table) -> Value:
    """Equal extremes share the gradient. They are found from `x` again, which may itself have been computed again."""
    extreme = emit_table(pull, pull.cast(y, y.dtype), back)
    is_extreme = pull.emit_map(lambda f, x, y: f("real", f("eq", x, y)), [x, extreme], y.dtype, x.shape)
    share = pull.apply("div", [gradient, emit_table(pull, is_extreme, table)], y.dtype, y.shape)
    return pull.apply("mul", [emit_table(pull, share, back), is_extreme], x.dtype, x.shape)


def _product_grad(pull: Pullback, x: Value, y: Value, gradient: Value, table: Table, back: Table) -> Value:
    """A factor's gradient is the product of the others. That is the whole over the factor, unless it is zero."""
    factors = pull.emit_map(lambda f, x: f("where", f("eq", x, "0.0"), "1.0", x), [x], y.dtype, x.shape)
    zeros = emit_table(pull, pull.emit_map(lambda f, x: f("real", f("eq", x, "0.0")), [x], y.dtype, x.shape), table)
    operands = zeros, gradient, emit_table(pull, factors, table, "prod")

    def from_those_with(count: str) -> Value:
        scaled = pull.emit_map(
            lambda f, n, g, y: f("where", f("eq", n, count), f("mul", g, y), "0.0"), operands, y.dtype, y.shape
        )
        return emit_table(pull, scaled, back)

    totals = x, from_those_with("1.0"), from_those_with("0.0")
    return pull.emit_map(
        lambda f, x, one, none: f("where", f("eq", x, "0.0"), one, f("div", none, x)), totals, x.dtype, x.shape
    )


def _indexed(pull: Pullback, each: Instruction) -> None:
    """A `gather` and a `scatter` are each other's derivatives."""
    (x, index), op = each.operands, "scatter" if each.op == "gather" else "gather"
    dtype, operands = torch.promote_types(x.dtype, torch.float32), [pull.stored(each.result), index]
    pull.addends[x].append(pull.emit(op, operands, dtype, x.shape, **dict(each.attributes)))


def _map(pull: Pullback, each: Instruction) -> None:
    """The derivative is the one that autograd records for the expression."""
    live, shape = list(filter(pull.has_gradient, each.results)), each.result.shape
    # One product comes right before the map. Further results that feed layers add theirs up first.
    for y in [y for y in live if pull.products[y]][1:]:
        pull.addends[y] = [pull.added_up(y)]
    terms = {y: pull.terms(y) for y in live}
    is_live = [y in live for y in each.results]
    expression, derivative = _detaching(each.expression, is_live), pull.derivative(each.expression, is_live)
    code, inner = MapBuilder(), inner_dtype(pull.forward, each)
    gradients = _inline_vjp(pull, code, each, derivative, terms, inner)

    # Equal gradients, such as those of a product and its bias, are one value. So is one that is passed on as it came.
    passed_on = (terms[y][0] for y in live if len(terms[y]) == len(pull.addends[y]) == 1)
    shared: dict[tuple[Operand, torch.dtype], Value] = {(g.name, g.dtype): g for g in passed_on if pull.is_stored(g)}
    results: dict[Value, Operand] = {}

    def result(gradient: Operand, dtype: torch.dtype, share: bool = True) -> Value:
        if share and (gradient, dtype) in shared:
            return shared[gradient, dtype]
        results[new := pull.value(dtype, shape)] = gradient
        return shared.setdefault((gradient, dtype), new) if share else new

    for name, x, gradient in zip(expression.inputs, each.operands, gradients, strict=True):
        if x not in pull.wanted or not expression.differentiates(name):
            continue
        if pull.op_of(x) == "matmul":
            pull.addends[x].append(result(gradient, pull.forward.factor_dtype))
        elif pull.op_of(x) != "input" or (x.is_matrix and x.shape == shape):
            pull.addends[x].append(result(gradient, x.dtype))
        elif each.result.is_matrix and not x.has_rows:
            pull.factors[x, (each.result.width,)].append(result(gradient, inner))
        else:
            pull.targets[result(gradient, torch.float32, share=False)] = x
    if results:
        pull.add(code.instruction(results))


def _inline_vjp(
    pull: Pullback,
    code: MapBuilder,
    each: Instruction,
    derivative: Expression,
    terms: dict[Value, list[Value]],
    inner: torch.dtype,
) -> list[Operand]:
    """The gradients of the map's operands. Where they need one of its results, they read that."""
    count = len(each.operands)
    products = [some[0] for y, some in terms.items() if len(some) > len(pull.addends[y])]
    for x in (*products, *each.operands, *each.results):  # in this order
        code.read(x)

    bound: dict[Operand, Operand] = {name: x.name for name, x in zip(derivative.inputs, each.operands, strict=False)}
    stored = {name for name, x in zip(derivative.inputs, each.operands, strict=False) if pull.op_of(x) not in TRANSIENT}
    for output, y in reversed(list(zip(derivative.outputs[count:], each.results, strict=True))):
        if y.dtype in (torch.float32, inner) and output not in stored:  # one that was cast to fewer bits will not do
            bound[output] = y.name
    for name, y in zip(derivative.inputs[count:], each.results, strict=True):
        if y in terms:
            bound[name] = _total(code, terms[y])
    for i, (function, operands) in enumerate(derivative.statements):
        if i not in bound:
            bound[i] = code.call(function, *(bound.get(x, x) for x in operands))
    return [bound.get(x, x) for x in derivative.outputs[:count]]


def _detaching(expression: Expression, live: Sequence[bool]) -> Expression:
    """Zeros would not do for an output that has no gradient: they become NaN where its derivative is infinite."""
    copies, first = tuple(("detach", (output,)) for output in expression.outputs), len(expression.statements)
    outputs = (expression.outputs[i] if is_live else first + i for i, is_live in enumerate(live))
    return replace(expression, statements=expression.statements + copies, outputs=tuple(outputs))


# No gradient passes through the sources. Slices, concats and lookups are resolved before. higher.py has the rest.
RULES: dict[str, Rule] = {
    "map": _map,
    "matmul": _matmul,
    "layer_norm": _layer_norm,
    "take": _table,
    "reduce": _table,
    "gather": _indexed,
    "scatter": _indexed,
    "sum": _sum,
    "index_reduce": _across,
    "group_reduce": _across,
}
