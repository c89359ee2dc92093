"""A pattern that is a formula, and what it is told about one place where that was found."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...expression.expression import Expression
from ...graph import sizes
from ...index.terms import Term
from ...index.uses import outside_use
from .formula import Formula
from .steps import Step
from .totals import Total


@dataclass(frozen=True)
class Pattern:
    """One fusion: what to recognise, when it is valid, and what to run in its place.

    `check(match)` gives the reason why the match cannot be fused, or None.

    `slower(match)` gives the reason why Inductor would do as well, or None. Only `fuse="auto"` asks.

    `rewrite(match, **tensors)` is traced. It gets the formula's tensors and gives its outputs by name,
    each with one dim for each of its axes. An optional axis that a tensor lacks has size 1, or is
    missing if it comes first. A tensor that the match lacks is None.

    With `repeat` above 1, up to so many steps form one match, each feeding its first output to the
    next as its first tensor. Every other tensor is then a list with an entry for each step, or with one
    entry whose first dim is the step, if the model stacks them; the list is empty if the match lacks
    it. Every other output is the sum over the steps if `match.summed(name)`, and else their stack.

    A match ends at a step whose first output is also needed elsewhere, unless `keep` allows that for so
    many steps. With `keep`, that output is a list: a tensor for each step in `match.kept`, then the last step's.
    """

    family: str
    formula: Formula
    check: Callable[[Captures], str | None]
    rewrite: Callable[..., Mapping[str, Any]]
    repeat: int = 1
    slower: Callable[[Captures], str | None] = lambda match: None
    keep: int = 0


class Captures:
    """What a pattern may ask about a place where its formula was found."""

    def __init__(
        self, formula: Formula, steps: Sequence[Step], totals: Mapping[str, Total], inner: frozenset[Term]
    ) -> None:
        self._formula, self._steps, self._totals, self._inner = formula, steps, totals, inner

    @property
    def steps(self) -> int:
        return len(self._steps)

    @functools.cached_property
    def kept(self) -> tuple[int, ...]:
        """The steps before the last whose first output the model also needs elsewhere."""
        links = enumerate(itertools.pairwise(self._steps))
        return tuple(k for k, (step, then) in links if outside_use(step.outputs[self._formula.main].term, then.inner))

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The floating dtypes of the tensors, and of everything that the model computes from them."""
        terms = [*self._inner, *(x.term for step in self._steps for x in step.inputs.values())]
        return {term.dtype for term in terms if term.dtype.is_floating_point and term.op != "size"}

    @property
    def requires_grad(self) -> bool:
        """Whether there may be a backward pass."""
        outputs = (x.term for step in self._steps for x in step.outputs.values())
        return any(holder.meta.requires_grad for term in outputs for holder in term.producers)

    @property
    def device(self) -> torch.device:
        return self._steps[0].inputs[self._formula.stream].term.holders[0].meta.device

    def dtype(self, name: str) -> torch.dtype:
        """The dtype that the model has for a tensor or an output. An output's may be wider than the tensors'."""
        if name not in self._steps[0].outputs:
            return self._steps[0].inputs[name].term.holders[0].meta.dtype
        values = [self._totals[name].result] if self.summed(name) else [s.outputs[name] for s in self._steps]
        return functools.reduce(torch.promote_types, (x.term.dtype for x in values))

    def size(self, axis: str) -> sizes.Size:
        return math.prod(each.size for each in self._steps[0].binding.roles[axis])

    def has(self, name: str) -> bool:
        """Whether the model has this tensor, free expression or output."""
        return name in self._steps[0].outputs or self._steps[0].binding.values.get(name) is not None

    def same(self, name: str, other: str) -> bool:
        """Whether two of the formula's tensors are one in the model."""
        return any(step.inputs[name] == step.inputs[other] for step in self._steps)

    def constant(self, name: str) -> float:
        value = self._steps[0].binding.values[name]
        assert value is not None
        return value.term.summed[0] if value.term.op == "size" else float(value.term.detail)  # type: ignore[return-value]

    def expression(self, name: str) -> Expression:
        return self._steps[0].binding.expressions[name]

    def summed(self, name: str) -> bool:
        """Whether the model only needs this output's sum over the steps."""
        return name in self._totals
