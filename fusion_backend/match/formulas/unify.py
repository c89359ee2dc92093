"""Fits a form to a term. Every way to do so is generated, the most natural one first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...expression.expression import MAX_EXPRESSION, Builder, Expression, Operand
from ...expression.functions import COMMUTATIVE, FUNCTIONS, ROUNDINGS
from ...graph import sizes
from ...graph.naming import describe
from ...index.axes import Axis
from ...index.terms import Indexed, Term, Terms
from .formula import Along, Apply, Capture, Constant, Count, Either, Form, Free, Group, Literal, Sum

# For a sum and a product: the function that takes its second operand's inverse, the one that gives it, and the unit.
_INVERSES = {"add": ("sub", "neg", 0), "mul": ("div", "reciprocal", 1)}


@dataclass(frozen=True)
class Binding:
    """What the names of a formula stand for. A name that a free expression did not use stands for None."""

    roles: Mapping[str, tuple[Axis, ...]]
    values: Mapping[str, Indexed | None] = field(default_factory=dict)
    expressions: Mapping[str, Expression] = field(default_factory=dict)
    fitted: frozenset[Form] = frozenset()  # measures how far an attempt got

    def axes(self, roles: Sequence[str]) -> tuple[Axis, ...]:
        return tuple(axis for role in roles for axis in self.roles.get(role, ()))

    def with_values(self, values: Mapping[str, Indexed | None]) -> Binding:
        return replace(self, values={**self.values, **values})

    def without(self, name: str) -> Binding:
        return replace(self, values={other: x for other, x in self.values.items() if other != name})


class Unifier:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.furthest: tuple[frozenset[Form], str] = frozenset(), ""  # the failure that got furthest, and its reason

    def fit(self, form: Form, x: Indexed, binding: Binding) -> Iterator[Binding]:
        match form:
            case Capture() | Constant() | Free() if form.name in binding.values:
                if binding.values[form.name] == x:
                    yield binding
            case Capture():
                if _can_capture(form, x, binding):
                    yield _fitted(form, binding).with_values({form.name: x})
            case Count() if x.term.op == "size" and isinstance(x.term.summed[0], torch.SymInt):
                yield _fitted(form, binding).with_values({form.name: x})
            case Constant() | Literal() if x.term.op != "const":
                self._fail(binding, f"it needs a number where the model has {describe(x.term.node)}")
            case Constant():
                yield _fitted(form, binding).with_values({form.name: x})
            case Literal():
                if float(x.term.detail) == form.value:
                    yield _fitted(form, binding)
                else:
                    self._fail(binding, f"it needs {form.value:g} where the model has {float(x.term.detail):g}")
            case Either():
                for choice in form.parts:
                    yield from self.fit(choice, x, binding)
            case Apply():
                yield from self._fit_apply(form, x, binding)
            case Sum():
                yield from self._fit_sum(form, x, binding)
            case Group():
                parts = list(zip(form.parts, form.inverse, strict=True))
                yield from self._fit_group(form.function, parts, x, _fitted(form, binding))
            case Along():
                yield from self._fit_along(form, x, binding)
            case Free():
                if set(x.axes) <= set(binding.axes(form.roles)):
                    yield from self._fit_free(form, x, _fitted(form, binding))

    def _fail(self, binding: Binding, reason: str) -> None:
        if len(binding.fitted) > len(self.furthest[0]):
            self.furthest = binding.fitted, reason

    def _fit_apply(self, form: Apply, x: Indexed, binding: Binding) -> Iterator[Binding]:
        readings = self.terms.regroupings(x, form.function)
        if x.term.op == form.function:
            operands = x.operands()
            readings += [operands, operands[::-1]] if form.function in COMMUTATIVE else [operands]
        if not readings:
            self._fail(binding, f"it needs `{form.function}` where the model has {describe(x.term.node)}")
        for reading in dict.fromkeys(map(tuple, readings)):
            yield from self._fit_all(form.parts, reading, _fitted(form, binding))

    def _fit_all(self, forms: Sequence[Form], operands: Sequence[Indexed], binding: Binding) -> Iterator[Binding]:
        if not forms:
            yield binding
            return
        for partial in self.fit(forms[0], operands[0], binding):
            yield from self._fit_all(forms[1:], operands[1:], partial)

    def _fit_group(
        self, function: str, parts: Sequence[tuple[Form, bool]], x: Indexed, binding: Binding
    ) -> Iterator[Binding]:
        """Deals the parts to the operands of `x`. Casts to half precision between them are passed over."""
        (opposite, inversion, unit), op = _INVERSES[function], x.term.op
        flipped = [(form, not inverse) for form, inverse in parts]
        operands = x.operands() if x.term.pointwise else []
        if op == opposite and operands[0].term.op == "const" and float(operands[0].term.detail) == unit:
            op, operands = inversion, operands[1:]
        if len(parts) == 1:
            yield from self._fit_part(function, *parts[0], x, binding)
        if op in ROUNDINGS.values():
            yield from self._fit_group(function, parts, operands[0], binding)
        elif op == inversion:
            yield from self._fit_group(function, flipped, operands[0], binding)
        elif op in (function, opposite) and len(parts) > 1:
            sides = [parts, flipped if op == opposite else parts]
            for dealt in itertools.product((0, 1), repeat=len(parts)):
                hands = [[part for part, to in zip(sides[i], dealt, strict=True) if to == i] for i in (0, 1)]
                first, second = dealt[0], 1 - dealt[0]
                for partial in self._fit_group(function, hands[first], operands[first], binding) if all(hands) else ():
                    yield from self._fit_group(function, hands[second], operands[second], partial)
        elif len(parts) > 1:
            self._fail(binding, f"it needs `{function}` where the model has {describe(x.term.node)}")

    def _fit_part(self, function: str, form: Form, inverse: bool, x: Indexed, binding: Binding) -> Iterator[Binding]:
        if not inverse:
            yield from self.fit(form, x, binding)
        elif x.term.op == "const" and (number := float(x.term.detail)):
            yield from self.fit(form, self.terms.const(-number if function == "add" else 1 / number), binding)
        elif (function, x.term.op) == ("mul", "rsqrt") and isinstance(form, Apply) and form.function == "sqrt":
            yield from self._fit_all(form.parts, x.operands(), _fitted(form, binding))

    def _fit_along(self, form: Along, x: Indexed, binding: Binding) -> Iterator[Binding]:
        if x.term.op != form.function or x.term.detail[1] == "safe":
            self._fail(binding, f"it needs `{form.function}` where the model has {describe(x.term.node)}")
        elif set(x.axes[: x.term.detail[0]]) == set(binding.axes(form.over)):
            numbers = [self.terms.const(x.term.detail[1])] if form.function == "layer_norm" else []
            yield from self._fit_all(form.parts, [*x.operands(), *numbers], _fitted(form, binding))

    def _fit_sum(self, form: Sum, x: Indexed, binding: Binding) -> Iterator[Binding]:
        known = binding.roles.get(form.role)
        if known == ():  # a sum over an axis of size 1 leaves no trace
            yield from self.fit(form.parts[0], x, _fitted(form, binding))
            return
        if x.term.op != "sum" or not set(known or ()).isdisjoint(x.axes):
            return
        if known is None:
            known = tuple(map(Axis, x.term.summed))
            binding = replace(binding, roles={**binding.roles, form.role: known})
        for summed in arrangements(known, x.term.summed):
            yield from self.fit(form.parts[0], x.operands(summed)[0], _fitted(form, binding))

    def _fit_free(self, form: Free, x: Indexed, binding: Binding) -> Iterator[Binding]:
        """Reads `x` in terms of the operands known so far. What is left over is offered to the next unknown one."""
        reading = _Reading(self.terms, form, binding)
        result = reading.read(x)
        unknown = [part for part in form.parts if not part.names <= binding.values.keys()]
        if result is not None:
            expression = reading.builder.finish(list(form.operands), [result])
            if expression.reads(expression.inputs[0]):
                unused = dict.fromkeys(form.names - binding.values.keys())
                expressions = {**binding.expressions, form.name: expression}
                yield replace(binding.with_values({**unused, form.name: x}), expressions=expressions)
                return
        elif not unknown:
            self._fail(binding, reading.obstacle())
        for part in unknown[:1]:
            for candidate in reading.strangers(x):
                for extended in self.fit(part, candidate, binding):
                    yield from self._fit_free(form, x, extended)
            if part is not form.parts[0] and result is None:
                yield from self._fit_free(
                    form, x, binding.with_values(dict.fromkeys(part.names - binding.values.keys()))
                )


def arrangements(axes: Sequence[Axis], shape: Sequence[sizes.Size]) -> Iterator[tuple[Axis, ...]]:
    """The orders of `axes` that have this shape."""
    for order in itertools.permutations(axes):
        if sizes.all_equal([axis.size for axis in order], shape):
            yield order


def _fitted(form: Form, binding: Binding) -> Binding:
    return replace(binding, fitted=binding.fitted | {form})


def _can_capture(form: Capture, x: Indexed, binding: Binding) -> bool:
    required = binding.axes([role for role in form.roles if role not in form.optional])
    return (
        bool(x.term.holders)
        and x.term.dtype.is_floating_point
        and set(required) <= set(x.axes) <= set(binding.axes(form.roles))
    )


class _Reading:
    """One attempt to write a term as an expression of a free form's known operands."""

    def __init__(self, terms: Terms, form: Free, binding: Binding) -> None:
        self.builder = Builder()
        self._unifier, self._form, self._binding = Unifier(terms), form, binding
        self._known = {
            name: part for name, part in form.operands.items() if all(binding.values.get(x) for x in part.names)
        }
        self._results: dict[Indexed, Operand | None] = {}  # outermost first
        self._related: set[Indexed] = set()  # those that contain a known operand
        self._dead_ends: list[Term] = []

    def read(self, x: Indexed) -> Operand | None:
        if x not in self._results:
            self._results[x] = None
            if len(self._results) <= MAX_EXPRESSION:
                self._results[x] = self._read(x)
        return self._results[x]

    def _read(self, x: Indexed) -> Operand | None:
        if x.term.op == "const":
            return x.term.detail
        for name, part in self._known.items():
            if self._is(part, x):
                self._related.add(x)
                return name
        result: Any = None
        if x.term.pointwise:
            inner = x.operands()
            operands = [self.read(operand) for operand in inner]
            if None not in operands and x.term.op in FUNCTIONS:
                result = self.builder.call(x.term.op, *operands)  # type: ignore[arg-type]
        else:
            inner = list(self._unifier.terms.factorings(x)) if x.term.op == "sum" else []
            result = next((found for found in map(self.read, inner) if found is not None), None)
        if not self._related.isdisjoint(inner):
            self._related.add(x)
        if result is None and x.term.op not in FUNCTIONS:
            self._dead_ends.append(x.term)
        return result

    def _is(self, part: Form, x: Indexed) -> bool:
        """This is asked of every term for every operand, so the common answers come without a fit."""
        if isinstance(part, Capture | Constant | Free):
            return self._binding.values[part.name] == x
        if isinstance(part, Sum) and x.term.op != "sum" and self._binding.roles.get(part.role) != ():
            return False
        return any(self._unifier.fit(part, x, self._binding))

    def strangers(self, whole: Indexed) -> list[Indexed]:
        """The parts that have nothing to do with the known operands, outermost first, and at last the whole."""
        apart = [x for x, result in self._results.items() if result is None and x not in self._related]
        return apart if whole in apart else [*apart, whole]

    def obstacle(self) -> str:
        name = self._form.name
        if len(self._results) > MAX_EXPRESSION:
            return f"the {name} has more than {MAX_EXPRESSION} operations"
        term = self._dead_ends[0]
        if term.op == "unknown":
            return f"the {name} uses {describe(term.node)}, for which there is no CUDA code"
        return f"the {name} depends on {describe(term.node)}, but may only use {', '.join(self._form.operands)}"
