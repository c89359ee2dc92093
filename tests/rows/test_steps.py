"""A kernel and PyTorch agree on the side of a step on which a value falls, although they round in other ways."""

from dataclasses import replace

import pytest
import torch
from expectations import LINEAR, check, runs
from loops import SCAN
from torch import nn

from fusion_backend.expression.functions import FUNCTIONS
from fusion_backend.expression.integer_functions import INDEX_FUNCTIONS

CELLS = 64


@pytest.fixture(autouse=True)
def another_rounding(monkeypatch):
    """The interpreter's sigmoid is then as near to eager's as a kernel's."""
    lower = replace(FUNCTIONS["sigmoid"], eager=lambda x: x.sigmoid() * (1 - 2**-23))
    monkeypatch.setitem(FUNCTIONS, "sigmoid", lower)
    monkeypatch.setitem(INDEX_FUNCTIONS, "sigmoid", lower)


class Curve(nn.Module):
    """Each is continuous, and gets the points at which its pieces meet."""

    def __init__(self, code):
        super().__init__()
        self.code, self.table = code, nn.Parameter(torch.rand(CELLS + 2, 8) / 4)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        self.register_buffer("ends", torch.arange(2))
        self.register_buffer("points", torch.logit(torch.arange(1.0, CELLS) / CELLS)[:, None])

    def forward(self, shift):
        return self.code(self, self.points) + shift

    def between(self, x, fraction=lambda p: p - p.floor()):
        p = x.sigmoid() * CELLS
        index = p.floor().long()[:, 0]
        return torch.lerp(self.table[index], self.table[index + 1], fraction(p))

    def blend(self, x, place=lambda corner: corner, join=None):
        p = x.sigmoid() * CELLS
        index, w = place(p.floor().long() + self.ends), p - p.floor()
        weights = join([1 - w, w], 1) if join else torch.where(self.ends == 1, w, 1 - w)
        return (self.table[index] * weights[..., None]).sum(1)


def two_pieces(net, x):
    is_above = x.sigmoid() * CELLS >= torch.arange(1.0, CELLS, device=x.device)[:, None]
    y = net.layers(x.expand(-1, 8))
    return y * is_above + y * (~is_above).float().logcumsumexp(1)


def recurrence(net, x):
    h = x.new_zeros(len(x), 8)
    for turn in x.repeat(6, 1, 1):
        h = net.layers(h + net.between(turn))
    return h


CODE = {
    "a lerp": lambda net, x: net.layers(net.between(x)),
    "a remainder": lambda net, x: net.layers(net.between(x, lambda p: p % 1)),
    "all in the kernel": lambda net, x: net.layers(net.blend(x)),
    "places by PyTorch": lambda net, x: net.layers(net.blend(x, place=lambda corner: corner.fmod(CELLS + 2))),
    "weights by PyTorch": lambda net, x: net.layers(net.blend(x, join=torch.cat)),
    "a mask": two_pieces,
    "a loop": recurrence,
}


@pytest.mark.parametrize("name", CODE)
def test_a_continuous_model_has_no_jump(name):
    check(Curve(CODE[name]), (torch.randn(8),), runs(SCAN if name == "a loop" else LINEAR))
