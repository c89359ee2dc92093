"""The language that patterns are written in."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...expression.functions import all_arguments, spell


class Form:
    """A tensor in a formula. It has arithmetic, `sum`, and torch's pointwise functions."""

    roles: tuple[str, ...] = ()  # the names of its axes
    parts: tuple[Form, ...] = ()

    def sum(self, role: str) -> Form:
        return Sum(self, role)

    def __add__(self, other: Form | float) -> Form:
        return Apply("add", self, other)

    def __radd__(self, other: float) -> Form:
        return Apply("add", other, self)

    def __sub__(self, other: Form | float) -> Form:
        return Apply("sub", self, other)

    def __rsub__(self, other: float) -> Form:
        return Apply("sub", other, self)

    def __mul__(self, other: Form | float) -> Form:
        return Apply("mul", self, other)

    def __rmul__(self, other: float) -> Form:
        return Apply("mul", other, self)

    def __truediv__(self, other: Form | float) -> Form:
        return Apply("div", self, other)

    def __rtruediv__(self, other: float) -> Form:
        return Apply("div", other, self)

    def __neg__(self) -> Form:
        return Apply("neg", self)

    def __pow__(self, exponent: float) -> Form:
        return spell("pow", [self, exponent], False, Apply) or NotImplemented

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Form:
        name, kwargs = function.__name__, kwargs or {}
        packet = getattr(torch.ops.aten, name, None)
        overload = getattr(packet, "Tensor", None) or getattr(packet, "default", None)
        arguments = all_arguments(overload, args, kwargs) if overload else list(args)
        form = spell(name, arguments, False, Apply)
        if form is None:
            raise TypeError(f"a formula cannot call {name}")
        return form

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The tensors, constants and free expressions in this form."""
        own = [self.name] if isinstance(self, Capture | Constant | Free) else []
        return frozenset(own).union(*(part.names for part in self.parts))


def _roles_of(parts: Sequence[Form]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(role for part in parts for role in part.roles))


class Capture(Form):
    def __init__(self, name: str, axes: str) -> None:
        self.name = name
        self.roles = tuple(word.strip("*?") for word in axes.split())
        self.optional = frozenset(word.strip("*?") for word in axes.split() if word.endswith("?"))


class Literal(Form):
    def __init__(self, value: float) -> None:
        self.value = float(value)


class Constant(Form):
    def __init__(self, name: str) -> None:
        self.name = name


class Count(Constant):
    """A number, or a size that may be symbolic."""


class Apply(Form):
    def __init__(self, function: str, *operands: Form | float) -> None:
        self.function = function
        self.parts = tuple(x if isinstance(x, Form) else Literal(x) for x in operands)
        self.roles = _roles_of(self.parts)


class Sum(Form):
    def __init__(self, operand: Form, role: str) -> None:
        if role not in operand.roles:
            raise ValueError(f"cannot sum over {role!r}: the axes are {operand.roles}")
        self.role, self.parts = role, (operand,)
        self.roles = tuple(other for other in operand.roles if other != role)


class Group(Form):
    """A sum or a product, grouped in any way. An inverse part is subtracted, or divided by."""

    def __init__(self, function: str, parts: Sequence[tuple[Form, bool]]) -> None:
        self.function = function  # "add" or "mul"
        self.parts, self.inverse = tuple(part for part, _ in parts), tuple(inverse for _, inverse in parts)
        self.roles = _roles_of(self.parts)


class Along(Form):
    """An op that mixes values along some axes: "softmax", or "layer_norm" with its gain, shift and eps."""

    def __init__(self, function: str, over: Sequence[str], parts: Sequence[Form]) -> None:
        self.function, self.over, self.parts = function, tuple(over), tuple(parts)
        self.roles = _roles_of(self.parts)


class Either(Form):
    def __init__(self, *choices: Form) -> None:
        self.parts, self.roles = choices, _roles_of(choices)


class Free(Form):
    def __init__(self, name: str, axes: str, operands: Mapping[str, Form]) -> None:
        self.name, self.operands = name, dict(operands)
        self.parts, self.roles = tuple(operands.values()), tuple(axes.split())


@dataclass(frozen=True)
class Output:
    form: Form
    optional: bool = False


def constant(name: str) -> Form:
    """Any number. `Match.constant(name)` gives it."""
    return Constant(name)


def either(*choices: Form) -> Form:
    """The first choice that fits. An optional part is a choice between a form with it and one without."""
    return Either(*choices)


def free(name: str, axes: str, /, **operands: Form) -> Form:
    """Any pointwise expression of the operands and of numbers, with at most these axes.

    It must use the first operand, and may use the others. `Match.expression(name)` gives it.
    """
    return Free(name, axes, operands)


def optional(form: Form) -> Output:
    """An output that a model need not compute."""
    return Output(form, optional=True)


class Formula:
    """What a pattern computes. `formula` makes one."""

    def __init__(self, function: Callable[..., Mapping[str, Form | Output]], axes: Mapping[str, str]) -> None:
        names = list(axes)
        self.inputs = {name: Capture(name, axes[name]) for name in names}
        self.outputs = {
            name: result if isinstance(result, Output) else Output(result)
            for name, result in function(**self.inputs).items()
        }
        self.starred = frozenset(word.strip("*?") for text in axes.values() for word in text.split() if word[0] == "*")
        self.stream = names[0]
        self.main = next(iter(self.outputs))


def formula(**axes: str) -> Callable[[Callable[..., Mapping[str, Form | Output]]], Formula]:
    """Makes a formula of a function from tensors to named outputs. Each keyword names a tensor's axes.

    An axis of a formula stands for any number of the model's, in any order. "rows?" may be missing
    from that tensor. "*rows" may be missing from the whole model, which otherwise has to spell it
    out, if only with size 1.

    The first tensor is the stream: nothing computed from it may be used outside a match, except as an
    output. Matching starts at the first output and reads operands from left to right.
    """

    def made_of(function: Callable[..., Mapping[str, Form | Output]]) -> Formula:
        names = list(inspect.signature(function).parameters)
        if set(names) != set(axes):
            raise TypeError(f"{function.__name__} takes {names}, but axes are given for {list(axes)}")
        return Formula(function, {name: axes[name] for name in names})

    return made_of
