"""Derivatives of any order of a call of a row op. Each is derived once, and runs on the backward op.

A derivative keeps the values that the next one reads, so that no order computes the earlier ones again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import RowProgram, Value
from fusion_backend.rows.higher import Total, derivative, inputs_behind
from fusion_backend.rows.ir import Emitter
from fusion_backend.rows.residuals import with_residuals
from fusion_backend.rows.text import parse, recipe

from ..common.checks import Refusal
from .gradients import summed_to
from .stages import in_stages
from .steps import lower, widths
from .tied import apart

_Tensors = Sequence[Any]  # with None for some
_Flags = tuple[bool, ...]
_Run = Callable[[RowProgram, str, Sequence[Tensor]], Sequence[Tensor]]  # takes a program, its recipe and its inputs


@dataclass(frozen=True, eq=False)
class _Order:
    """A function from the `sources` to the `results`. None stands for a tensor that a call does not have."""

    program: RowProgram
    sources: tuple[Value | None, ...]
    results: tuple[Total | None, ...]
    known: tuple[Value, ...]
    reach: tuple[frozenset[Value], ...]  # for each result, the sources that get a gradient from it, if only zeros
    aliases: tuple[tuple[Value, Value], ...] = ()  # a result, and the source that stands for it where that is known


class _Pass(NamedTuple):
    stages: Sequence[tuple[RowProgram, str]]  # with their recipes
    given: Sequence[Value | None]
    gradients: Sequence[Total | None]  # one without parts is zeros
    following: _Order | None


class RowPullback(NamedTuple):
    """What a kernel op's `pullback` gives."""

    run: _Run
    order: _Order

    @staticmethod
    def of(text: str, run: _Run) -> RowPullback:
        """For a forward call with this recipe."""
        return RowPullback(run, _forward(text))

    def __call__(
        self, known: _Tensors, sources: _Tensors, grads: _Tensors, needed: Sequence[bool], again: bool
    ) -> tuple[_Tensors, tuple[RowPullback, _Tensors, _Tensors] | None]:
        tracked = tuple([x is not None and x.requires_grad for x in (*sources, *grads)]) if again else None
        has_value, graded = tuple([x is not None for x in known]), tuple([x is not None for x in grads])
        stages, given, gradients, following = _derived(self.order, has_value, graded, tuple(needed), tracked)
        tensors: dict[Any, Any] = dict(zip((*self.order.known, *given), (*known, *grads), strict=True))
        for stage, text in stages:
            results = self.run(stage, text, [tensors[x] for x in stage.inputs])
            tensors.update(zip(stage.outputs, results, strict=True))
        found = [total and _added(total, x, tensors) for total, x in zip(gradients, sources, strict=True)]
        if not following:
            return found, None
        read = [x if value else None for x, value in zip((*sources, *grads), following.sources, strict=True)]
        return found, (RowPullback(self.run, following), [tensors[x] for x in following.known], read)


def _added(total: Total, source: Tensor, tensors: dict[Value, Tensor]) -> Tensor:
    like, parts = total
    if len(parts) == 1 and (y := tensors[parts[0]]).shape == source.shape and y.dtype == source.dtype:
        return y  # the usual case, which costs no call
    terms = [summed_to(like, source.shape, part, tensors[part]) for part in parts]
    return functools.reduce(torch.add, terms).to(source.dtype) if terms else torch.zeros_like(source)


@functools.lru_cache(maxsize=256)
def _forward(text: str) -> _Order:
    program = parse(text)
    results, whole = tuple(Total(y, (y,)) for y in program.outputs), with_residuals(program)
    emitter = Emitter(whole.values)
    aliases = [emitter.value(y.dtype, y.shape) for y in program.outputs]
    sources, known = (*program.inputs, *aliases), (*program.inputs, *program.outputs, *aliases)
    pairs = tuple(zip(program.outputs, aliases, strict=True))
    return _Order(replace(whole, inputs=sources), sources, results, known, (frozenset(),) * len(results), pairs)


@functools.lru_cache(maxsize=1024)
def _derived(order: _Order, has_value: _Flags, graded: _Flags, needed: _Flags, tracked: _Flags | None) -> _Pass:
    """With `tracked`, which is for the sources and then for the gradients, it prepares for the next order."""
    wanted = set(filter(None, compress(order.sources, needed)))
    aliases = {y: alias for y, alias in order.aliases if alias in compress(order.known, has_value)}
    whole, new, found = derivative(order.program, wanted, list(filter(None, compress(order.results, graded))), aliases)
    remaining = iter(new)
    given = [next(remaining) if is_graded else None for is_graded in graded]
    reached = frozenset[Value]().union(*compress(order.reach, graded))
    found = {x: Total(x, ()) for x in reached & wanted} | found
    gradients = [found.get(x) if x else None for x in order.sources]
    known, following = (*compress(order.known, has_value), *new), None

    if tracked is not None:
        reach = tuple(
            frozenset(inputs_behind(whole, x.parts) if x and x.parts else {*reached, *new}) for x in gradients
        )
        sources = tuple(x if any(x in each for each in reach) else None for x in (*order.sources, *given))
        following = _Order(whole, sources, tuple(gradients), known, reach)
        following = replace(following, known=(*known, *_worth_keeping(following, tracked)))
        whole = replace(whole, outputs=(*whole.outputs, *following.known[len(known) :]))
    stages = in_stages(_reading(whole, known))
    try:
        for stage in stages:
            lower(apart(stage, widths).program)
    except Refusal as refusal:
        raise NotImplementedError(str(refusal)) from refusal
    return _Pass([(stage, recipe(stage)) for stage in stages], given, gradients, following)


def _worth_keeping(order: _Order, tracked: _Flags) -> list[Value]:
    """The results of its maps that its whole derivative reads. The caller may write to its outputs."""
    wanted, results = set(filter(None, compress(order.sources, tracked))), list(filter(None, order.results))
    whole = derivative(order.program, wanted, results, {}).program
    computed = [y for each in order.program.find("map") for y in each.results]
    others = [y for y in computed if y not in order.known and y not in order.program.outputs]
    read = set(replace(whole, inputs=(*whole.inputs, *order.known, *others)).pruned().inputs)
    return [y for y in others if y in read]


def _reading(program: RowProgram, known: Sequence[Value]) -> RowProgram:
    """What is left to do for its outputs where these values are at hand."""
    rest = replace(program, inputs=tuple(known)).pruned()
    if not {x for each in rest.instructions for x in each.operands} <= set(rest.values):
        raise NotImplementedError("it needs a value that the forward pass did not keep")
    return rest
