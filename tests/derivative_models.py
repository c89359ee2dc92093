"""Models that differentiate a network by its input, for spellings/derivatives.py and hazards/derivatives.py."""

import torch
from torch import nn

ROWS, WIDTH = 19, 12


class Around(nn.Module):
    """`function(net, *inputs)` for a network with so many inputs and outputs."""

    def __init__(self, function, inputs=3, outputs=1, activation=nn.Tanh):
        super().__init__()
        self.function = function
        self.net = nn.Sequential(
            nn.Linear(inputs, WIDTH), activation(), nn.Linear(WIDTH, WIDTH), activation(), nn.Linear(WIDTH, outputs)
        )

    def forward(self, *inputs):
        return self.function(self.net, *inputs)


def points(count=1, width=3):
    return tuple(torch.randn(ROWS, width) for _ in range(count))


def scalar(net):
    """The network as a function of one sample, or the sum over all."""
    return lambda x: net(x).sum()


def gradient(net, x):
    return torch.func.grad(scalar(net))(x)


def by_autograd(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]
