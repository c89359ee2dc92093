"""Code that looks like work on small matrices in a row, and values at which that could go wrong."""

import torch
from along_rows import WIDTH, Between, grid, inputs
from casebook import variant, variants
from expectations import LINEAR, runs
from scaffolds import Net


def _solved(matrix, given, **keywords):
    return torch.linalg.solve_triangular(matrix, given, upper=False, **keywords)


def _diagonal(h):
    return (2 + h.cos()).diag_embed()


def _written(x, i, j):
    y = x.clone(memory_format=torch.contiguous_format)
    y[:, i, j] = x.flatten(1)[:, : len(j)].sin()
    return y


# As many rows as columns, so that no shape tells the two apart.
LOOK_ALIKES = {
    "a triangle of the batch": lambda net, h: h.tril(),
    "a triangle across the rows": lambda net, h: grid(h).transpose(0, 1).triu().transpose(0, 1),
    "a diagonal across the rows": lambda net, h: h.T.diag_embed()[:3].transpose(0, 1),
    "the diagonal of the batch": lambda net, h: h * h.diag(),
    "a diagonal that is the same in all rows": lambda net, h: net.vector.expand_as(h).diag_embed() @ h[..., None],
    "a system of the rows": lambda net, h: _solved(_diagonal(net.vector) + 0.1, h),
    "a system with many unknowns": lambda net, h: _solved(_diagonal(h) + 0.1, h[..., None]),
    "one right-hand side for all rows": lambda net, h: _solved(_diagonal(h[:, :4]) + 0.1, net.vector.view(4, 3)),
    "places across the rows": lambda net, h: _written(grid(h).permute(1, 0, 2), *net.pairs),
    "places that broadcast": lambda net, h: _written(grid(h), net.pairs[0, -1:], net.pairs[1, 3:]),
    "places from the end": lambda net, h: _written(grid(h), net.pairs[0] - 3, net.pairs[1] - 4),
    "distances among the rows": lambda net, h: torch.cdist(h, h.sin() + 3),
    "distances in another norm": lambda net, h: torch.cdist(h, net.vector.expand(2, -1), p=3),
}


@variants(LOOK_ALIKES, runs(LINEAR), one_in=2)
def look_alikes(function):
    return Between(lambda net, h, x, label: (function(net, h[:WIDTH]).tanh(),)), inputs(WIDTH)


UNREAD = {
    "tril": lambda matrix: matrix.tril(),
    "a system": lambda matrix: _solved(matrix + _diagonal(matrix[:, :, 0]), matrix[:, :, :1]),
}


@variants(UNREAD, runs(LINEAR, 1), one_in=1)
def nan_in_the_other_triangle(function):
    def body(net, h, x, label):
        return (function(0.3 * h[:, :9].view(-1, 3, 3) + torch.full((3, 3), torch.nan, device=h.device).triu(1)),)

    return Between(body), inputs()


@variants({"by a product": 30, "by differences": 5}, runs(LINEAR), one_in=1)
def a_distance_of_zero_passes_no_gradient(rows):
    def body(net, x):
        return torch.cdist(net.first(x).relu() * 0, torch.cat([net.w * 0, net.w]))

    return Net(body, w=(2, Net(body).first.out_features)), (torch.randn(rows, 6),)


@variant(runs(LINEAR), precision=torch.bfloat16)
def distances_under_autocast():
    def body(net, h, x, label):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
            return (torch.cdist(h, net.vector.expand(3, -1)),)

    return Between(body), inputs(30)


@variant(runs(LINEAR))
def a_triangle_that_keeps_nothing():
    return Between(lambda net, h, x, label: (grid(h).triu(WIDTH) + grid(h).tril(-WIDTH)).cos().flatten(1) * h), inputs()


@variants({"lower": False, "upper": True}, runs(LINEAR, 1), one_in=1)
def a_singular_system(upper):
    def body(net, x, matrix, given):
        h = net.first(x)[:, :4, None]
        return torch.linalg.solve_triangular(matrix, given + (h - h.detach()), upper=upper)

    return Net(body), (torch.randn(40, 6), torch.randint(3, (40, 4, 4)).float(), torch.randint(3, (40, 4, 1)).float())
