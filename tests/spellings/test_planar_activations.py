"""Planar flows with other activations than tanh, and their inverses. All of each runs in one op."""

import pytest
import torch
import torch.nn.functional as F
from models import corrected, planar
from support import check_agrees, forward_ops, fused_calls, report_on

# Each with its derivative.
ACTIVATIONS = {
    "leaky": (lambda x: F.leaky_relu(x, 0.2), lambda x: (x < 0) * (0.2 - 1.0) + 1.0),
    "leaky by where": (F.leaky_relu, lambda x: torch.where(x > 0, 1, 0.01)),
    "elu": (F.elu, lambda x: torch.where(x > 0, torch.ones_like(x), x.exp())),
    "elu by masks": (F.elu, lambda x: (x > 0).type_as(x) + (x <= 0).type_as(x) * x.exp()),
    "sigmoid": (torch.sigmoid, lambda x: x.sigmoid() * (1 - x.sigmoid())),
    "softplus": (F.softplus, torch.sigmoid),
}


def check_fuses_whole(model, inputs):
    check_agrees(model, inputs)
    assert fused_calls(forward_ops(model, inputs)) == 1
    assert not report_on(model, inputs).coverage.left


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_other_activations(name):
    function, derivative = ACTIVATIONS[name]

    def step(z, w, u, b):
        u, height = corrected(w, u), z @ w + b
        return z + function(height)[:, None] * u, torch.log(torch.abs(1 + (w @ u) * derivative(height)))

    check_fuses_whole(*planar(step, steps=2))


def inverse_step(z, w, u, b):
    height = (w * z).sum(1) + b
    scaled = ACTIVATIONS["leaky"][1](height)[:, None] * corrected(w, u)
    stretch = 1 + (w * scaled).sum(1)
    return z - scaled * (height / stretch)[:, None], -stretch.abs().log()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dim", [6, 1])
def test_the_inverse_of_a_leaky_flow(dim):
    check_fuses_whole(*planar(inverse_step, dim=dim))


def test_an_inverse_whose_scaled_direction_is_returned_runs_unfused():
    def step(z, w, u, b):
        height = z @ w + b
        scaled = torch.where(height < 0, 0.2, 1.0)[:, None] * u
        return z - scaled * (height / (1 + scaled @ w))[:, None], scaled

    model, inputs = planar(step, steps=1)
    check_agrees(model, inputs)
    assert fused_calls(forward_ops(model, inputs)) == 0
    assert any("also needed by" in miss.reason for miss in report_on(model, inputs).misses)
