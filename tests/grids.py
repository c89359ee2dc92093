"""A field that interpolates in a grid, for the cases in spellings/ and hazards/."""

import itertools

import torch
from torch import nn

ROWS, LEVELS, FEATURES, SIZE = 37, 3, 2, 512
PRIMES = 1, 2654435761, 805459861


class Field(nn.Module):
    def __init__(self, place, blend):
        super().__init__()
        self.place, self.blend = place, blend
        self.table, self.head = nn.Parameter(torch.randn(LEVELS * SIZE, FEATURES)), nn.Linear(LEVELS * FEATURES, 5)
        self.register_buffer("points", 2 * torch.rand(ROWS, 3) - 0.5)  # which needs no gradient
        self.register_buffer("scales", torch.tensor([2.0, 3.5, 5.0]))
        self.register_buffer("offsets", SIZE * torch.arange(LEVELS))
        self.register_buffer("corners", torch.tensor(list(itertools.product((0, 1), repeat=3))))
        self.register_buffer("primes", torch.tensor(PRIMES))
        self.register_buffer("strides", torch.tensor([64, 8, 1]))

    def forward(self, shift):
        scaled = self.points[:, None] * self.scales[:, None]
        cell = scaled.floor()
        inside = (scaled - cell)[:, :, None]
        index = self.place(self, cell.long()[:, :, None] + self.corners) + self.offsets[:, None]
        weights = torch.where(self.corners == 1, inside, 1 - inside)
        return (self.head(self.blend(self, index, weights).flatten(1)) + shift).tanh()


def hashed(net, corner):
    return (corner[..., 0] ^ (corner[..., 1] * PRIMES[1]) ^ (corner[..., 2] * PRIMES[2])) % SIZE


def trilinear(net, index, weights):
    return (net.table[index] * weights.prod(-1, keepdim=True)).sum(2)


def field(place=hashed, blend=trilinear):
    """`place(net, corner)` gets [rows, levels, corners, 3]. `blend(net, index, weights)` gives the features."""
    return Field(place, blend), (torch.randn(ROWS, 5),)
