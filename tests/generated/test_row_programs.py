"""Random code along the rows, between random layers, agrees with eager in float64. SEEDS=200 tries more."""

import itertools
import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, check_agrees, forward_ops
from torch import nn

SEEDS = int(os.environ.get("SEEDS", 24))
MANY = int(os.environ.get("MANY", 5003 if DEVICE == "cuda" else 70))  # on a GPU, they take other layouts
WIDEST = 256

# `x` is any value, `y` one of its shape, `d` one of its dims after the rows, and `n` that dim's size.
SAME_SHAPE = [
    *("{x}.tanh()", "{x}.sin() * {y}", "{x} - {y}", "F.softplus({x})", "torch.where({x} > 0.1, {y}, 0.3)"),
    *("{x}.softmax({d})", "{x}.log_softmax({d})", "{x}.cumsum({d}) / {n}", "{x}.cos().cumprod({d})"),
    *("{x}.flip({d})", "{x}.roll(2, {d})", "F.layer_norm({x}, {x}.shape[-1:], eps=0.1)"),
    *("{x} / (1 + {x}.norm(dim={d}, keepdim=True))", "{x} - {y}.mean({d}, keepdim=True)"),
    *("(1 + {x}.abs()).lgamma()", "(0.5 + {x}.sigmoid()).digamma()", "torch.atan2({x}, 1 + {y}.abs())"),
    *("{x}.sigmoid().logit(0.01)", "torch.hypot({x}, 2 + {y}.cos())", "(0.9 * {x}.tanh()).erfinv()"),
    *("({x}.tanh() - 1.5) % 3", "({x}.tanh() + 4).fmod(2.5)", "{x}.nan_to_num().where({y}.isfinite(), 0.0)"),
    *("{x} * ({y} > -9).all({d}, keepdim=True)", "assigned({x}, {d}, {y}.sin())"),
    "{x}.scatter_add({d}, {y}.argmin({d}, keepdim=True), {y}.narrow({d}, 0, 1))",
    "{x}.scatter({d}, {y}.argmin({d}, keepdim=True), 0.5)",
    *("{x}.sort(dim={d}, stable=True).values", "{x} - {y}.detach().median({d}, keepdim=True).values"),
    *("{x}.unsqueeze(1).tril(1)[:, 0]", "{x} * torch.add(*torch.var_mean({y}, {d}, keepdim=True)).tanh()"),
]
OTHER_SHAPE = [
    *(f"{{x}}.{name}({{d}}, keepdim=True)" for name in ("sum", "mean", "amax", "amin", "logsumexp", "var")),
    *("{x}.cos().prod({d})", "{x}.max({d}).values", "{x}.select({d}, {n} // 2)", "{x}.narrow({d}, 1, {n} - 1)"),
    *("{x}[..., ::2]", "{x}.chunk(2, {d})[1]", "torch.cat([{x}, {y}.sin()], {d})", "torch.stack([{x}, {y}], {d})"),
    *("F.pad({x}, (1, 2), value=0.5)", "{x}.flatten(1)", "{x}.transpose(1, -1)", "{x}.unflatten({d}, (2, -1))"),
    *("F.pad({x}.flatten(1), (1, 1), 'circular')", "{x} * (({y}.argmin({d}, keepdim=True) - 2) // 2)"),
    *("{x}.repeat_interleave(2, {d})", "{x}.unsqueeze(-1) * {y}[..., None, :2]"),
    *("{x}.diff(dim={d})", "{x}[..., [-1, 0, 0]]", "{x}.take_along_dim({y}.argmax({d}, keepdim=True), {d})"),
    *("F.cosine_similarity({x}, 2 + {y}.cos(), {d}, eps=0.5)", "F.pairwise_distance({x}, 9 + {y}.cos(), keepdim=True)"),
    "{x}.gather(-1, torch.searchsorted((2 + {y}.cos()).cumsum(-1), 2 + {y}[..., :2].sin()) % {x}.shape[-1])",
    "{x}.gather({d}, {y}.argmin({d}, keepdim=True))",
    *("{x}[..., :4].diag_embed(1)", "{x}.detach().topk(2, {d}).values * {y}.narrow({d}, 0, 1)"),
    "torch.linalg.solve_triangular(0.3 * {x}[..., :3, None].sin() + (2 + {y}[..., :3].cos()).diag_embed(), "
    "{y}[..., :3, None], upper=False)",
    "{x}.flatten(1).gather(1, label[:, None].clamp(0, {x}[0].numel() - 1))",
    "torch.cat([{x}.flatten(1), F.one_hot(label, 3).to({x}.dtype), x], 1)",
]
# `{i}` is an index for each row, which may be negative, and `self.table` is as wide as `x`.
LOOKUPS = [
    *("self.table[{i}]", "x + F.embedding({i}.abs(), self.table, padding_idx=1)"),
    *("torch.cat([x, self.table.index_select(0, {i}.abs())], 1)", "self.table[{i}] * self.table[1 - {i}]"),
    "F.embedding(torch.stack([{i}.abs(), label], 1), self.table)",
    "(self.table[((9 * x.detach()).long() * 2654435761 ^ {i}[:, None]) % 59] * x.detach()[..., None]).mean(1)",
]
ENDS = [
    "{x}",
    "{x}, {y}",
    "{x}.square().mean()",
    "F.cross_entropy(torch.cat([{x}.flatten(1), x[:, :3]], 1), label, ignore_index=1, label_smoothing=0.1)",
    "({x}.flatten(1).sum(1).tanh() * x[:, 0]).mean() + {y}.sum() / len(x)",
    "{x}.new_zeros(4, *{x}.shape[1:], dtype=x.dtype).index_add(0, label, {x}.to(x.dtype)) / len(x)",
]


def assigned(x, dim, y):
    x = x.clone(memory_format=torch.contiguous_format)
    index = (*[slice(None)] * dim, slice(1, None, 1 + dim % 2))
    x[index] = y[index]
    x[..., 0] = 0.25
    x[..., -1] += y[..., 0]
    return x


class Generated(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng, self.layers, self.lines = random.Random(seed), nn.ModuleList(), []
        self.rows, self.autocast = rng.choice([1, 19, 19, 300, MANY, MANY]), rng.random() < 0.2
        known = {"self": self, "torch": torch, "F": F, "x": torch.randn(2, 7), "label": torch.ones(2, dtype=torch.long)}
        known["assigned"] = assigned
        values, numbers = ["x"], itertools.count()

        def written(template):
            x = values[-1]
            y, d = rng.choice([y for y in values if known[y].shape == known[x].shape]), rng.randrange(1, known[x].dim())
            return template.format(x=x, y=y, d=d, n=known[x].shape[d]), known[x].shape[d]

        def add(code):
            try:
                value = eval(code, known)
            except RuntimeError:
                return False
            if fits := 2 <= value.dim() <= 4 and 0 < math.prod(value.shape[1:]) <= WIDEST:
                values.append(f"h{next(numbers)}")
                known[values[-1]] = value
                self.lines.append(f"{values[-1]} = {code}")
            return fits

        if seed % 3 == 2:
            self.table = nn.Parameter(torch.randn(60, 7))
            add(LOOKUPS[seed // 3 % len(LOOKUPS)].format(i="(20 * label - 20)"))
        for layer in range(rng.choice([1, 2, 2, 3])):
            for _ in range(rng.choice([0, 0, 2]) if layer == 0 else 0):
                add(written(rng.choice(SAME_SHAPE))[0])
            self.layers.append(nn.Linear(known[values[-1]][0].numel(), rng.choice([4, 12, 24, 40, 96, 200])))
            add(f"self.layers[{layer}]({values[-1]}.flatten(1))")
            if known[values[-1]].shape[1] > 4 and rng.random() < 0.6:
                add(f"{values[-1]}.unflatten(1, {rng.choice([(4, -1), (-1, 4), (2, 2, -1)])})")
            for _ in range(rng.choice([1, 2, 3, 4])):
                code, size = written(rng.choice(rng.choice([SAME_SHAPE, OTHER_SHAPE])))
                if size > 1:
                    add(code)
        values[:] = values[-2:]
        self.lines.append(f"return {written(rng.choice(ENDS))[0]}, {values[-1]}[:, -1]")
        exec("\n    ".join(["def body(self, x, label):", *self.lines]), known)
        self.body = known["body"]

    def forward(self, x, label):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.autocast and x.dtype == torch.float32):
            return self.body(self, x, label)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_row_program_agrees_with_eager(seed):
    model = Generated(seed)
    print(f"{model.rows} rows, autocast {model.autocast}", *model.lines, sep="\n")
    inputs, precision = (torch.randn(model.rows, 7), torch.randint(3, (model.rows,))), torch.bfloat16
    check_agrees(model, inputs, batches=(None,), precision=precision if model.autocast else None)
    assert "fusion::linear_forward" in forward_ops(model, inputs)
