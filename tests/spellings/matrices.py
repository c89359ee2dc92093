"""Small matrices in a row, Gaussians with a full covariance, and distances to a few points."""

import torch
import torch.nn.functional as F
from along_rows import Between, grid, inputs
from casebook import entry, variants
from expectations import LINEAR, never, only_views, runs
from torch import distributions as D
from torch import nn

WHOLE = [runs(LINEAR, 1), only_views("flatten", "unflatten", "mT", "movedim", "diagonal")]


def _square(h):
    return h[:, :9].view(-1, 3, 3)


def _factor(h):
    """Of a covariance."""
    return _square(h).tril(-1) + torch.diag_embed(F.softplus(_square(h).diagonal(0, 1, 2)))


def _from_its_triangle(net, h):
    factor = h.new_zeros(len(h), 3, 3)
    factor[:, net.pairs[0], net.pairs[1]] = h[:, :6]
    return factor @ factor.mT


def _solved(h, **keywords):
    matrix = 0.3 * _square(h) + torch.diag_embed(2 + h[:, 9:].cos())
    return torch.linalg.solve_triangular(matrix, grid(h) if keywords.get("left", True) else grid(h).mT, **keywords)


def _gaussian(mean, factor):
    return D.MultivariateNormal(mean, scale_tril=factor, validate_args=False)


MATRICES = {
    "tril": lambda net, h, x: grid(h).tril(),
    "triu with an offset": lambda net, h, x: grid(h).mT.triu(-1).exp(),
    "diag_embed": lambda net, h, x: torch.diag_embed(h[:, :3]) @ grid(h),
    "diag_embed in other dims": lambda net, h, x: torch.diag_embed(grid(h), -1, 3, 1),
    "a triangle that is filled": lambda net, h, x: _from_its_triangle(net, h),
    "a lower system": lambda net, h, x: _solved(h, upper=False),
    "an upper system with a unit diagonal": lambda net, h, x: _solved(h, upper=True, unitriangular=True),
    "a system from the right": lambda net, h, x: _solved(h, upper=True, left=False),
    "a covariance for each row": lambda net, h, x: _gaussian(h[:, 9:], _factor(h)).log_prob(x[:, :3]).mean(),
    "a shared covariance": lambda net, h, x: _gaussian(h[:, :6], net.vector[:6].exp().diag()).log_prob(x)[:, None],
    "an entropy": lambda net, h, x: _gaussian(h[:, 9:], _factor(h)).entropy().mean(),
}


@variants(MATRICES, WHOLE, one_in=3)
def in_a_row(body):
    return Between(lambda net, h, x, label: body(net, h, x)), inputs()


class Prototypes(nn.Module):
    def __init__(self, count, keywords):
        super().__init__()
        self.keywords, self.first, self.points = keywords, nn.Linear(6, 8), nn.Parameter(torch.randn(count, 8))

    def forward(self, x, label):
        return F.cross_entropy(-torch.cdist(self.first(x), self.points, **self.keywords), label)


DISTANCES = {
    "by a product": entry(40, 10, {}),
    "to many points": entry(7, 50, {}),
    "by differences": entry(7, 10, {}),
    "L1": entry(40, 10, {"p": 1}),
}


@variants(DISTANCES, runs(LINEAR, 1), never("aten::(cdist|mm|matmul)"), one_in=2)
def cdist(rows, count, keywords):
    return Prototypes(count, keywords), inputs(rows)
