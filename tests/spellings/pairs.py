"""The pairwise products of each sample's vectors. The fused op reads the tables, and writes only the picked pairs."""

import torch
import torch.nn.functional as F
from casebook import entry, variants
from expectations import LINEAR, never, runs, summaries
from interactions import FIELDS, HEIGHT, PAIRS, SAMPLES, SIZE, VECTORS, interacting

ONE_OP = runs(PAIRS, 1), never("aten::(bmm|embedding|index|stack|cat)")


def _beside(x, rows):
    return torch.cat([x.unsqueeze(1), rows], 1)


def _autocast(net, x, ids):
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
        return net.interact(net.stacked(x.bfloat16() if x.dtype == torch.float32 else x, ids)).to(x.dtype)


JOINS = {
    "a stack": lambda net, x, ids: net.stacked(x, ids),
    "a cat that is cut up": lambda net, x, ids: torch.cat([x, *net.rows(ids)], 1).view(len(x), -1, SIZE),
    "a cat of single vectors": lambda net, x, ids: torch.cat([y[:, None] for y in (*net.rows(ids), x)], 1),
    "a stack in a cat": lambda net, x, ids: _beside(x, torch.stack(net.rows(ids), 1)),
    "the fields first": lambda net, x, ids: torch.stack([x, *net.rows(ids)]).transpose(0, 1),
    "the fields last": lambda net, x, ids: torch.stack([x, *net.rows(ids)], 2).mT,
    "one table with offsets": lambda net, x, ids: _beside(
        x, F.embedding(ids + HEIGHT * torch.arange(FIELDS, device=x.device), net.table)
    ),
    "flat fields": lambda net, x, ids: torch.cat([x, net.tables[0](ids).flatten(1)], 1).unflatten(1, (-1, SIZE)),
    "one table twice": lambda net, x, ids: torch.cat([net.table[ids[:, :1]], x[:, None], net.table[ids[:, 1:]]], 1),
    "negative indices": lambda net, x, ids: torch.stack([x, *(net.table[i - 5] for i in ids.T)], 1),
    "index_select": lambda net, x, ids: torch.stack([x, *(net.table.index_select(0, i) for i in ids.unbind(1))], 1),
    "indices of 32 bits": lambda net, x, ids: net.stacked(x, ids.int()),
    "indices of both sizes": lambda net, x, ids: torch.stack([*net.rows(ids), net.table[ids[:, 0].int()]], 1),
    "a padding row": lambda net, x, ids: _beside(x, F.embedding(ids % 3, net.table, padding_idx=1)),
    "a frozen table": lambda net, x, ids: torch.stack([*net.rows(ids), F.embedding(ids[:, 0], net.memory)], 1),
    "one vector for all": lambda net, x, ids: net.stacked(net.table[0].expand(len(x), -1), ids),
}


@variants(JOINS, ONE_OP, summaries("10 pairs and . lookups?, 5 vectors of 6, 9 samples"))
def joined(join):
    return interacting(lambda net, x, ids: net.interact(join(net, x, ids)))


def _as_in_dlrm(net, t):
    z = torch.bmm(t, torch.transpose(t, 1, 2))
    _, rows, columns = z.shape
    left = torch.tensor([i for i in range(rows) for _ in range(i + 1)])
    right = torch.tensor([j for i in range(columns) for j in range(i + 1)])
    return z[:, left, right]


def _unpacked(net, t):
    left, right = torch.triu_indices(VECTORS, VECTORS, 1, device=t.device)
    return (t @ t.mT)[:, left, right]


def _made_in_forward(net, t):
    pairs = torch.tril_indices(t.shape[1], t.shape[1])
    return (t @ t.mT)[..., pairs[0], pairs[1]]


PRODUCTS = {
    "bmm": lambda net, t: net.picked(torch.bmm(t, t.transpose(1, 2))),
    "einsum": lambda net, t: net.picked(torch.einsum("bik,bjk->bij", t, t)),
    "transposed": lambda net, t: net.picked((t @ t.permute(0, 2, 1)).mT),
    "tensors of lists": _as_in_dlrm,
    "lists": lambda net, t: (t @ t.mT)[:, [1, 2, -1, 1], [0, 2, 3, 0]],
    "triu_indices": _unpacked,
    "with the diagonal": _made_in_forward,
    "repeated pairs": lambda net, t: (t @ t.mT)[:, net.pairs[0] // 2 - 1, net.pairs[1] // 2],
    "all of them": lambda net, t: (t @ t.mT).flatten(1),
    "two batch dims": lambda net, t: ((u := t.view(3, 3, VECTORS, SIZE)) @ u.mT)[:, :, net.pairs[0], net.pairs[1]],
}


@variants(PRODUCTS, ONE_OP)
def multiplied(code):
    return interacting(lambda net, x, ids: code(net, net.stacked(x, ids)))


def _dlrm(net, x, ids):
    return net.interact(JOINS["a cat that is cut up"](net, x, ids))


SETTINGS = {
    "a plain tensor": lambda net, x, ids: net.interact(x[:, None] * net.table[:VECTORS]),
    "a strided tensor": lambda net, x, ids: net.interact((x[..., None] * net.table[0, :VECTORS]).mT),
    "one sample": entry(_dlrm, 1),
    "inference": entry(_dlrm, grad=False),
    "other batches": entry(_dlrm, batches=(SAMPLES, 5, 2)),
    "dynamic sizes": entry(lambda net, x, ids: net.interact(net.stacked(x, ids)), dynamic=True),
    "autocast": entry(_autocast, precision=torch.bfloat16),
}


@variants(SETTINGS, ONE_OP, one_in=2)
def setting(*arguments):
    return interacting(*arguments)


def _before_a_layer(change):
    def code(net, x, ids):
        z = change(net, (t := net.stacked(x, ids)) @ t.mT)
        return F.linear(torch.cat([x, z], 1), net.table.view(-1)[: 3 * (SIZE + z.shape[1])].view(3, -1) / 20).tanh()

    return code


BEFORE_A_LAYER = {
    "picked": lambda net, z: net.picked(z),
    "flattened": lambda net, z: z.view(len(z), -1),
    "a slice of all": lambda net, z: z.flatten(1)[:, 3:],
}


@variants(BEFORE_A_LAYER, ONE_OP, runs(LINEAR, 2))
def before_a_layer(change):
    return interacting(_before_a_layer(change))


def _many(net, ids):
    return [*net.rows(ids), *net.rows(ids.flip(1)), F.embedding(ids[:, 0], net.table, padding_idx=2)]


def _factorisation_machine(net, x, ids):
    t = torch.stack(_many(net, ids), 1)
    return t.sum(1).square() - t.square().sum(1), t.flatten(1)


MANY = {
    "a cat": lambda net, x, ids: torch.cat([x, *_many(net, ids)], -1),
    "single vectors": entry(lambda net, x, ids: torch.cat([y[:, None] for y in _many(net, ids)], 1), grad=False),
    "a factorisation machine": entry(_factorisation_machine, batches=(SAMPLES, 5, 2)),
}


@variants(MANY, ONE_OP, summaries("9 lookups, .*"))
def many_lookups(code):
    return interacting(code)
