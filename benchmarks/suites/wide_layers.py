"""One wide float32 layer, and the few ops that follow it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch
from harness.layers import Apply
from harness.suite import Suite, bars
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, Task

MEAN_BAR = 2.1  # of the GPU ratios in both passes


class Shape(NamedTuple):
    rows: int
    inputs: int
    outputs: int


SHAPES = [
    Shape(1024, 8192, 8192),
    Shape(128, 32768, 4096),
    Shape(4096, 768, 3072),
    Shape(16384, 1024, 1024),
    Shape(256, 4096, 32768),
    Shape(4096, 3072, 768),
    Shape(2048, 4096, 4096),
    Shape(32768, 768, 768),
    Shape(128, 16384, 16384),
    Shape(1000, 3000, 5000),  # no multiple of a tile
]

# What follows the layer, for its number of outputs. A reduction is of each row unless it says otherwise.
TAILS: dict[str, Callable[[int], list[nn.Module]]] = {
    "GELU": lambda n: [nn.GELU()],
    "scale, clamp, Mish": lambda n: [Apply(torch.mul, [n]), nn.Hardtanh(-2, 2), nn.Mish()],
    "sigmoid, residual": lambda n: [Apply(lambda y: 2 * y.sigmoid() + y)],
    "sum": lambda n: [Apply(lambda y: (y / 2).sum(1, keepdim=True))],
    "sigmoid, sum": lambda n: [nn.Sigmoid(), Apply(lambda y: y.sum(1))],
    "ReLU, mean of each column": lambda n: [nn.ReLU(), Apply(lambda y: y.mean(0))],
    "mean square of all": lambda n: [Apply(lambda y: y.square().mean())],
    "max, GELU": lambda n: [Apply(lambda y: y.max(1, keepdim=True).values), nn.GELU()],
    "minus max": lambda n: [Apply(lambda y: y - y.amax(1, keepdim=True))],
    "max pool, sum": lambda n: [Apply(lambda y: nn.functional.max_pool1d(y[:, None], 2)[:, 0].sum(1))],
    "logsumexp": lambda n: [Apply(lambda y: y.logsumexp(1))],
    "SiLU, logsumexp, leaky ReLU": lambda n: [nn.SiLU(), Apply(lambda y: y.logsumexp(1, True)), nn.LeakyReLU()],
    "GELU, softmax": lambda n: [nn.GELU(), nn.Softmax(1)],
    "LN, GELU": lambda n: [nn.LayerNorm(n), nn.GELU()],
    "RMS norm": lambda n: [nn.RMSNorm(n, eps=1e-6)],
    "BN, ReLU": lambda n: [nn.BatchNorm1d(n), nn.ReLU()],
    "GN, hardtanh": lambda n: [nn.GroupNorm(8, n), nn.Hardtanh()],
    "SiLU, GN, min": lambda n: [nn.SiLU(), nn.GroupNorm(8, n), Apply(lambda y: y.amin(1))],
}
BARE = "nothing"


@dataclass(frozen=True)
class Point(Task):
    """Batch norms use the batch's statistics in both passes. The input needs a gradient, as in a larger model."""

    shape: Shape = SHAPES[0]

    def __str__(self) -> str:
        return f"{super().__str__()} {self.size}"

    @property
    def size(self) -> str:
        return " x ".join(map(str, self.shape))

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        rows, inputs, outputs = self.shape
        with torch.device(device):
            tail = [] if self.workload == BARE else TAILS[self.workload](outputs)
            model, x = nn.Sequential(nn.Linear(inputs, outputs), *tail), torch.randn(rows, inputs)
        return model, (x.requires_grad_(self.run == "train"),)


# Each shape runs bare, and each tail on the next two shapes in turn.
MODELS = [*((BARE, shape) for shape in SHAPES), *zip((x for x in TAILS for _ in range(2)), cycle(SHAPES))]
POINTS = [Point(tail, run, shape=shape) for tail, shape in MODELS for run in PASSES]
SUITE = Suite(POINTS, misses=bars(MEAN_BAR, POINTS), counts_matches=True, is_large=True)
