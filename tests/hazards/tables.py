"""Lookups that a fused op must leave to PyTorch, or whose tables change."""

import torch
import torch.nn.functional as F
from casebook import variants
from expectations import LINEAR, runs
from tables import LOOKUPS, WIDTH, looking_up


def _table_overwritten(net, x, i, j):
    rows = net.memory[i]
    net.memory.mul_(0.5)
    return net.first(rows)


def _index_overwritten(net, x, i, j):
    rows = net.memory[i]
    i.copy_(j)
    return net.first(rows)


def _rows_overwritten(net, x, i, j):
    rows = net.memory[i]
    rows[::2].zero_()
    rows.T[1].add_(1)
    return net.first(rows)


def _hooked(net, x, i, j):
    rows = F.embedding(i, net.table)
    rows.register_hook(lambda grad: 3 * grad)
    return net.first(rows)


def _without_grad(net, x, i, j):
    with torch.no_grad():
        rows = F.embedding(i, net.table)
    return net.first(rows)


LEFT = {
    "the table is overwritten": _table_overwritten,
    "the index is overwritten": _index_overwritten,
    "the rows are overwritten": _rows_overwritten,
    "a hook": _hooked,
    "no_grad": _without_grad,
    "another reader": lambda net, x, i, j: (rows := F.embedding(i, net.table)).sort(0)[0] + net.first(rows),
    "scaled by frequency": lambda net, x, i, j: net.first(F.embedding(i % 3, net.table, scale_grad_by_freq=True)),
    "indices of 32 bits": lambda net, x, i, j: net.first(F.embedding(i.int(), net.table)),
    "columns": lambda net, x, i, j: net.first(net.table.T.index_select(1, i).T),
    "a transposed result": lambda net, x, i, j: net.first(F.embedding(i[:WIDTH], net.table).T),
    "fields as the inner axis": lambda net, x, i, j: net.pair(
        F.embedding(torch.stack([i, j], 1), net.table).mT.flatten(1)
    ),
    "half a row": lambda net, x, i, j: net.first(
        F.embedding(i, net.table.view(-1, 2 * WIDTH).repeat(2, 1)).view(-1, WIDTH)
    ),
    "a slice": lambda net, x, i, j: net.first(torch.cat(F.embedding(i, net.table).chunk(2, 1)[::-1], 1)),
    "one row for all": lambda net, x, i, j: net.first(x) + F.embedding(i[:1], net.table),
    "one column for all": lambda net, x, i, j: net.first(x) + F.embedding(i, net.table[:, :1]),
}


@variants(LEFT, runs(LINEAR), runs(LOOKUPS), one_in=3)
def left_to_pytorch(code):
    return looking_up(code)
