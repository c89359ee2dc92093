"""Code across the members of a set that a fused op could get wrong."""

import torch
from casebook import variants
from expectations import LINEAR, runs
from sets import on_sets

TIED = {
    "a maximum with ties": lambda net, h, c: (h.round().detach() + h - h.detach()).amax(1),
    "the first of equal maxima": lambda net, h, c: net.second(h).relu().max(1)[0],
}


@variants(TIED, runs(LINEAR), one_in=2)
def ties(code):
    return on_sets(code)


def _values_and_places(net, h, c):
    with torch.no_grad():
        most, places = h.max(1)
    return most + places + h[:, 0]


def _overwritten(net, h, c):
    y = (h + net.positions).sin()
    net.positions.add_(1)
    return y


MIXED = {
    "over the sets": lambda net, h, c: h.sum(0),
    "over the outer of two axes": lambda net, h, c: h.unflatten(1, (4, 8)).sum(1),
    "centred on each set": lambda net, h, c: net.second(h - h.mean(1, keepdim=True)),
    "a mean and a total": lambda net, h, c: h.mean(1) + h.sum(1).square().sum(),
    "values and places": _values_and_places,
    "a context that learns": lambda net, h, c: h * net.second(c)[:, None],
    "the shared input is overwritten": _overwritten,
}


@variants(MIXED, runs(LINEAR), one_in=2)
def beside_other_uses(code):
    return on_sets(code)
