"""A small decoder with parts to swap, and the ways in which people write those."""

import math

import torch
import torch.nn.functional as F
from scaffolds import Model, sdpa
from torch import nn

WIDTH, HEADS, SIZE, HIDDEN, LONGEST = 24, 4, 8, 40, 12


def llama_norm(x, weight):
    y = x.float()
    return weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-2)).to(x.dtype)


def halves(x, cos, sin):
    """x is [batch, heads, tokens, size], and the tables [..., tokens, size / 2]."""
    cos, sin, half = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1), x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def pairs(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


def repeat_kv(x):
    batch, heads, tokens, size = x.shape
    return x[:, :, None].expand(batch, heads, HEADS // heads, tokens, size).reshape(batch, HEADS, tokens, size)


def causal(block, q, k, v):
    return sdpa(q, k, v, is_causal=True, enable_gqa=True)


def by_hand(masked):
    def attend(block, q, k, v):
        scores = masked(q @ repeat_kv(k).mT / math.sqrt(SIZE), block.lower)
        return F.softmax(scores, -1, dtype=torch.float32).to(v.dtype) @ repeat_kv(v)

    return attend


def separate(block, x):
    return [layer(x).unflatten(-1, (-1, SIZE)) for layer in block.inner]


def side_by_side(block, x):
    return block.inner[0](x).unflatten(-1, (-1, SIZE)).split([HEADS, block.keys, block.keys], -2)


def by_group(block, x):
    groups = block.inner[0](x).unflatten(-1, (block.keys, -1, SIZE))
    return groups[:, :, :, :-2].flatten(2, 3), groups[:, :, :, -2], groups[:, :, :, -1]


class Block(nn.Module):
    """`norm` is a function of x and a weight, or a class."""

    def __init__(self, norm=llama_norm, rotate=halves, attend=causal, project=separate, keys=HEADS, after=False):
        super().__init__()
        self.rotate, self.attend, self.project, self.keys, self.after = rotate, attend, project, keys, after
        heads = [HEADS, keys, keys] if project is separate else [HEADS + 2 * keys]
        self.inner = nn.ModuleList(nn.Linear(WIDTH, n * SIZE, bias=keys < HEADS) for n in heads)
        self.lower = nn.Buffer(torch.ones(1, 1, LONGEST, LONGEST).tril())
        self.out = nn.Linear(HEADS * SIZE, WIDTH, bias=False)
        self.gate_up, self.down = nn.Linear(WIDTH, 2 * HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)
        self.norms = nn.ModuleList(
            norm(WIDTH) if isinstance(norm, type) else Norm(norm) for _ in ("attention", "feed-forward")
        )

    def attention(self, x, *tables):
        q, k, v = (y.transpose(1, 2) for y in self.project(self, x))
        mixed = self.attend(self, self.rotate(q, *tables), self.rotate(k, *tables), v)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def feed_forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)

    def forward(self, x, *tables):
        if self.after:
            x = self.norms[0](x + self.attention(x, *tables))
            return self.norms[1](x + self.feed_forward(x))
        x = x + self.attention(self.norms[0](x), *tables)
        return x + self.feed_forward(self.norms[1](x))


class Norm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.function(x, self.weight)


def from_buffers(model, x):
    return model.cos[: x.shape[1]], model.sin[: x.shape[1]]


def decoder(tables=from_buffers, layers=2, end=lambda x: x, **parts):
    """`tables` gets the model and all its inputs."""

    def body(self, x, *more):
        given = tables(self, x, *more)
        for block in self.blocks:
            x = block(x, *given)
        return end(x)

    speeds = 100 ** -torch.linspace(0, 1, SIZE // 2)
    angles = torch.outer(torch.arange(LONGEST), speeds)
    buffers = {"speeds": speeds, "cos": angles.cos(), "sin": angles.sin()}
    blocks = nn.ModuleList(Block(**parts) for _ in range(layers))
    return Model(body, blocks=blocks, **{name: nn.Buffer(x) for name, x in buffers.items()})


def tokens(batch=3, count=5):
    return [torch.randn(batch, count, WIDTH)]
