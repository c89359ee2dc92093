"""Dropout, gates, norms between layers and towers, as libraries write them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from harness.suite import COLUMNS, Suite, takes_all
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, Task
from fusion_backend.bench.workloads import ConvViT

DROPOUT = 0.1


def mlp(between: Callable[[int], list[nn.Module]], *widths: int) -> nn.Module:
    hidden = [layer for sizes in pairwise(widths[:-1]) for layer in (nn.Linear(*sizes), *between(sizes[1]))]
    return nn.Sequential(*hidden, nn.Linear(*widths[-2:]))


class Gated(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.up(x).chunk(2, -1)
        return self.down(value * F.gelu(gate))


class Towers(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.actor, self.critic = (mlp(lambda _: [nn.Tanh()], 17, width, width, outputs) for outputs in (6, 1))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(x), self.critic(x)


class GatedLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention, self.block = nn.MultiheadAttention(width, 4, batch_first=True), Gated(width, 2 * width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        y = self.norms[0](x)
        x = x + self.attention(y, y.clone(), y, need_weights=False)[0]  # the copy keeps it off PyTorch's fast path
        return x + self.block(self.norms[1](x))


class DroppedAttention(nn.Module):
    """The projection is a parameter, so that its gradient is computed."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self.packed = nn.Parameter(torch.randn(batch, 9, 3, 8, 24))

    def forward(self, _: Tensor) -> Tensor:
        q, k, v = self.packed.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT).transpose(1, 2).flatten(2)


def dropped_vit(_: int) -> nn.Module:
    model = ConvViT()
    model.layers = nn.ModuleList(nn.TransformerEncoderLayer(128, 4, 512, DROPOUT, batch_first=True) for _ in range(6))
    return model


def dropped(_: int) -> list[nn.Module]:
    return [nn.ReLU(), nn.Dropout(DROPOUT)]


def normed(width: int) -> list[nn.Module]:
    return [nn.LayerNorm(width), nn.SiLU()]


def batch_normed(width: int) -> list[nn.Module]:
    return [nn.BatchNorm1d(width), nn.ReLU()]


# For each form: the model for a batch size, the rest of its input's shape, the batch sizes and the passes.
FORMS: dict[str, tuple[Callable[[int], nn.Module], tuple[int, ...], tuple[int, ...], tuple[str, ...]]] = {
    "ConvViT, dropout": (dropped_vit, (3, 32, 32), (2048,), ("train",)),
    "Attention, 9 tokens, dropout": (DroppedAttention, (1,), (8, 4096), ("train",)),
    "MLP 64, dropout": (lambda _: mlp(dropped, 32, 64, 64, 64, 16), (32,), (256, 1 << 17), ("train",)),
    "MLP 256, dropout": (lambda _: mlp(dropped, 32, 256, 256, 16), (32,), (256, 1 << 15), ("train",)),
    "MLP 64, layer norms": (lambda _: mlp(normed, 32, 64, 64, 16), (32,), (256, 1 << 17), PASSES),
    "MLP 256, layer norms": (lambda _: mlp(normed, 32, 256, 256, 16), (32,), (256, 1 << 15), PASSES),
    "Layer 128, layer norm": (
        lambda _: nn.Sequential(nn.Linear(128, 128), *normed(128)),
        (128,),
        (256, 1 << 15),
        PASSES,
    ),
    "MLP 128, batch norms": (lambda _: mlp(batch_normed, 32, 128, 128, 16), (32,), (256, 1 << 15), ("infer",)),
    "Towers 64": (lambda _: Towers(64), (17,), (64, 1 << 17), PASSES),
    "Towers 256": (lambda _: Towers(256), (17,), (256, 1 << 15), PASSES),
    "GEGLU 64, 256": (lambda _: Gated(64, 256), (64,), (256, 1 << 15), PASSES),
    "GEGLU 512, 1024": (lambda _: Gated(512, 1024), (512,), (32, 4096), PASSES),
    "Encoder 128, 8 tokens, GEGLU": (
        lambda _: nn.Sequential(GatedLayer(128), GatedLayer(128)),
        (8, 128),
        (512,),
        PASSES,
    ),
}


@dataclass(frozen=True)
class Point(Task):
    batch: int = 0

    def __str__(self) -> str:
        return f"{super().__str__()} {self.batch}"

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        make, shape, *_ = FORMS[self.workload]
        return make(self.batch).to(device).train(self.run == "train"), (torch.randn(self.batch, *shape, device=device),)


POINTS = [
    Point(name, run, precision, batch)
    for name, (_, _, batches, passes) in FORMS.items()
    for batch, (precision, run) in product(batches, COLUMNS)
    if run in passes
]


SUITE = Suite(POINTS, takes=takes_all)
