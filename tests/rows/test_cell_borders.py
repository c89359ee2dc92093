"""A kernel and PyTorch agree on the side of a step on which a value falls, although they round in other ways."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from expectations import LINEAR, check, runs
from loops import SCAN
from support import DEVICE, compiled, ops_run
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


def after_a_break(net, x):
    index = (x.sigmoid() * CELLS).long()[:, 0]
    torch._dynamo.graph_break()
    return net.layers(torch.lerp(net.table[index], net.table[index + 1], x.sigmoid() * CELLS % 1))


def attention(net, x):
    p, tokens = x[:49].view(7, 7).sigmoid() * CELLS, net.table[:56].view(2, 4, 7, 8)
    bias = torch.lerp(net.table[:, 0][p.long()], net.table[:, 0][p.long() + 1], p - p.floor())
    return (tokens @ tokens.mT + 9 * bias).softmax(-1) @ tokens


CODE = {
    "two spellings": lambda net, x: net.layers(net.between(x.detach(), lambda _: x.sigmoid() * CELLS % 1)),
    "a graph break": after_a_break,
    "attention": attention,
    "weights in another spelling": lambda net, x: net.layers(
        net.blend(x, place=lambda _: ((2 * x / 2).sigmoid() * CELLS).int().long() + net.ends)
    ),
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
    check(Curve(CODE[name]), (torch.randn(8),), runs({"a loop": SCAN, "attention": ".*attention.*"}.get(name, LINEAR)))


def _rows_picked(h, order):
    return (h.sigmoid() * 2**20).floor(), (h[order].sigmoid() * 2**20).long()[order]


def _largest_of_each_column(h, order):
    return (h.sigmoid() >= h.amax(0).sigmoid()).float(), h == h.amax(0)


def _sorted_columns(h, order):
    return (h.sigmoid() * 2**20).floor(), (h.sort(0)[0].sigmoid() * 2**20).floor().gather(0, h.argsort(0).argsort(0))


@pytest.mark.parametrize("code", [_rows_picked, _largest_of_each_column, _sorted_columns])
@torch.no_grad()
def test_two_spellings_of_a_value_after_a_layer_take_the_same_step(code):
    """A row fills a CPU's vectors, as eager's own sigmoid rounds what is left over in another way."""
    layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32)).to(DEVICE)
    x, order = torch.randn(300, 8, device=DEVICE), torch.arange(300, device=DEVICE).flip(0)

    @compiled
    def run(x):
        one, other = code(layers(x), order)
        return one, other, layers[2](one)

    one, other, _ = run(x)
    assert torch.equal(one, other.float())
    assert "fusion::linear_forward" in ops_run(lambda: run(x))


@torch.no_grad()
def test_a_position_after_a_layer_has_the_same_cell_after_a_break():
    layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16)).to(DEVICE)
    x = torch.randn(300, 8, device=DEVICE)

    @compiled
    def run(x):
        cells = ((h := layers(x)).sigmoid() * 2**20).floor()
        torch._dynamo.graph_break()
        return cells, (h.sigmoid() * 2**20).floor()

    assert torch.equal(*run(x))
    assert "fusion::linear_forward" in ops_run(lambda: run(x))


@pytest.mark.parametrize("cast", [lambda p: p, torch.Tensor.float], ids=["bfloat16", "float32"])
def test_steps_are_those_of_the_rounded_value_that_is_returned(cast):
    layers, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(DEVICE), torch.randn(500, 8)

    def steps(p):
        return p.floor(), p % 1, (p >= 8).to(p.dtype), p * F.one_hot(p.argmax(1), 4), p.long().to(p.dtype)

    def forward(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return (p := cast(layers(x) + 8)), *steps(p)

    run = compiled(forward)
    p, *found = run(x.to(DEVICE))
    assert all(map(torch.equal, found, steps(p)))
    assert "aten::floor" not in ops_run(lambda: run(x.to(DEVICE)))
