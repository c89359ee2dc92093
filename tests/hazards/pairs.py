"""Products that only look pairwise, and lookups that the fused op must leave to PyTorch."""

import torch
import torch.nn.functional as F
from casebook import entry, variants
from expectations import never, runs, says
from interactions import PAIRS, SAMPLES, SIZE, VECTORS, interacting


def _products_overwritten(net, t):
    z = t @ t.mT
    z[:, 1].zero_()
    return net.picked(z)


def _hooked_products(net, t):
    z = t @ t.mT
    picked = net.picked(z)
    z.register_hook(lambda grad: grad.flip(1))
    return picked


def _picked_without_grad(net, t):
    z = t @ t.mT
    with torch.no_grad():
        picked = net.picked(z)
    return picked * t.sum()


UNFUSED = {
    "two factors": lambda net, t: net.picked(t @ t.flip(1).mT),
    "a detached factor": lambda net, t: net.picked(t @ t.detach().mT),
    "another sample's vectors": lambda net, t: net.picked(t @ t[:1].mT),
    "other vectors of one tensor": lambda net, t: (t[:, 1:] @ t[:, :-1].mT).flatten(1),
    "a sample for each pair": lambda net, t: (t @ t.mT)[net.pairs[0], net.pairs[1]],
    "indices that broadcast": lambda net, t: (t @ t.mT)[:, net.pairs[0], net.pairs[1, :1]],
    "another reader": entry(lambda net, t: (net.picked(z := t @ t.mT), z.sum(1)), expects=says("also needed")),
    "reshaped again": lambda net, t: (t @ t.mT).flatten(1).view(-1, VECTORS).softmax(1),
    "the products are overwritten": _products_overwritten,
    "a hook on the products": _hooked_products,
    "no_grad": _picked_without_grad,
    "float64": entry(lambda net, t: net.interact(t.double()), expects=says("float64")),
    "long vectors": entry(lambda net, t: net.interact(t.repeat(1, 1, 22)), expects=says("above the limit of 128")),
    "no samples": lambda net, t: net.interact(t[:0]),
}


@variants(UNFUSED, never(PAIRS))
def look_alike(code):
    return interacting(lambda net, x, ids: code(net, net.stacked(x, ids)))


def _table_overwritten(net, x, ids):
    rows = F.embedding(ids, net.memory)
    net.memory.mul_(0.5)
    return rows


def _index_overwritten(net, x, ids):
    rows = F.embedding(ids, net.memory)
    ids.copy_(ids.flip(0))
    return rows


def _rows_overwritten(net, x, ids):
    rows = F.embedding(ids, net.table)
    rows[::2].zero_()
    return rows


def _hooked(net, x, ids):
    rows = F.embedding(ids, net.table)
    rows.register_hook(lambda grad: 3 * grad)
    return rows


def _without_grad(net, x, ids):
    with torch.no_grad():
        return F.embedding(ids, net.table)


LOOKUPS = {
    "the table is overwritten": _table_overwritten,
    "the index is overwritten": _index_overwritten,
    "the rows are overwritten": _rows_overwritten,
    "a hook": _hooked,
    "no_grad": _without_grad,
    "detached": lambda net, x, ids: F.embedding(ids, net.table).detach(),
    "another reader": lambda net, x, ids: torch.cat([rows := net.tables[0](ids), rows.sort(1)[0]], 1),
    "scaled by frequency": lambda net, x, ids: F.embedding(ids % 3, net.table, scale_grad_by_freq=True),
    "the fields first": lambda net, x, ids: F.embedding(ids.T, net.table).transpose(0, 1),
    "half a row": lambda net, x, ids: F.embedding(ids, net.table.view(-1, 2 * SIZE)).view(SAMPLES, -1, SIZE),
    "a table by columns": lambda net, x, ids: F.embedding(ids, net.table.T.contiguous().T),
    "some of the fields": lambda net, x, ids: F.embedding(ids.repeat(1, 2), net.table)[:, 1:VECTORS],
}


@variants(LOOKUPS, runs(PAIRS, 1), runs("aten::embedding"))
def left_to_pytorch(look_up):
    return interacting(lambda net, x, ids: net.interact(torch.cat([x[:, None], look_up(net, x, ids)], 1)))


def _vector_overwritten(net, x, ids):
    t = net.stacked(net.memory[:SAMPLES], ids)
    net.memory.mul_(0.5)
    return net.interact(t)


def _pairs_overwritten(net, x, ids):
    t = net.stacked(x, ids)
    pairs = torch.tril_indices(VECTORS, VECTORS, device=x.device)
    pairs[1, 2:5] = 4
    return (t @ t.mT)[:, pairs[0], pairs[1]]


def _pairs_overwritten_later(net, x, ids):
    picked = net.interact(net.stacked(x, ids))
    net.pairs.copy_(net.pairs.flip(1))
    return picked


def _hooked_stack(net, x, ids):
    picked = net.interact(t := net.stacked(x, ids))
    t.register_hook(lambda grad: grad.flip(1))
    return picked


def _result_overwritten(net, x, ids):
    t = net.stacked(x, ids)
    flat = (t @ t.mT).flatten(1)
    flat[:, ::2].zero_()
    return flat


def _not_finite(net, x, ids):
    places = torch.arange(x.numel(), device=x.device).view_as(x)
    return net.interact(
        net.stacked(x + torch.where(places == 7, torch.inf, torch.where(places == 20, torch.nan, 0)), ids)
    )


FUSED = {
    "the stack is read elsewhere": lambda net, x, ids: (net.interact(t := net.stacked(x, ids)), t.sum(1)),
    "a lookup is there twice": lambda net, x, ids: net.interact(torch.stack([*(rows := net.rows(ids)), rows[0]], 1)),
    "a vector is overwritten": _vector_overwritten,
    "the pairs are overwritten": _pairs_overwritten,
    "the pairs are overwritten later": entry(_pairs_overwritten_later, grad=False),
    "a hook on the stack": _hooked_stack,
    "the result is overwritten": _result_overwritten,
    "infinity and NaN": _not_finite,
}


@variants(FUSED, runs(PAIRS, 1), one_in=2)
def still_fused(code):
    return interacting(code)
