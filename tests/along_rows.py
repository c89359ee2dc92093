"""A model with any code between two layers, or after the first."""

import torch
from torch import nn

ROWS, WIDTH = 21, 12


class Between(nn.Module):
    """`body(net, h, x, label)` gets the first layer's result, its input, and labels below 4."""

    def __init__(self, body):
        super().__init__()
        self.body, self.first = body, nn.Linear(6, WIDTH)
        self.vector, self.scalar = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.tensor(0.3))
        self.order, self.weights = nn.Buffer(torch.randperm(WIDTH) - 3), nn.Buffer(torch.rand(WIDTH) + 0.5)
        self.edges, self.pairs = nn.Buffer(torch.linspace(-1, 1, 7)), nn.Buffer(torch.tril_indices(3, 3))
        with torch.no_grad():
            y = body(self, torch.rand(ROWS, WIDTH), *inputs())
        has_rows = isinstance(y, torch.Tensor) and y.dim() > 1
        self.last = nn.Linear(y[0].numel(), 5) if has_rows else None

    def forward(self, x, label):
        y = self.body(self, self.first(x), x, label)
        return self.last(y.flatten(1)) if self.last else y


def inputs(rows=ROWS):
    return torch.randn(rows, 6), torch.randint(4, (rows,))


def grid(h):
    return h.unflatten(1, (3, 4))
