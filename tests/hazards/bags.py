"""Calls of `embedding_bag` that must stay with PyTorch, or apart."""

import torch
from bags import BAGS, EAGERS_BAGS, HEIGHT, bagging
from casebook import entry, variants
from expectations import misses, never, runs

LEFT = {
    "a maximum": entry(lambda net, x, ids: net.bag(ids[0], mode="max"), expects=misses("maximum")),
    "scaled by frequency": entry(
        lambda net, x, ids: net.bag(ids[0] % 3, scale_grad_by_freq=True), expects=misses("frequency")
    ),
    "weights that learn": entry(
        lambda net, x, ids: net.bag(ids[0], mode="sum", per_sample_weights=x * net.other[0, 0]),
        expects=misses("need a gradient"),
    ),
    "a last offset": entry(
        lambda net, x, ids: net.bag(ids[0], include_last_offset=True), expects=misses("last bag ends")
    ),
}


@variants(LEFT, never(BAGS), runs(EAGERS_BAGS), one_in=1)
def left_to_pytorch(code):
    return bagging(code)


def _table_overwritten(net, x, ids):
    first = net.bag(ids[0], net.memory)
    net.memory.mul_(0.5)
    return first + net.bag(ids[1], net.memory)


def _places_overwritten(net, x, ids):
    first = net.bag(ids[0], net.memory)
    ids[0].copy_(ids[1])
    return first + net.bag(ids[0])


def _one_picks_for_the_other(net, x, ids):
    first = net.bag(ids[0])
    return net.bag((ids[1] + first.argmax()) % HEIGHT, net.other)


def _hooked(net, x, ids):
    first = net.bag(ids[0])
    if first.requires_grad:
        first.register_hook(lambda grad: 2 * grad)
    return first + net.bag(ids[1], net.other)


def _one_without_gradients(net, x, ids):
    with torch.no_grad():
        first = net.bag(ids[0], net.other)
    return first * net.bag(ids[1])


def _one_is_detached(net, x, ids):
    return net.bag(ids[0], net.other).detach() * net.bag(ids[1])


def _sums_overwritten(net, x, ids):
    first, second = net.bag(ids[0]), net.bag(ids[0])
    return first.mul_(2), second


@variants(
    [
        _table_overwritten,
        _places_overwritten,
        _one_picks_for_the_other,
        _hooked,
        _one_without_gradients,
        _one_is_detached,
        _sums_overwritten,
    ],
    runs(BAGS),
)
def in_order(code):
    return bagging(code)
