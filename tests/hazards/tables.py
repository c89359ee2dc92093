"""Lookups and scatters that a fused op must leave to PyTorch, or whose tables change."""

import torch
import torch.nn.functional as F
from casebook import entry, variant, variants
from expectations import LINEAR, runs
from tables import HEIGHT, LOOKUPS, SCATTERS, WIDTH, looking_up, scattering, spread, zeros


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


def _computed_by_two_regions(net, x, i, j):
    rows = x * F.embedding(i, net.table).tanh()
    return net.first(rows) + (rows - x).square().sum()


LEFT = {
    "the table is overwritten": _table_overwritten,
    "the index is overwritten": _index_overwritten,
    "the rows are overwritten": _rows_overwritten,
    "a hook": _hooked,
    "no_grad": _without_grad,
    "another reader": lambda net, x, i, j: (rows := F.embedding(i, net.table)).sort(0)[0] + net.first(rows),
    "two regions": _computed_by_two_regions,
    "code on the rows that PyTorch needs too": lambda net, x, i, j: (
        net.first(rows := F.embedding(i, net.table).tanh()) + rows.sin().logcumsumexp(0)
    ),
    "scaled by frequency": lambda net, x, i, j: net.first(F.embedding(i % 3, net.table, scale_grad_by_freq=True)),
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


@variant(runs(LINEAR))
def a_lookup_before_a_sum_and_an_outer_product():
    def code(net, x, i, j):
        h = x[:1, :4, None] * net.table[:, :1][i[None, :4]].tanh()
        return net.first((h @ h.mT).view(1, -1)[:, :WIDTH]) + (h * x[1:2, :4, None]).sum(1)

    return looking_up(code)


BAGS = {
    "a maximum": lambda net, words: F.embedding_bag(words, net.table, mode="max"),
    "scaled by frequency": lambda net, words: F.embedding_bag(words % 3, net.table, scale_grad_by_freq=True),
}


@variants(BAGS, runs(LINEAR), runs("aten::_embedding_bag.*"), one_in=1)
def bag_left_to_pytorch(code):
    return looking_up(lambda net, x, i, j: net.first(code(net, torch.stack([i, j], 1))))


def _base_is_read_later(rows, j):
    base = zeros(rows)
    before = base[:, :1]
    base.index_add_(0, j, rows)
    return base + before


def _index_changes_first(rows, j):
    j.remainder_(7)
    return zeros(rows).index_add(0, j, rows)


NOT_SCATTERED = {
    "a base": lambda rows, j: torch.cat([rows, rows])[:HEIGHT].index_add(0, j, rows),
    "a base of ones": lambda rows, j: rows.new_ones(HEIGHT, WIDTH).index_add(0, j, rows),
    "alpha": lambda rows, j: zeros(rows).index_add(0, j, rows, alpha=2),
    "a mean": lambda rows, j: zeros(rows).scatter_reduce(0, spread(j, rows), rows, "mean", include_self=False),
    "a product": lambda rows, j: zeros(rows).scatter_reduce(0, spread(j, rows), rows, "prod", include_self=False),
    "a maximum with the base": lambda rows, j: zeros(rows).scatter_reduce(
        0, spread(j, rows), rows.round() + rows / 9, "amax"
    ),
    "an index for each column": lambda rows, j: zeros(rows).scatter_add(0, spread(j, rows) * (rows > 0), rows),
    "an index of fewer columns": entry(
        lambda rows, j: zeros(rows).scatter_add(0, spread(j, rows[:, :5]), rows), grad=False
    ),
    "an index of fewer rows": entry(lambda rows, j: zeros(rows).scatter_add(0, spread(j, rows)[:9], rows), grad=False),
    "a wider base": lambda rows, j: zeros(rows).scatter_add(0, spread(j, rows[:, :5]), rows[:, :5]),
    "an index from the rows": lambda rows, j: zeros(rows).index_add(0, rows.sort(0)[1][:, 0], rows),
    "one row for all": lambda rows, j: zeros(rows).index_put((j,), rows[0], accumulate=True),
    "an assignment": lambda rows, j: zeros(rows).index_put((torch.arange(len(j), device=j.device),), rows),
    "the base is read later": _base_is_read_later,
}


@variants(NOT_SCATTERED, runs(LINEAR), runs(SCATTERS), one_in=3)
def scatter_left_to_pytorch(code):
    return scattering(code)


def _overwritten_afterwards(rows, j):
    total = zeros(rows).index_add(0, j, rows)
    total[0] = 1
    return total


def _hooked_total(rows, j):
    total = zeros(rows).index_add(0, j, rows)
    total.register_hook(lambda grad: 3 * grad)
    return total + 1


CHANGING = {"the index": _index_changes_first, "the result": _overwritten_afterwards, "a hook": _hooked_total}


@variants(CHANGING, runs(LINEAR), one_in=1)
def scatter_beside_a_change(code):
    return scattering(code)
