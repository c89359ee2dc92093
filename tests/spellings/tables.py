"""Layers on rows that are looked up in tables. The fused op reads the tables itself."""

import torch
import torch.nn.functional as F
from casebook import entry, variants
from expectations import LINEAR, never, runs, summaries
from tables import HEIGHT, LOOKUPS, WIDTH, looking_up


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


def _messages(net, x, i, j):
    nodes = net.first(x).tanh()
    sent = net.pair(torch.cat([nodes[i % len(x)], nodes[j % len(x)]], 1)).relu()
    return net.first(torch.zeros_like(x).index_add(0, j % len(x), sent))


@variants({"message passing": _messages}, runs(LINEAR, 3), never(LOOKUPS), runs("aten::index_add", 1), one_in=1)
def between_regions(code):
    return looking_up(code)
