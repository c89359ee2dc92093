"""Ways to order a row's values in which ties come out as in eager. Each is one fused op."""

import torch
from along_rows import Between, grid, inputs
from casebook import variants
from expectations import LINEAR, only_views, runs


def _best_experts(h):
    values, places = h.sort(dim=1, descending=True, stable=True)
    return torch.zeros_like(h).scatter(1, places[:, :2], values[:, :2].softmax(1))


RANKS = {
    "a stable sort": lambda h: h.sort(dim=1, stable=True).values,
    "a stable sort of components": lambda h: grid(h).sort(dim=1, descending=True, stable=True).values,
    "a stable sort of two": lambda h: h.view(-1, 6, 2).sort(stable=True).values,
    "a stable argsort": lambda h: h.sin().gather(1, h.argsort(dim=1, stable=True)),
    "the best experts": _best_experts,
    "a sort without a gradient": lambda h: h * h.detach().sort().values,
    "a mask from topk": lambda h: h.masked_fill(h < h.topk(3).values[:, -1:], -torch.inf).softmax(1),
    "the smallest": lambda h: h[:, :1] * h.detach().topk(1, largest=False).values,
    "kthvalue": lambda h: grid(h) - grid(h).detach().kthvalue(3, 2, keepdim=True).values,
    "a median": lambda h: h[:, :4] - grid(h).detach().median(1).values,
}


@variants(RANKS, runs(LINEAR, 1), only_views("flatten", "unflatten"), one_in=3)
def along_a_row(function):
    return Between(lambda net, h, x, label: function(h)), inputs()
