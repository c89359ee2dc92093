"""A recommender's pairwise products, for the cases in spellings/ and hazards/."""

import torch
from torch import nn

SAMPLES, HEIGHT, FIELDS, SIZE = 9, 11, 4, 6
VECTORS = FIELDS + 1
PAIRS = "fusion::linear_pairs_forward"


class Interacting(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code = code
        self.tables = nn.ModuleList(nn.Embedding(HEIGHT + i, SIZE) for i in range(FIELDS))
        self.table = nn.Parameter(torch.randn(FIELDS * HEIGHT, SIZE))
        self.register_buffer("memory", torch.randn(HEIGHT, SIZE))
        self.register_buffer("pairs", torch.tril_indices(VECTORS, VECTORS, -1))

    def forward(self, x, ids):
        return self.code(self, x, ids)

    def rows(self, ids):
        return [table(ids[:, i]) for i, table in enumerate(self.tables)]

    def stacked(self, x, ids):
        return torch.stack([x, *self.rows(ids)], 1)

    def picked(self, z):
        return z[:, self.pairs[0], self.pairs[1]]

    def interact(self, t):
        return self.picked(t @ t.mT)


def interacting(code, samples=SAMPLES):
    """`code(net, x, ids)` gets a dense vector of each sample, and an index for each of its fields."""
    return Interacting(code), (torch.randn(samples, SIZE), torch.randint(HEIGHT, (samples, FIELDS)))
