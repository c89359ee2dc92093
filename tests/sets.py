"""A model of sets, for the cases in spellings/ and hazards/."""

import torch
from torch import nn

SETS, WIDTH = 5, 12
POOLS = "aten::(sum|mean|amax|amin|max|min)"


class OnSets(nn.Module):
    def __init__(self, code, members):
        super().__init__()
        self.code, self.first, self.second = code, nn.Linear(3, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.joined, self.head = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.register_buffer("positions", torch.randn(members, WIDTH))

    def forward(self, points, context):
        return self.head(self.code(self, self.first(points).tanh(), context))


def on_sets(code, members=32):
    """`code(net, h, context)` gets a layer's results for each member of each set, and a vector for each set."""
    return OnSets(code, members), (torch.randn(SETS, members, 3), torch.randn(SETS, WIDTH))
