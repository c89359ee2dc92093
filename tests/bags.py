"""Bags of looked-up rows, for the cases in spellings/ and hazards/."""

import torch
import torch.nn.functional as F
from torch import nn

HEIGHT, WIDTH, PLACES = 11, 6, 23
OFFSETS = [0, 0, 3, 4, 4, 17, 23]  # with empty bags at both ends
BAGS, EAGERS_BAGS = "fusion::linear_bags_forward", "aten::_embedding_bag.*"


class Bagging(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code = code
        self.bags = nn.ModuleList(nn.EmbeddingBag(HEIGHT + i, WIDTH, mode="sum") for i in range(3))
        self.table, self.other = (nn.Parameter(torch.randn(HEIGHT, WIDTH)) for _ in range(2))
        self.wide = nn.Parameter(torch.randn(HEIGHT, 2 * WIDTH))
        self.register_buffer("memory", torch.randn(HEIGHT, WIDTH))
        self.register_buffer("offsets", torch.tensor(OFFSETS))

    def forward(self, x, ids):
        return self.code(self, x, ids)

    def bag(self, places, table=None, **options):
        return F.embedding_bag(places, self.table if table is None else table, self.offsets, **options)


def bagging(code):
    """`code(net, x, ids)` gets a number and three indices for each place."""
    return Bagging(code), (torch.randn(PLACES), torch.randint(HEIGHT, (3, PLACES)))
