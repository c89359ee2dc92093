"""Reads a sublayer's norm: a layer norm, or `x * rsqrt(mean(x * x) + eps) * gain + shift` in any spelling."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import torch

from fusion_backend.pattern import Element, extent

from .parts import CASTS, Axes, either_way, is_readable, without


class RowNorm(NamedTuple):
    x: Element
    over: Axes
    gain: Element | None
    shift: Element | None
    eps: float
    centres: bool
    gain_offset: float = 0.0


class _Factor(NamedTuple):
    """Of a product."""

    x: Element
    power: int  # 1 or -1
    casts: frozenset[torch.dtype] = frozenset()  # on the way to it

    def uncast(self) -> _Factor:
        if self.x.function not in CASTS:
            return self
        return _Factor(self.x.operands[0], self.power, self.casts | {self.x.dtype}).uncast()

    def split(self) -> list[_Factor]:
        x, power, casts = self.uncast()
        signs = {"mul": (1, 1), "div": (1, -1)}.get(x.function or "", ())
        return [_Factor(operand, power * sign, casts) for operand, sign in zip(x.operands, signs, strict=False)]


def row_norm(y: Element) -> RowNorm | None:
    found = y.layer_norm()
    norm = RowNorm(*found, centres=True) if found else next(_rms_norms(y), None)
    if norm and norm.gain:
        for weight, offset in either_way(norm.gain, "add"):
            if weight.stored and (number := offset.number()) is not None:
                return norm._replace(gain=weight, gain_offset=number)
    return norm


def _rms_norms(y: Element) -> Iterator[RowNorm]:
    """A cast on the way is passed over if x or the gain has that dtype."""
    whole = _Factor(y, 1).uncast()
    for scaled, shift in [(whole.x, None), *either_way(whole.x, "add")]:
        two = whole._replace(x=scaled).split()
        threes = ([*parts, other] for one, other in zip(two, two[::-1], strict=True) if (parts := one.split()))
        for factors in (two, *threes) if two else ():
            for x, root, *gains in permutations(factors):
                gain, root = gains[0].x if gains else None, root.uncast()
                casts = root.casts.union(*(each.casts for each in factors)) - {each.x.dtype for each in (x, *gains)}
                found = all(each.power == 1 for each in (x, *gains)) and not casts and _root_mean_square(x.x, root)
                if found and is_readable(gain, found[0]) and is_readable(shift, found[0]):
                    yield RowNorm(x.x, found[0], gain, shift, found[1], centres=False)


def _root_mean_square(x: Element, factor: _Factor) -> tuple[Axes, float] | None:
    """The axes and eps, if the factor divides by that of x."""
    root, power, _ = factor
    if root.function == "reciprocal":
        root, power = root.operands[0], -power
    if (root.function, power) not in (("rsqrt", 1), ("sqrt", -1)):
        return None
    (inside,) = root.operands
    for mean, eps in [(inside, None), *either_way(inside, "add")]:
        for total, scale in [*either_way(mean, "div")[:1], *either_way(mean, "mul")]:
            if not (square := total.summand()) or square.function != "mul":
                continue
            over, its_over = without(x.axes, total.axes), without(square.axes, total.axes)
            views = {x.view(total.axes, over), *(each.view(total.axes, its_over) for each in square.operands)}
            if over and len(views) == 1 and isinstance(count := extent(over), int):
                number = eps.number() if eps else 0.0
                if number is not None and scale.number() == (count if mean.function == "div" else 1 / count):
                    return over, number
    return None
