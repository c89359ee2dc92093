"""Layers on rows that are looked up in tables. The fused op reads the tables itself, and sums rows by index."""

import torch
import torch.nn.functional as F
from casebook import entry, variant, variants
from expectations import LINEAR, never, runs, summaries
from tables import HEIGHT, LOOKUPS, SCATTERS, WIDTH, looking_up, scattering, spread, zeros


def _edge_conv(net, x, i, j):
    own = net.table.index_select(-2, i)
    return net.pair(torch.cat([own, net.table.index_select(-2, j) - own], -1))


def _scaled(net, x, i, j):
    rows = F.embedding(i, net.table)
    rows *= WIDTH**0.5
    return net.first(rows)


CODE = {
    "an embedding": lambda net, x, i, j: net.first(F.embedding(i, net.table)),
    "a padding row": lambda net, x, i, j: net.first(F.embedding(i % 3, net.table, padding_idx=1)),
    "a padding row from the end": lambda net, x, i, j: net.first(F.embedding(HEIGHT - 1 - i % 3, net.table, -1)),
    "indices of 32 bits": lambda net, x, i, j: net.first(F.embedding(i.int(), net.table)),
    "a subscript": lambda net, x, i, j: net.first(net.table[i]),
    "a subscript and a colon": lambda net, x, i, j: net.first(net.table[i, :]),
    "negative indices": lambda net, x, i, j: net.first(net.table[i - HEIGHT // 2]),
    "index_select": lambda net, x, i, j: net.first(torch.index_select(net.table, 0, i)),
    "both ends of an edge": lambda net, x, i, j: net.pair(torch.cat([net.table[i], net.table[j]], 1)),
    "edge conv": _edge_conv,
    "a product of two tables": lambda net, x, i, j: net.first(F.embedding(i, net.table) * F.embedding(j, net.other)),
    "beside an input": lambda net, x, i, j: net.pair(torch.cat([x, F.embedding(i, net.table)], -1)),
    "added after a layer": lambda net, x, i, j: net.first(x) + F.embedding(i, net.table),
    "a residual": lambda net, x, i, j: (rows := net.table[i]) + net.first(rows).tanh(),
    "several fields": lambda net, x, i, j: net.pair(F.embedding(torch.stack([i, j], 1), net.table).flatten(1)),
    "tokens": lambda net, x, i, j: net.first(F.embedding(torch.stack([i, j]), net.table)),
    "a strided index": lambda net, x, i, j: net.first(F.embedding(torch.stack([i, j], 1)[:, 1], net.table)),
    "a transposed table": lambda net, x, i, j: net.first(net.table.T.contiguous().T[i]),
    "an input as the table": lambda net, x, i, j: net.first(x[i % len(x)]),
    "a frozen table": lambda net, x, i, j: net.first(F.embedding(i, net.table.detach())),
    "one use without a gradient": lambda net, x, i, j: net.first(net.table[i].detach() * net.table[j]),
    "scaled in place": _scaled,
    "a norm": lambda net, x, i, j: net.first(F.layer_norm(net.table[i], (WIDTH,))),
    "a softmax": lambda net, x, i, j: net.first(F.embedding(i, net.table).softmax(-1)),
    "dynamic sizes": entry(lambda net, x, i, j: net.pair(torch.cat([x[i % 5], x[j % 5]], 1)), dynamic=True),
}


@variants(CODE, runs(LINEAR, 1), never(LOOKUPS), summaries("2 layers.* lookup.*"), one_in=3)
def lookup(code):
    return looking_up(code)


@variant(never(LOOKUPS), summaries("1 layer, 1 lookup and 1 pool.*", ".*"))
def lookup_before_a_maximum():
    return looking_up(lambda net, x, i, j: net.first(net.table[torch.stack([i, j], 1)]).max(1)[0])


def _messages(net, x, i, j):
    nodes = net.first(x).tanh()
    sent = net.pair(torch.cat([nodes[i % len(x)], nodes[j % len(x)]], 1)).relu()
    return net.first(torch.zeros_like(x).index_add(0, j % len(x), sent))


@variants({"message passing": _messages}, runs(LINEAR, 3), never(LOOKUPS), never(SCATTERS), one_in=1)
def between_regions(code):
    return looking_up(code)


def _in_place(rows, j):
    total = torch.zeros(HEIGHT, WIDTH, dtype=rows.dtype, device=rows.device)
    total.index_add_(0, j, rows)
    return total


def _extreme(kind, filling=0.0, **keywords):
    def code(rows, j):
        base = rows.new_full((HEIGHT, WIDTH), filling)
        return base.scatter_reduce_(0, spread(j, rows), rows, kind, **keywords).clamp(-9, 9)

    return entry(code, grad=not keywords.get("include_self", True))


def _ties(rows, j):
    steps = rows + (rows.round() - rows).detach()
    return zeros(rows).scatter_reduce(0, spread(j % 9, rows), steps, "amax", include_self=False)


SCATTERED = {
    "index_add": entry(lambda rows, j: zeros(rows).index_add(0, j, rows), expects=summaries(".* 1 scatter.*", ".*")),
    "in place": _in_place,
    "scatter_add": lambda rows, j: zeros(rows).scatter_add_(0, spread(j, rows), rows),
    "scatter_reduce": lambda rows, j: zeros(rows).scatter_reduce(0, spread(j, rows), rows, "sum", include_self=False),
    "index_put": lambda rows, j: zeros(rows).index_put_((j - HEIGHT // 2,), rows, accumulate=True),
    "heads": lambda rows, j: rows.new_zeros(HEIGHT, 3, 4).index_add(0, j, rows.view(-1, 3, 4)).flatten(1),
    "weighted": lambda rows, j: zeros(rows).index_add(0, j, rows * j[:, None].float().sin()),
    "both ends": lambda rows, j: zeros(rows).index_add(0, j, rows) - zeros(rows).index_add(0, j.flip(0), rows),
    "a softmax's weights": lambda rows, j: (
        rows.new_zeros(HEIGHT).index_add(0, j, rows.sum(1).exp())[:, None] + zeros(rows)
    ),
    "the rows go on too": lambda rows, j: zeros(rows).index_add(0, j, rows) + rows.amax(0),
    "a maximum": _extreme("amax", include_self=False),
    "a minimum": _extreme("amin", 0.5, include_self=False),
    "a maximum with ties": _ties,
    "a maximum with the base": _extreme("amax", 0.25),
    "a maximum from -inf": _extreme("amax", -torch.inf),
    "dynamic sizes": entry(lambda rows, j: torch.zeros_like(rows).index_add(0, j % len(rows), rows), dynamic=True),
}


@variants(SCATTERED, runs(LINEAR), never(SCATTERS), one_in=2)
def scatter(code):
    return scattering(code)


def _few(rows, j, call, *arguments, base=lambda rows: rows[:9].sin(), **keywords):
    """To nine places, of which the last gets no row."""
    index = spread(j % 8, rows) if call.startswith("scatter") else j % 8
    return getattr(base(rows), call)(0, index, rows, *arguments, **keywords)


ONTO_A_BASE = {
    "index_add": lambda rows, j: _few(rows, j, "index_add"),
    "in place": lambda rows, j: _few(rows, j, "index_add_", base=lambda rows: rows[:9] * 2),
    "scatter_add": lambda rows, j: _few(rows, j, "scatter_add"),
    "ones": lambda rows, j: _few(rows, j, "scatter_reduce", "sum", base=lambda rows: rows.new_ones(9, WIDTH)),
    "a mean": lambda rows, j: _few(rows, j, "scatter_reduce", "mean", include_self=False),
    "a mean with the base": lambda rows, j: _few(rows, j, "index_reduce", "mean"),
    "a mean of heads": lambda rows, j: _few(rows.view(-1, 3, 4), j, "index_reduce", "mean").flatten(1),
    "dynamic sizes": entry(lambda rows, j: _few(rows, j, "scatter_reduce", "mean"), dynamic=True),
}


@variants(ONTO_A_BASE, summaries(".* 1 scatter.*", ".*"), one_in=2)
def scatter_onto_a_base(code):
    return scattering(code)


def _gin(net, x, i, j):
    sent = net.table.index_select(-2, i)
    return net.first(1.1 * net.table + zeros(x).scatter_add_(0, spread(j, sent), sent))


def _gcn(net, x, i, j):
    sent = x[:, 0].view(-1, 1) * net.first(net.table).index_select(0, i)
    return zeros(x).scatter_add_(0, spread(j, sent), sent)


@variants({"gin": _gin, "gcn": _gcn}, runs(LINEAR), never(LOOKUPS), never(SCATTERS), one_in=1)
def no_layer_on_the_edges(code):
    return looking_up(code)
