"""What all readers of this family use."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fusion_backend.pattern import Axis, Element, View, atoms, extent, stays_below

from ..common.checks import Refusal, why_not_dtypes
from .source import MAX_PLACES

Axes = Sequence[Axis]

CASTS = ("round_to_half", "round_to_bfloat16")


class Affine(NamedTuple):
    """A linear layer: the sum of `x * weight` over `summed`, plus the bias."""

    x: Element
    weight: Element
    bias: Element | None
    summed: Axes
    columns: Axes
    precision: str


def same(a: Axes, b: Axes) -> bool:
    return set(atoms(a)) == set(atoms(b))


def within(a: Axes, b: Axes) -> bool:
    return set(atoms(a)) <= set(atoms(b))


def without(axes: Axes, *others: Axes) -> Axes:
    return tuple(axis for axis in atoms(axes) if axis not in atoms(*others))


def either_way(x: Element, function: str) -> list[tuple[Element, Element]]:
    """The two operands in both orders, if x is that function of them."""
    if x.function != function:
        return []
    a, b = x.operands
    return [(a, b), (b, a)]


def affines(y: Element, device: torch.device, bias: Element | None = None) -> Iterator[Affine]:
    """The ways to read `y`, or `y + bias`, as a linear layer. Without a bias, either factor could be the weight."""
    for inner, its_bias in [(y, bias), *(either_way(y, "add") if bias is None else [])]:
        if product := inner.product(device):
            for x, weight in (product[:2], product[1::-1]):
                columns = without(weight.axes, product.summed)
                layer = within(product.summed, weight.axes) and same(without(x.axes, columns), x.axes)
                biased = its_bias is None or (its_bias.stored and same(its_bias.axes, columns))
                if layer and biased and within(product.summed, x.axes) and weight.stored:
                    yield Affine(x, weight, its_bias, product.summed, columns, product.precision)


def is_readable(x: Element | None, *groups: Axes) -> bool:
    """Whether the element is absent, or a tensor of the model with just these axes."""
    return x is None or (x.stored and same(x.axes, atoms(*groups)))


def check_dtypes(dtypes: Iterable[torch.dtype]) -> None:
    if reason := why_not_dtypes(set(dtypes) - {torch.bool}):
        raise Refusal(reason)


def check_count(axes: Axes, what: str) -> None:
    if not stays_below(extent(axes), MAX_PLACES):
        raise Refusal(f"the kernels take fewer than 2^31 {what}")


def view_of(x: Element | None, *groups: Axes) -> View | None:
    return None if x is None else x.view(*groups)


def noise_view(noise: Element, *groups: Axes) -> View:
    view = noise.view(*groups)
    if view is None or not same(noise.axes, atoms(*groups)):
        raise Refusal(f"the result of {noise} is repeated, and the kernels draw a number for each element")
    return view


def given(views: Iterable[View | None]) -> list[View]:
    return [view for view in views if view]


def in_places(views: Sequence[View | None], tensors: Iterable[Any]) -> list[Any]:
    """The tensors for the `given` views, with None for the others."""
    rest = iter(tensors)
    return [None if view is None else next(rest) for view in views]
