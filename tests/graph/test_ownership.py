"""Graphs whose views are unusual."""

import torch
from support import DEVICE, compiled
from torch import nn


def test_a_product_with_a_complex_number_of_python_s():
    """Its derivative conjugates the number, by an op that is otherwise a view."""
    layer, x = nn.Linear(6, 8, device=DEVICE), torch.randn(7, 6, device=DEVICE)

    def loss(x):
        return torch.exp(2j * layer(x).tanh()).real.sum()

    run = compiled(loss, {"fuse": "always", "remainder": "eager"})
    torch.testing.assert_close(*(torch.autograd.grad(f(x), layer.weight) for f in (run, loss)))
