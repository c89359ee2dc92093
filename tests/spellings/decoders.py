"""Ways in which people write the norms, rotary embeddings, shared keys and causal masks of a small decoder."""

import math

import torch
import torch.nn.functional as F
from casebook import entry, variant, variants
from decoders import (
    HEADS,
    LONGEST,
    SIZE,
    WIDTH,
    by_group,
    by_hand,
    decoder,
    halves,
    llama_norm,
    pairs,
    repeat_kv,
    side_by_side,
    tokens,
)
from expectations import ENCODER, attention_ops, never, runs
from scaffolds import Body, sdpa
from torch import nn

WHOLE = [attention_ops(stacks=1), never("fusion::linear_forward", "aten::(rsqrt|rms_norm|silu|addmm|mm)")]


def mean_square(x):
    return x.square().mean(-1, keepdim=True)


def gemma_norm(x, weight):
    return (x.float() * torch.rsqrt(mean_square(x.float()) + 0.1) * (1.0 + weight.float())).type_as(x)


def t5_norm(x, weight):
    return weight * (x * torch.rsqrt(mean_square(x.to(torch.float32)) + 0.1)).to(weight.dtype)


NORMS = {
    "module": nn.RMSNorm,
    "layer norm": nn.LayerNorm,
    "function": lambda x, weight: F.rms_norm(x, (WIDTH,), weight, 0.1),
    "no gain": lambda x, weight: F.rms_norm(x, (WIDTH,)),
    "Gemma": gemma_norm,
    "T5": t5_norm,
    "divided": lambda x, weight: weight * x / (0.1 + mean_square(x)).sqrt(),
    "scale first": lambda x, weight: x * (1 / torch.sqrt((x * x).sum(-1)[..., None] / WIDTH) * weight),
    "shifted": lambda x, weight: x * (mean_square(x) + 0.1) ** -0.5 * weight + weight,
}


@variants(NORMS, WHOLE)
def norms(norm):
    return decoder(norm=norm), tokens()


@variant(WHOLE)
def norms_after_the_sums():
    return decoder(after=True), tokens()


def turned(a, b, cos, sin):
    return a * cos - b * sin, a * sin + b * cos


def by_matrices(x, cos, sin):
    matrices, x = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2)), x.unflatten(-1, (-1, 1, 2))
    return (matrices[..., 0] * x[..., 0] + matrices[..., 1] * x[..., 1]).flatten(-2)


def in_part(rotate, width):
    def partly(x, *tables):
        return torch.cat([rotate(x[..., :width], *(y[..., : width // 2] for y in tables)), x[..., width:]], -1)

    return partly


ROTATIONS = {
    "none": lambda x, cos, sin: x,
    "pairs": pairs,
    "chunks": lambda x, *tables: torch.cat(turned(*x.chunk(2, -1), *tables), -1),
    "unbound pairs": lambda x, *tables: torch.stack(turned(*x.unflatten(-1, (-1, 2)).unbind(-1), *tables), -1).flatten(
        3
    ),
    "unbound halves": lambda x, *tables: torch.stack(turned(*x.unflatten(-1, (2, -1)).unbind(3), *tables), 3).flatten(
        3
    ),
    "pairs to halves": lambda x, *tables: torch.cat(turned(x[..., ::2], x[..., 1::2], *tables), -1),
    "rolled": lambda x, cos, sin: x * cos.repeat(1, 2) + x.roll(SIZE // 2, -1) * torch.cat([-sin, sin], -1),
    "matrices": by_matrices,
    "scaled": lambda x, *tables: halves(0.5 * x, *tables),
    "some halves": in_part(halves, 4),
    "some pairs": in_part(pairs, 6),
    "one pair": in_part(halves, 2),
    "three pieces": lambda x, cos, sin: torch.cat(
        [*turned(x[..., :3], x[..., 3:6], cos[:, :3], sin[:, :3]), x[..., 6:]], 3
    ),
}


@variants(ROTATIONS, WHOLE)
def rotations(rotate):
    return decoder(rotate=rotate), tokens()


def computed(model, x):
    angles = torch.arange(x.shape[1], device=x.device).to(x.dtype)[:, None] @ model.speeds[None]
    return angles.cos(), angles.sin()


@variant(attention_ops(stacks=1))
def tables_computed_in_each_call():
    return decoder(computed), tokens()


@variant(WHOLE)
def tables_at_each_sequences_own_positions():
    model = decoder(lambda model, x, places: (model.cos[places][:, None], model.sin[places][:, None]))
    return model, [*tokens(), torch.randint(LONGEST, (3, 5))]


@variant(WHOLE, grad=False)
def tables_as_inputs():
    return decoder(lambda model, x, *tables: tables), [*tokens(), *torch.randn(2, HEADS, 5, SIZE // 2)]


def repeated(repeat):
    return lambda block, q, k, v: sdpa(q, repeat(k), repeat(v), is_causal=True)


SHARING = {
    "enable_gqa": {"keys": 2},
    "one for all": {"keys": 1},
    "expanded": {"keys": 2, "attend": repeated(repeat_kv)},
    "interleaved": {"keys": 2, "attend": repeated(lambda x: x.repeat_interleave(2, 1))},
    "tiled": {"keys": 2, "attend": repeated(lambda x: x.repeat(1, 2, 1, 1))},
    "before the rotation": {"keys": 2, "rotate": lambda x, *tables: pairs(repeat_kv(x), *tables)},
    "no rotation": {"keys": 2, "rotate": ROTATIONS["none"], "attend": repeated(lambda x: x.repeat_interleave(2, 1))},
    "one weight": {"keys": 2, "project": side_by_side},
    "one weight, one for all": {"keys": 1, "project": side_by_side},
    "one weight, by group": {"keys": 2, "project": by_group},
}


@variants(SHARING, WHOLE)
def shared_keys(parts):
    return decoder(**parts), tokens()


MASKS = {
    "filled": lambda scores, lower: scores.masked_fill(lower[:, :, :5, :5] == 0, -math.inf),
    "added": lambda scores, lower: scores + lower.log()[0, 0, :5, :5],
    "made in each call": lambda scores, lower: scores + torch.full((5, 5), -1e9, device=lower.device).triu(1),
}


@variants(MASKS, WHOLE)
def causal_masks(masked):
    return decoder(attend=by_hand(masked), keys=2), tokens()


@variant(runs(ENCODER, 1))
def mask_that_takes_only_its_dtype_from_the_scores():
    return decoder(attend=by_hand(lambda scores, lower: scores + scores.new_full((5, 5), -1e9).triu(1))), tokens()


SIZES = {"one token": (3, 1), "one sequence": (1, 5), "as many as heads": (HEADS, HEADS), "as the tables": (2, LONGEST)}


@variants(SIZES, WHOLE)
def sizes(shape):
    return decoder(keys=2), tokens(*shape)


@variant(WHOLE)
def last_token():
    return decoder(keys=2, end=lambda x: x[:, -1]), tokens()


@variants({"changing": entry(9, batches=(9, 7, 4)), "empty": 0})
def batch_that_changes_or_is_empty(batch):
    return decoder(keys=2), tokens(batch)


def with_cast_tables(x, *tables):
    return torch.cat(turned(*x.chunk(2, -1), *(y.type_as(x) for y in tables)), -1)


def in_float32(x, *tables):
    return halves(x.float(), *tables).type_as(x)


@variants(
    {
        "Llama": entry(llama_norm, halves),
        "Gemma": entry(gemma_norm, in_float32),
        "T5": entry(t5_norm, pairs),
        "module": entry(nn.RMSNorm, in_part(in_float32, 4)),
    },
    WHOLE,
)
def half_precision(norm, rotate):
    return decoder(norm=norm, rotate=rotate, keys=2).bfloat16(), [x.bfloat16() for x in tokens()]


def under_autocast(self, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return self.model(x)


@variants([halves, in_float32, with_cast_tables, in_part(pairs, 4)], WHOLE, precision=torch.bfloat16)
def autocast(rotate):
    return Body(under_autocast, model=decoder(rotate=rotate, keys=2)), tokens()
