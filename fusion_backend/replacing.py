"""`replaces`: the short way to a pattern, from a plain PyTorch function and something to call in its place."""

import itertools
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import registry
from . import torch_private as private
from .graph import sizes
from .match.formulas.pattern import Captures, Pattern
from .match.formulas.traced import TracedFormula
from .runtime.ops import composite_op

Check = Callable[..., str | None]


def replaces(
    function: Callable[..., Any],
    axes: Mapping[str, str],
    *,
    check: Check | None = None,
    slower: Check | None = None,
    family: str | None = None,
) -> Callable[[Callable[..., Any]], Pattern]:
    """A decorator that registers a replacement for whatever computes `function`, and gives the `Pattern`.

    `axes` names the axes of the function's tensors, as for `formula`. Its other parameters are numbers, which are
    taken from the model. The replacement gets the same arguments, with contiguous tensors that have one dim for each
    axis. So do `check` and `slower`, with fake tensors: they give a reason not to fuse, or None. The family's name
    is the function's, unless one is given.
    """
    formula, name = TracedFormula(function, axes), family or function.__name__

    def decorate(replacement: Callable[..., Any]) -> Pattern:
        swap = _Swap(name, formula, replacement)
        pattern = Pattern(
            name,
            formula,
            lambda match: _other_meaning(formula, match) or swap.ask(check, match) or swap.obstacle(match),
            swap.rewrite,
            slower=lambda match: swap.ask(slower, match),
        )
        registry.add(pattern, [function, replacement], repr(axes))
        return pattern

    return decorate


def _other_meaning(formula: TracedFormula, match: Captures) -> str | None:
    for name, role in formula.sizes.items():
        number: Any = match.constant(name)
        size = sizes.simplified(match.size(role))
        if isinstance(number, float) and math.isfinite(number) and math.isclose(number, round(number), rel_tol=1e-12):
            number = round(number)  # it may be the reciprocal of a reciprocal
        if isinstance(number, float) or not sizes.equal(number, size):
            return f"the model has {number} in the place of {name}, which is {size}"
    for name in formula.integers:
        if not match.constant(name).is_integer():
            return f"{name} is {match.constant(name):g} in the model, and has to be whole"
    # A cast to half precision is passed over, which is right only where that precision is in use anyway.
    for dtype in match.dtypes - {torch.float32, *map(match.dtype, (*formula.inputs, *formula.outputs))}:
        return f"the model computes a part of it in {dtype}, and has neither its inputs nor its result in that"
    return None


class _Swap:
    """Calls a replacement with its function's arguments, and sees that it can stand for the function."""

    def __init__(self, family: str, formula: TracedFormula, replacement: Callable[..., Any]) -> None:
        self._family, self._formula, self._replacement = family, formula, replacement
        kinds = dict.fromkeys(formula.inputs, "Tensor") | dict.fromkeys(formula.integers, "int")
        signature = ", ".join(f"{kinds.get(name, 'float')} a{i}" for i, name in enumerate(formula.parameters))
        stem = re.sub(r"^\d|\W", "_", family, flags=re.ASCII)
        names = (f"{stem}_replacement{i or ''}" for i in itertools.count())
        name = next(name for name in names if not hasattr(torch.ops.fusion, name))
        # As an op, the replacement is first traced by autograd, which keeps the backward of an `autograd.Function`.
        self._op = composite_op(f"{name}({signature}) -> Tensor[]", lambda *x: private.tree_leaves(replacement(*x)))

    def rewrite(self, match: Captures, /, **tensors: Tensor) -> dict[str, Tensor]:
        each = zip(self._formula.outputs, self._op(*self._arguments(match, tensors)), self._formula.units, strict=True)
        return {name: y.squeeze(units) if units else y for name, y, units in each}

    def ask(self, call: Callable[..., Any] | None, match: Captures) -> Any:
        """What `call` gives for fake arguments."""
        if call is None:
            return None
        with private.faking(private.fake_mode_like([])), torch.set_grad_enabled(match.requires_grad):
            tensors = {
                name: torch.empty([*map(match.size, x.roles)], dtype=match.dtype(name), device=match.device)
                for name, x in self._formula.inputs.items()
            }
            tracked = {name: x.requires_grad_(match.requires_grad).clone() for name, x in tensors.items()}
            return call(*self._arguments(match, tracked))

    def obstacle(self, match: Captures) -> str | None:
        reason: str | None = self.ask(lambda *arguments: self._obstacle(match, arguments), match)
        return reason

    def _arguments(self, match: Captures, tensors: Mapping[str, Tensor]) -> list[Any]:
        # A match sees through the model's casts to float32. Unless the function has its own, they are made again.
        widened = torch.float32 in match.dtypes and not self._formula.widens

        def argument(name: str) -> Any:
            if (x := tensors.get(name)) is None:
                return int(match.constant(name)) if name in self._formula.integers else match.constant(name)
            return (x.float() if widened and x.dtype.itemsize < 4 else x).contiguous()

        return list(map(argument, self._formula.parameters))

    def _obstacle(self, match: Captures, arguments: Sequence[Any]) -> str | None:
        formula, what = self._formula, f"the replacement for {self._family}"
        tensors = {name: x for name, x in zip(formula.parameters, arguments, strict=True) if isinstance(x, Tensor)}
        versions = {name: private.version(x) for name, x in tensors.items()}
        results = private.tree_leaves(self._replacement(*arguments))
        if written := [name for name, x in tensors.items() if private.version(x) != versions[name]]:
            raise ValueError(f"{what} writes to {written[0]}, which the model may still need; give it a clone")
        if len(results) != len(formula.outputs):
            raise ValueError(f"{what} gives {len(results)} tensors, and its function {len(formula.outputs)}")
        for (name, output), units, y in zip(formula.outputs.items(), formula.units, results, strict=True):
            shape = [*map(match.size, output.form.roles)]
            for dim in units:
                shape.insert(dim, 1)
            if not sizes.all_equal(y.shape, shape):
                raise ValueError(f"{what} gives a tensor of shape {list(y.shape)}, and its function {shape}")
            if torch.promote_types(y.dtype, match.dtype(name)) != y.dtype:
                return f"the model's result is in {match.dtype(name)}, and the replacement's only in {y.dtype}"
        if match.requires_grad and (lacking := formula.differentiated - _differentiated(results, tensors)):
            return f"the model needs gradients, and the replacement has no derivative for {', '.join(sorted(lacking))}"
        return None


def _differentiated(results: Sequence[Tensor], tensors: Mapping[str, Tensor]) -> set[str]:
    """The tensors that a gradient reaches. An op without a derivative raises, or warns and passes none on."""
    outputs = [y.sum() for y in results if y.requires_grad]
    with warnings.catch_warnings(action="ignore"), torch.autograd.set_multithreading_enabled(False):
        try:
            gradients = torch.autograd.grad(outputs, [*tensors.values()], allow_unused=True)
        except RuntimeError:
            return set()
    return {name for name, gradient in zip(tensors, gradients, strict=True) if gradient is not None}
