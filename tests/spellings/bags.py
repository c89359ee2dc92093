"""Calls of `embedding_bag` that no network takes in. Those of one width are one op."""

import torch
import torch.nn.functional as F
from bags import BAGS, EAGERS_BAGS, bagging
from casebook import variant, variants
from expectations import never, runs, summaries
from interactions import PAIRS


def _fields(net, ids):
    return [bag(places, net.offsets) for bag, places in zip(net.bags, ids, strict=True)]


CALLS = {
    "a table for each field": lambda net, x, ids: _fields(net, ids),
    "one call": lambda net, x, ids: net.bag(ids[0]),
    "means with padding": lambda net, x, ids: [net.bag(ids[0] % 2, padding_idx=1), net.bag(ids[1], padding_idx=-1)],
    "weights": lambda net, x, ids: [net.bag(i, mode="sum", per_sample_weights=x.detach()) for i in ids],
    "equal lengths": lambda net, x, ids: [bag(ids.T[i:]) for i, bag in enumerate(net.bags)],
    "one long bag": lambda net, x, ids: F.embedding_bag(ids.view(1, -1), net.table),
    "indices of 32 bits": lambda net, x, ids: F.embedding_bag(ids[0].int(), net.table, net.offsets.int()),
    "indices of both sizes": lambda net, x, ids: [net.bag(ids[0].int()), net.bag(ids[1])],
    "strided places": lambda net, x, ids: net.bag(ids.flatten()[::3]),
    "a frozen table among them": lambda net, x, ids: [net.bag(ids[0], net.memory), net.bag(ids[1])],
    "a frozen sparse table": lambda net, x, ids: net.bag(ids[0], net.memory, sparse=True),
    "parts of a table": lambda net, x, ids: [net.bag(ids[0], net.wide[:, 1:7]), net.bag(ids[1], net.wide[:, ::2])],
    "a computed table": lambda net, x, ids: net.bag(ids[0], net.table.tanh() * x[0]),
    "equal calls": lambda net, x, ids: [net.bag(ids[0]), net.bag(ids[0])],
}


@variants(CALLS, runs(BAGS, 1), never(EAGERS_BAGS))
def side_by_side(code):
    return bagging(code)


@variant(runs(BAGS, 2), never(EAGERS_BAGS))
def two_widths():
    return bagging(lambda net, x, ids: torch.cat([net.bag(ids[0]), net.bag(ids[1], net.wide), net.bag(ids[2])], 1))


@variant(runs(BAGS, 1), runs(PAIRS, 1), summaries("3 embedding bags, 6, 7 rows", "2 pairs, .*"))
def before_pairwise_products():
    def code(net, x, ids):
        vectors = torch.stack(_fields(net, ids), 1)
        return (vectors @ vectors.mT)[:, [1, 2], [0, 1]]

    return bagging(code)
