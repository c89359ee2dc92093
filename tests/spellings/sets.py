"""Groups of rows: the members of a set, or the samples along a ray."""

import torch
from casebook import entry, variant, variants
from expectations import LINEAR, never, runs, summaries
from sets import POOLS, on_sets

POOLED = {
    "a sum": entry(lambda net, h, c: h.sum(1), expects=summaries("1 layer and 1 pool.*", ".*")),
    "a mean": lambda net, h, c: net.second(h).mean(-2),
    "kept dims": lambda net, h, c: h.mean(1, keepdim=True),
    "weighted": lambda net, h, c: (net.second(h)[..., :1].sigmoid() * h).sum(1),
    "in two axes": lambda net, h, c: h.unflatten(1, (4, 8)).mean((1, 2)),
    "in small groups": lambda net, h, c: h.unflatten(1, (8, 4)).sum(2),
}
EXTREMES = {
    "a maximum": lambda net, h, c: h.amax(1),
    "with its index": lambda net, h, c: torch.max(h, 1)[0],
    "a minimum": lambda net, h, c: h.min(1).values,
    "two pools": lambda net, h, c: h.amax(1) * h.mean(1),
    "both extremes": lambda net, h, c: h.amax(1) - h.amin(1),
    "a maximum with ties": lambda net, h, c: (h.round().detach() + (h - h.detach())).amax(1),
    "the first of equal maxima": lambda net, h, c: (h.round().detach() + (h - h.detach())).max(1)[0],
    "equal maxima of zero": lambda net, h, c: (net.second(h) - 0.8).relu().max(1)[0],
    "masked members": lambda net, h, c: h.masked_fill(net.positions[:, :1] > 0, -torch.inf).amax(1),
}


@variants(POOLED, runs(LINEAR, 2), never(POOLS), one_in=2)
def pool(code):
    return on_sets(code)


@variants(EXTREMES, runs(LINEAR, 2), never(POOLS), grad=False, one_in=2)
def extreme(code):
    return on_sets(code)


# Code on the marks of each sixteen rows finds the winners.
POOLED_IN_TRAINING = summaries("[12] layers? and [12] pools?.*", ".*"), runs(LINEAR, 2)


@variants(EXTREMES, POOLED_IN_TRAINING, one_in=2)
def extreme_in_training(code):
    return on_sets(code)


@variants({str(n): n for n in (2, 7, 20, 48, 1000)}, POOLED_IN_TRAINING, one_in=2)
def members_of_extremes(count):
    return on_sets(lambda net, h, c: h.amax(1) + (2 * h).min(1)[0], count)


@variant(POOLED_IN_TRAINING, dynamic=True, batches=(5, 3))
def extremes_of_changing_batches():
    def code(net, h, c):
        torch._check(h.shape[1] == 32)
        return h.amax(1)

    return on_sets(code)


@variant(summaries(".*", "1 layer and 1 pool.*", ".*"), runs(LINEAR, 3), precision=torch.bfloat16)
def extreme_under_autocast():
    def code(net, h, c):
        with torch.autocast(h.device.type, torch.bfloat16, enabled=h.dtype == torch.float32):
            return net.second(h).amax(1).to(h.dtype)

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
