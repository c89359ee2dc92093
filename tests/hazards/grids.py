"""Interpolations of which a fused op must leave a part to PyTorch."""

import torch
from casebook import variants
from expectations import LINEAR, runs
from grids import SIZE, field, hashed, trilinear


def _weights_that_learn(net, index, w):
    return trilinear(net, index, w * net.head.bias[:3])


def _index_overwritten(net, index, w):
    index[:, 1].zero_()
    return trilinear(net, index, w)


def _points_overwritten(net, index, w):
    features = trilinear(net, index, w)
    net.points.mul_(0.5)
    return features


def _rows_read_again(net, index, w):
    rows = net.table[index]
    return (rows * w[..., :1]).sum(2) + rows.sort(2)[0][:, :, 0]


BLENDS = {
    "weights that learn": _weights_that_learn,
    "the index is overwritten": _index_overwritten,
    "the points are overwritten": _points_overwritten,
    "the rows are read again": _rows_read_again,
    "a weight for each feature": lambda net, index, w: (net.table[index] * w[..., :2]).sum(2),
    "two lookups": lambda net, index, w: (net.table[index] * net.table[index // 2]).sum(2),
    "a sum of the features": lambda net, index, w: net.table[index[..., :2]].sum(3),
    "one level for all": lambda net, index, w: (net.table[index[:, :1]] * w[..., :1]).sum(2),
    "corners in another order": lambda net, index, w: trilinear(net, index, w.flip(2)),
    "noise": lambda net, index, w: trilinear(net, index, w + 0 * torch.rand_like(w)),
}


@variants(BLENDS, runs(LINEAR), one_in=3)
def blend(code):
    return field(blend=code)


PLACES = {
    "a negative modulus": lambda net, corner: -(hashed(net, corner) % -SIZE),
    "a division toward zero": lambda net, corner: torch.div(corner[..., 0] - 9, 2, rounding_mode="trunc"),
    "a constant beyond doubles": lambda net, corner: corner[..., 0] * (2**61 + 1) % (SIZE - 1),
    "a large bound": lambda net, corner: (corner[..., 0] * 2**26 + 1).clamp(min=2**24 + 1) % (SIZE - 1),
    "a large choice": lambda net, corner: torch.where(corner[..., 0] > 0, net.primes[1], net.primes[2]) % SIZE,
    "through floats": lambda net, corner: (corner[..., 1] * net.primes[1]).float().long() % SIZE,
}


@variants(PLACES, runs(LINEAR), one_in=2)
def place(code):
    return field(place=code)
