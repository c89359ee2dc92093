"""Loops that collect their results in a tensor as they go. The loop's op gives that tensor."""

import torch
from casebook import entry, variants
from expectations import never, runs
from loops import SCAN, TURNS, looping


def _filled(net, h, x):
    found = h.new_empty(TURNS, *h.shape)
    for t in range(TURNS):
        found[t] = h = net.step(h, x[t])
    return found


def _filled_by_rows(net, h, x):
    found = h.new_zeros(len(h), TURNS, 3)
    for t in reversed(range(TURNS)):
        found[:, t, :] = net.head(h := net.step(h, x[t]))
    return found.view(-1, 3).tanh()


def _read_back(net, h, x):
    path = h.new_zeros(TURNS + 1, *h.shape)
    path[0] = h
    for t in range(TURNS):
        path[t + 1] = path[t] + 0.1 * net.step(path[t], x[t])
    return path


def _growing(net, h, x):
    found = h[:, None]
    for each in x:
        found = torch.cat([found, (h := net.step(h, each))[:, None]], 1)
    return found


def _growing_in_front(net, h, x):
    found = h.new_empty(0)
    for each in x:
        found = torch.cat([h := net.step(h, each), found])
    return found


def _autoregressive(net, h, x):
    found = torch.stack([h.sin(), h], 1)
    for each in x:
        found = torch.cat([found, net.step(found[:, -1], each).unsqueeze(1)], 1)
    return found


HISTORIES = {
    "filled": _filled,
    "filled by rows": _filled_by_rows,
    "read back": entry(_read_back, grad=False),
    "a growing cat": _growing,
    "a cat that grows in front": _growing_in_front,
    "autoregressive": _autoregressive,
}


@variants(HISTORIES, runs(SCAN, 1), never("aten::(select_scatter|addmm|mm)"), one_in=2)
def history(code):
    return looping(code)
