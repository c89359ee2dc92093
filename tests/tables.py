"""A model with tables, for the cases in spellings/ and hazards/."""

import torch
from torch import nn

ROWS, HEIGHT, WIDTH = 37, 50, 12
LOOKUPS = "aten::(embedding|index|index_select)"
SCATTERS = "aten::(index_add|index_put|index_reduce|scatter_add|scatter_reduce)_?"


class LookingUp(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code = code
        self.table, self.other = (nn.Parameter(torch.randn(HEIGHT, WIDTH)) for _ in range(2))
        self.register_buffer("memory", torch.randn(HEIGHT, WIDTH))
        self.first, self.pair, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x, i, j):
        return self.head(self.code(self, x, i, j).tanh())


def looking_up(code):
    """`code(net, x, i, j)` gets a matrix, and two indices for each of its rows."""
    return LookingUp(code), (torch.randn(ROWS, WIDTH), *(torch.randint(HEIGHT, (ROWS,)) for _ in range(2)))


def scattering(code):
    """`code(rows, j)` gets a layer's results, and an index for each."""
    return looking_up(lambda net, x, i, j: code(net.first(x).tanh(), j))


def zeros(like):
    return like.new_zeros(HEIGHT, WIDTH)


def spread(index, like):
    return index.view(-1, 1).expand_as(like)
