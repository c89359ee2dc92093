"""A layer with few inputs is one step finer than the others, in every kind of kernel."""

import copy
from itertools import pairwise

import pytest
import torch
from support import ALWAYS, DEVICE, compiled, ops_run
from torch import nn

MANY = 1 << 16 if DEVICE == "cuda" else 500


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
    yield
    torch.set_float32_matmul_precision("highest")


class FirstAndLast(nn.ModuleList):
    def forward(self, *pieces):
        x = first = self[0](torch.cat(pieces, 1)).relu()
        for layer in self[1:]:
            x = layer(x).relu()
        return first, x


def error(result, truth):
    return ((result - truth).norm() / truth.norm()).item()


def errors(rows, pieces, widths):
    model = FirstAndLast(nn.Linear(*x) for x in pairwise((sum(pieces), *widths))).to(DEVICE)
    inputs, run = [torch.randn(rows, n, device=DEVICE) for n in pieces], compiled(model)
    with torch.no_grad():
        results, truths = run(*inputs), copy.deepcopy(model).double()(*(x.double() for x in inputs))
        assert "fusion::linear_forward" in ops_run(lambda: run(*inputs))
    return map(error, results, truths)


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize(
    ("rows", "pieces", "widths"),
    [
        (37, [2], (64, 64, 3)),
        (300, [1, 1, 1, 1], (256, 256, 8)),
        (MANY, [3], (32, 32, 1)),
        (MANY, [2], (128, 128, 128, 3)),
        (MANY + 5, [13, 3], (256, 256, 256, 3)),
        (3000, [5], (512, 512, 3)),
    ],
)
def test_under_tf32_it_has_float32s_precision(rows, pieces, widths):
    first, last = errors(rows, pieces, widths)
    assert first < 1e-6 and last < 3e-3


@pytest.mark.parametrize(("rows", "pieces"), [(19, [1]), (19, [3]), (300, [2, 1, 1, 3]), (5000, [16]), (1000, [11])])
def test_in_a_small_network_it_rounds_as_a_sum_in_float32_does(rows, pieces):
    first, last = errors(rows, pieces, (40, 12, 12, 2))
    assert first < 1e-7 and last < 1e-6


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(30 * x)


@pytest.mark.parametrize("options", [ALWAYS, pytest.param(None, marks=pytest.mark.gpu)])
def test_a_siren_of_convolutions_is_as_near_the_truth_as_with_an_exact_first_layer(options):
    """By default, cuDNN may use TF32. Rounded coordinates would give an error of 2e-3."""
    first, *others = (nn.Conv2d(*x, 1) for x in pairwise((2, 64, 64, 3)))
    nn.init.uniform_(first.weight, -0.5, 0.5)
    nn.init.uniform_(others[0].weight, -0.01, 0.01)
    nn.init.zeros_(others[0].bias)
    model = nn.Sequential(first, Sine(), others[0], Sine(), others[1]).to(DEVICE)
    x = torch.rand(1, 2, MANY // 250, 250, device=DEVICE) * 2 - 1

    def results(run, model, x):
        y = run(x)
        return y, *torch.autograd.grad(y.square().mean(), model.parameters())

    wide, run = copy.deepcopy(model).double(), compiled(model, options)
    assert max(map(error, results(run, model, x), results(wide, wide, x.double()))) < 1.2e-3
    assert "fusion::linear_forward" in ops_run(lambda: run(x))
