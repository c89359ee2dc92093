"""Loss functions that differentiate the model by its input, as a PINN's does."""

import copy
import warnings

import pytest
import torch
from support import DEVICE
from twins import ON_GPU, OPTIONS, adam, assert_close, mlp, plain_step

from fusion_backend import train_step


def residual(model, x, t):
    u = model(torch.cat([x, t], 1))
    u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x, x, torch.ones_like(u_x), create_graph=True)
    return (u_t + u * u_x - 0.1 * u_xx).square().mean() + (u - x.sin()).square().mean()


def on_the_arguments(model, x, t):
    x.requires_grad_()
    return residual(model, x, t.requires_grad_(True))


def on_copies(model, x, t):
    return residual(model, x.clone().requires_grad_(), t.detach().requires_grad_())


def after_a_write(model, x, t):
    return residual(model, x.clamp_(-1, 1).requires_grad_(), t.requires_grad_())


def after_a_read(model, x, t):
    constant = x.cos()
    return residual(lambda points: model(points) * constant, x.requires_grad_(), t.requires_grad_())


def on_a_new_tensor(model, x, t):
    return residual(model, x.requires_grad_(), torch.full_like(t, 0.5, requires_grad=True))


def train(loss, make_step, model):
    model, found = copy.deepcopy(model), []
    step = make_step(lambda x, t: loss(model, x, t), adam(model))
    torch.manual_seed(0)
    for _ in range(4):
        x, t = (torch.randn(32, 1, device=DEVICE) for _ in range(2))
        found += [step(x, t).detach(), x.requires_grad, x.grad]
    return found, model.state_dict()


@pytest.mark.parametrize("loss", [on_the_arguments, on_copies, after_a_write, after_a_read, on_a_new_tensor])
def test_requires_grad_inside_the_loss(loss, graphs):
    model = mlp(2, 16, 16, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = train(loss, lambda *x: train_step(*x, options=OPTIONS), model)
    assert_close(actual, train(loss, plain_step, model), 1e-3)
    said = [str(x.message) for x in caught if "fusion-backend" in str(x.message)]
    assert len(said) == (ON_GPU and not graphs()[1]), said
    if ON_GPU and loss is on_the_arguments:
        assert graphs() == (1, 2)
