"""Weighted sums of looked-up rows. The fused op computes their places and their weights."""

import torch
import torch.nn.functional as F
from casebook import variants
from expectations import LINEAR, only_views, runs
from grids import PRIMES, SIZE, field
from tables import HEIGHT, looking_up

WHOLE = [runs(LINEAR, 1), only_views()]


def _in_place(net, corner):
    code = torch.zeros_like(corner[..., 0])
    for i, prime in enumerate(PRIMES):
        code ^= corner[..., i] * prime
    return code & (SIZE - 1)


def _by_primes(net, corner):
    x, y, z = (corner * net.primes).unbind(-1)
    return torch.remainder(torch.bitwise_xor(torch.bitwise_xor(x, y), z), SIZE - 3)


def _wrapped_around(net, corner):
    code = (corner[..., 0] * PRIMES[1] + corner[..., 1]) * (1 << 40 | 12345) - corner[..., 2]
    return ((code * PRIMES[2] >> 17) // 3 | 1) % (SIZE - 1)


PLACES = {
    "in place": _in_place,
    "primes in a buffer": _by_primes,
    "products that wrap around": _wrapped_around,
    "a dense grid": lambda net, corner: (corner.clamp(0, 7) * net.strides).sum(-1),
    "shifts": lambda net, corner: ((corner[..., 0] & 7) << 6) + ((corner[..., 1] & 7) << 3) + (corner[..., 2] & 7),
    "from the end": lambda net, corner: -1 * (corner[..., 0] & 7),
}


@variants(PLACES, WHOLE, one_in=2)
def place(code):
    return field(place=code)


def _factors(net, index, w):
    return (F.embedding(index, net.table, padding_idx=3) * w[..., :1] * w[..., 1:2] * w[..., 2:]).sum(-2)


BLENDS = {
    "a factor at a time": _factors,
    "einsum": lambda net, index, w: torch.einsum("nlk,nlkf->nlf", w.prod(-1), net.table[index]),
    "features first": lambda net, index, w: (w.prod(-1)[..., None] * net.table[index]).sum(2).mT,
    "smoothstep": lambda net, index, w: (net.table[index] * (w * w * (3 - 2 * w)).prod(-1, keepdim=True)).sum(2),
    "a mean": lambda net, index, w: net.table[index].mean(2),
}


@variants(BLENDS, WHOLE, one_in=2)
def blend(code):
    return field(blend=code)


BAGS = {
    "with a mask": lambda words, table, x: (F.embedding(words, table) * (words > 4)[..., None]).sum(1),
    "embedding_bag": lambda words, table, x: F.embedding_bag(words, table.detach()),
    "with weights": lambda words, table, x: F.embedding_bag(
        words, table.detach(), mode="sum", per_sample_weights=(words / 99).to(x)
    ),
    "with weights that learn": lambda words, table, x: F.embedding_bag(
        words[:, :4], table.detach(), mode="sum", per_sample_weights=x[:, :4], padding_idx=3
    ),
    "with padding": lambda words, table, x: F.embedding_bag(
        words[:, :5] % 2 * (HEIGHT - 1), table.detach(), padding_idx=-1
    ),
}


@variants(BAGS, runs(LINEAR, 1), runs("aten::_?embedding(_bag.*)?", 0), one_in=1)
def bag(code):
    def before_a_layer(net, x, i, j):
        words = (i[:, None] + j[:, None] * torch.arange(30, device=i.device)) % HEIGHT
        return net.first(code(words, net.table, x))

    return looking_up(before_a_layer)
