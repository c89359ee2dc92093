"""Groups of rows: the members of a set, or the samples along a ray."""

import torch
from casebook import entry, variants
from expectations import LINEAR, never, runs, summaries
from sets import POOLS, on_sets

POOLED = {
    "a sum": entry(lambda net, h, c: h.sum(1), expects=summaries("1 layer and 1 pool.*", ".*")),
    "a mean": lambda net, h, c: net.second(h).mean(-2),
    "kept dims": lambda net, h, c: h.mean(1, keepdim=True),
    "weighted": lambda net, h, c: (net.second(h)[..., :1].sigmoid() * h).sum(1),
    "in two axes": lambda net, h, c: h.unflatten(1, (4, 8)).mean((1, 2)),
    "in small groups": lambda net, h, c: h.unflatten(1, (8, 4)).sum(2),
    "a maximum": entry(lambda net, h, c: h.amax(1), grad=False),
    "with its index": entry(lambda net, h, c: torch.max(h, 1)[0], grad=False),
    "a minimum": entry(lambda net, h, c: h.min(1).values, grad=False),
    "two pools": entry(lambda net, h, c: h.amax(1) * h.mean(1), grad=False),
}


@variants(POOLED, runs(LINEAR, 2), never(POOLS), one_in=2)
def pool(code):
    return on_sets(code)


@variants({str(n): n for n in (2, 7, 20, 48, 1000)}, runs(LINEAR, 2), never(POOLS), one_in=2)
def members(count):
    return on_sets(lambda net, h, c: h.mean(1), count)


SHARED = {
    "a vector for each set": lambda net, h, c: h * c.detach()[:, None],
    "a number for each set": lambda net, h, c: h * c.detach()[:, None, :1],
    "a vector for each member": lambda net, h, c: h + net.positions,
    "in a cat": lambda net, h, c: net.joined(torch.cat([h, c.detach()[:, None].expand_as(h)], -1)),
}


@variants(SHARED, runs(LINEAR, 1), never("aten::clone"), one_in=2)
def shared_input(code):
    return on_sets(code)
