"""Models that resemble a small decoder."""

import torch
from casebook import variant, variants
from decoders import LONGEST, SIZE, WIDTH, causal, decoder, from_buffers, halves, pairs, repeat_kv, tokens
from expectations import ENCODER, never, runs, says
from scaffolds import Body, sdpa
from torch import nn


def scale(squares):
    return torch.rsqrt(squares + 0.1)


NORMS = {
    "a sum for the mean": lambda x, weight: x * scale(x.square().sum(-1, keepdim=True)) * weight,
    "eps outside the root": lambda x, weight: x / (x.square().mean(-1, keepdim=True).sqrt() + 0.1) * weight,
    "along the tokens": lambda x, weight: x * scale(x.square().mean(1, keepdim=True)) * weight,
    "of another token": lambda x, weight: x * scale(x.square().mean(-1)).mT[..., None] * weight,
    "of some columns": lambda x, weight: x * scale(x[..., :8].square().sum(-1, keepdim=True) / WIDTH) * weight,
    "detached": lambda x, weight: x * scale(x.square().mean(-1, keepdim=True)).detach() * weight,
    "multiplied by the root": lambda x, weight: x / scale(x.square().mean(-1, keepdim=True)) * weight,
    "divided by the gain": lambda x, weight: x * scale(x.square().mean(-1, keepdim=True)) / (weight + 2),
    "rounded on the way": lambda x, weight: (x * scale(x.square().mean(-1, keepdim=True))).half() * weight,
}


@variants(NORMS, never(ENCODER))
def other_norm(norm):
    return decoder(layers=1, norm=norm), tokens(5, 5)


ROTATIONS = {
    "mirrored": lambda x, cos, sin: x * cos.repeat(1, 2) + x.flip(-1) * sin.repeat(1, 2),
    "rolled by one": lambda x, cos, sin: x * cos.repeat(1, 2) + x.roll(1, -1) * sin.repeat(1, 2),
    "across heads": lambda x, cos, sin: torch.cat([x[..., :4] * cos, x[..., :4] + x[..., 4:].roll(1, 1) * sin], -1),
    "across tokens": lambda x, cos, sin: torch.cat([x[..., :4] * cos + x[:, :, :1, 4:], x[..., :4] - x[..., 4:]], -1),
    "not linear": lambda x, cos, sin: halves(x.tanh(), cos, sin),
    "partly detached": lambda x, cos, sin: halves(torch.cat([x[..., :4], x[..., 4:].detach()], -1), cos, sin),
    "the rest is changed": lambda x, cos, sin: torch.cat([halves(x[..., :4], cos[:, :2], sin[:, :2]), -x[..., 4:]], -1),
    "the rest is repeated": lambda x, cos, sin: torch.cat([pairs(x[..., :4], cos[:, :2], sin[:, :2]), x[..., :4]], -1),
}


@variants(ROTATIONS, never(ENCODER))
def other_mixing(rotate):
    return decoder(layers=1, rotate=rotate), tokens()


@variant(never(ENCODER))
def queries_and_keys_paired_differently():
    def attend(block, q, k, v):
        cos, sin = block.lower[0, 0, :5, :4] + 1, block.lower[0, 0, 2:7, 3:7] - 2
        k = torch.cat([k[..., ::2] * cos - k[..., 1::2] * sin, k[..., ::2] * sin + k[..., 1::2] * cos], -1)
        return causal(block, halves(q, cos, sin), k, v)

    return decoder(layers=1, rotate=lambda x, *_: x, attend=attend), tokens()


@variant(runs(ENCODER, 1))
def queries_and_keys_at_other_positions():
    def attend(block, q, k, v):
        table = block.lower[0, 0, :, 1:5] - 0.5
        return causal(block, halves(q, table[:5], table[1:6]), halves(k, table[2:7], table[:5]), v)

    return decoder(layers=1, rotate=lambda x, *_: x, attend=attend), tokens()


@variant()
def keys_and_values_shared_differently():
    model = decoder(layers=1, keys=2, attend=lambda block, q, k, v: sdpa(q, repeat_kv(k), v.repeat(1, 2, 1, 1)))
    return model, tokens()


@variant(never(ENCODER), says("a table that needs a gradient", "attention"))
def learned_angles():
    model = decoder(lambda model, x: (model.angles.cos(), model.angles.sin()), layers=1)
    model.angles = nn.Parameter(torch.randn(5, SIZE // 2))
    return model, tokens()


@variant(never(ENCODER))
def keys_kept_for_a_cache():
    def attend(block, q, k, v):
        block.cache.copy_(k.detach())
        return causal(block, q, k, v)

    model = decoder(layers=1, attend=attend)
    model.blocks[0].cache = nn.Buffer(torch.zeros(3, 4, 5, SIZE))
    return model, tokens()


@variant(runs(ENCODER, 1))
def tables_that_are_written_afterwards():
    def body(self, x):
        y = self.model(x)
        self.model.cos.copy_(self.model.cos.roll(LONGEST // 2, 0))
        return y

    return Body(body, model=decoder(lambda *given: [x.clone() for x in from_buffers(*given)], rotate=halves)), tokens()
