"""`replaces`: the short way to a pattern, from a plain PyTorch function and something to call in its place."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from . import torch_private as private
from .compiler import sizes
from .compiler.match import Match, Pattern
from .compiler.traced_formula import TracedFormula
from .registry import register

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
    formula = TracedFormula(function, axes)

    def arguments(match: Match, tensors: Mapping[str, Tensor]) -> list[Any]:
        return [tensors[name] if name in tensors else match.constant(name) for name in formula.parameters]

    def on_examples(match: Match, call: Callable[..., Any] | None) -> Any:
        with private.faking(private.fake_mode_like([])), torch.set_grad_enabled(match.requires_grad):
            tensors = {
                name: torch.empty([*map(match.size, x.roles)], dtype=match.dtype(name), device=match.device)
                for name, x in formula.inputs.items()
            }
            tracked = {name: x.requires_grad_(match.requires_grad) for name, x in tensors.items()}
            return call and call(*arguments(match, tracked))

    def decorate(replacement: Callable[..., Any]) -> Pattern:
        def obstacle(match: Match) -> str | None:
            return (
                _other_meaning(formula, match)
                or on_examples(match, check)
                or _unfit_results(formula, match, private.tree_leaves(on_examples(match, replacement)))
            )

        @functools.wraps(function)  # so that PyTorch's caches are keyed by the files around the function
        def rewrite(match: Match, /, **tensors: Tensor) -> dict[str, Tensor]:
            results = replacement(*arguments(match, {name: x.contiguous() for name, x in tensors.items()}))
            each = zip(formula.outputs, private.tree_leaves(results), formula.units, strict=True)
            return {name: y.squeeze(units) if units else y for name, y, units in each}

        name = family or function.__name__
        return register(Pattern(name, formula, obstacle, rewrite, slower=lambda match: on_examples(match, slower)))

    return decorate


def _other_meaning(formula: TracedFormula, match: Match) -> str | None:
    for name, role in formula.sizes.items():
        number, size = match.constant(name), sizes.simplified(match.size(role))
        if not isinstance(size, int) or not math.isclose(number, size, rel_tol=1e-12):
            return f"the model has {number:g} in the place of {name}, which is {size}"
    # A cast to half precision is passed over, which is right only where that precision is in use anyway.
    for dtype in match.dtypes - {torch.float32, *map(match.dtype, (*formula.inputs, *formula.outputs))}:
        return f"the model computes a part of it in {dtype}, and has neither its inputs nor its result in that"
    return None


def _unfit_results(formula: TracedFormula, match: Match, results: list[Tensor]) -> str | None:
    if len(results) != len(formula.outputs):
        raise ValueError(f"a replacement gives {len(results)} tensors, and its function {len(formula.outputs)}")
    for (name, output), units, y in zip(formula.outputs.items(), formula.units, results, strict=True):
        shape = [*map(match.size, output.form.roles)]
        for dim in units:
            shape.insert(dim, 1)
        if not sizes.all_equal(y.shape, shape):
            raise ValueError(f"a replacement gives a tensor of shape {list(y.shape)}, and its function {shape}")
        if torch.promote_types(y.dtype, match.dtype(name)) != y.dtype:
            return f"the model's result is in {match.dtype(name)}, and the replacement's only in {y.dtype}"
        if match.requires_grad and not y.requires_grad:
            return "the model needs gradients, and the replacement has no derivative"
    return None
