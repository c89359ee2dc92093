"""One large convolution, and the few ops that follow it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch
from harness.layers import Apply
from harness.suite import Suite, bars
from torch import Tensor, nn

from fusion_backend.bench.task import Task

MEAN_BAR = 1.5  # of the GPU ratios in inference


class Convolution(NamedTuple):
    kind: str  # "Conv" or "ConvTranspose"
    inputs: int
    outputs: int
    kernel: int
    stride: int
    padding: int
    batch: int
    sides: tuple[int, ...]  # of the input
    channels_last: bool = False

    def __str__(self) -> str:
        name = self.kind.replace("Transpose", "T")
        layer = f"{name}({self.inputs}, {self.outputs}, {self.kernel}, {self.stride}, {self.padding})"
        return f"{layer} on {' x '.join(map(str, (self.batch, *self.sides)))}" + ", channels-last" * self.channels_last

    def module(self, name: str, *arguments: object, **options: object) -> nn.Module:
        """PyTorch's module of that name for these images, such as `MaxPool3d` for "MaxPool"."""
        return getattr(nn, f"{name}{len(self.sides)}d")(*arguments, **options)

    def of_each_channel(self, function: Callable[[Tensor, Tensor], Tensor]) -> nn.Module:
        """`function` also takes a parameter with a value for each channel."""
        return Apply(function, [self.outputs, *[1] * len(self.sides)])


# Their results have 2^24 to 2^27 elements. Plain and transposed ones take turns.
PLANES = [
    Convolution("Conv", 3, 16, 3, 1, 0, 64, (256, 256)),
    Convolution("ConvTranspose", 64, 64, 4, 2, 1, 32, (64, 64)),
    Convolution("Conv", 8, 64, 3, 1, 1, 128, (128, 128)),
    Convolution("ConvTranspose", 16, 32, 3, 1, 0, 64, (128, 128), channels_last=True),
    Convolution("Conv", 64, 128, 3, 1, 1, 64, (64, 64), channels_last=True),
    Convolution("ConvTranspose", 128, 64, 5, 2, 2, 32, (48, 48)),
    Convolution("Conv", 32, 64, 5, 2, 2, 64, (128, 128)),
    Convolution("ConvTranspose", 32, 128, 3, 2, 1, 64, (64, 64)),
]
VOLUMES = [
    Convolution("ConvTranspose", 32, 16, 3, 2, 1, 16, (16, 32, 32)),
    Convolution("Conv", 3, 16, 3, 1, 0, 64, (16, 64, 64)),
    Convolution("ConvTranspose", 64, 32, 4, 2, 1, 32, (8, 16, 16), channels_last=True),
    Convolution("Conv", 8, 32, 5, 1, 2, 32, (32, 32, 32)),
    Convolution("ConvTranspose", 3, 24, 3, 1, 0, 128, (16, 32, 32)),
    Convolution("Conv", 32, 64, 3, 1, 1, 32, (16, 32, 32), channels_last=True),
    Convolution("ConvTranspose", 16, 64, 5, 2, 2, 16, (16, 32, 32)),
    Convolution("Conv", 16, 128, 4, 2, 1, 16, (32, 64, 64)),
]


def image_mean(y: Tensor) -> Tensor:
    return y.mean(list(range(2, y.dim())))


def channel_min(y: Tensor) -> Tensor:
    return y.min(1, keepdim=True).values


def channel_logsumexp(y: Tensor) -> Tensor:
    return y.logsumexp(1, keepdim=True)


def channel_norm(c: Convolution) -> list[nn.Module]:
    return [Apply(lambda y: y.movedim(1, -1)), nn.LayerNorm(c.outputs), Apply(lambda y: y.movedim(-1, 1))]


# Softmax, min, max, sum, logsumexp and LN are over the channels, and a mean is over the image.
TAILS: dict[str, Callable[[Convolution], list[nn.Module]]] = {
    "ReLU, bias": lambda c: [nn.ReLU(), c.of_each_channel(torch.add)],
    "Mish, tanh": lambda c: [nn.Mish(), nn.Tanh()],
    "scale, leaky ReLU, GELU": lambda c: [c.of_each_channel(torch.mul), nn.LeakyReLU(), nn.GELU()],
    "clamp, gate, residual": lambda c: [Apply(lambda y: y.clamp(-1, 1) * y.sigmoid() + y)],
    "softmax": lambda c: [nn.Softmax(1)],
    "softmax, bias, sigmoid": lambda c: [nn.Softmax(1), c.of_each_channel(torch.add), nn.Sigmoid()],
    "min, tanh": lambda c: [Apply(channel_min), nn.Tanh()],
    "hardswish, logsumexp": lambda c: [nn.Hardswish(), Apply(channel_logsumexp)],
    "LN, GELU": lambda c: [*channel_norm(c), nn.GELU()],
    "SiLU, sum": lambda c: [nn.SiLU(), Apply(lambda y: y.sum(1))],
    "tanh, max pool": lambda c: [nn.Tanh(), c.module("MaxPool", 2)],
    "average pool, sigmoid, scale": lambda c: [c.module("AvgPool", 2), nn.Sigmoid(), c.of_each_channel(torch.mul)],
    "softmax, max pool": lambda c: [nn.Softmax(1), c.module("MaxPool", 2)],
    "max pool, logsumexp, ReLU": lambda c: [c.module("MaxPool", 2), Apply(channel_logsumexp), nn.ReLU()],
    "LN, average pool": lambda c: [*channel_norm(c), c.module("AvgPool", 2)],
    "GELU, mean": lambda c: [nn.GELU(), Apply(image_mean)],
    "ReLU, adaptive pool, softmax": lambda c: [nn.ReLU(), c.module("AdaptiveAvgPool", 1), nn.Softmax(1)],
    "max pool, hardtanh, mean": lambda c: [c.module("MaxPool", 2), nn.Hardtanh(), Apply(image_mean)],
    "BN, ReLU": lambda c: [c.module("BatchNorm", c.outputs), nn.ReLU()],
    "Mish, BN, average pool": lambda c: [nn.Mish(), c.module("BatchNorm", c.outputs), c.module("AvgPool", 2)],
    "eval BN, SiLU, max": lambda c: [c.module("BatchNorm", c.outputs).eval(), nn.SiLU(), Apply(lambda y: y.amax(1))],
    "GN, hardswish, mean": lambda c: [nn.GroupNorm(8, c.outputs), nn.Hardswish(), Apply(image_mean)],
    "SiLU, GN, min": lambda c: [nn.SiLU(), nn.GroupNorm(4, c.outputs), Apply(channel_min)],
    "IN, leaky ReLU": lambda c: [c.module("InstanceNorm", c.outputs), nn.LeakyReLU()],
}

# 2^28 to 2^30 elements. Their tails reduce, so that the check in float64 fits a card.
HUGE = [
    ("min, tanh", Convolution("ConvTranspose", 64, 128, 4, 2, 1, 32, (128, 128))),
    ("max pool, logsumexp, ReLU", Convolution("ConvTranspose", 16, 32, 4, 2, 1, 32, (32, 32, 32))),
    ("GELU, mean", Convolution("Conv", 16, 64, 3, 1, 1, 128, (256, 256))),
    ("max pool, hardtanh, mean", Convolution("Conv", 8, 64, 3, 1, 1, 64, (512, 512))),
]


@dataclass(frozen=True)
class Chain(Task):
    """Batch norms use the batch's statistics in both passes, unless the tail says "eval"."""

    convolution: Convolution = PLANES[0]

    def __str__(self) -> str:
        return f"{super().__str__()} {self.convolution}"

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        c = self.convolution
        with torch.device(device):
            first = c.module(c.kind, c.inputs, c.outputs, c.kernel, c.stride, c.padding)
            model, x = nn.Sequential(first, *TAILS[self.workload](c)), torch.randn(c.batch, c.inputs, *c.sides)
        if c.channels_last:
            layout = torch.channels_last if len(c.sides) == 2 else torch.channels_last_3d
            first.to(memory_format=layout)
            x = x.to(memory_format=layout)
        return model, (x,)


# Each tail follows a 2-D and a 3-D convolution, of which one is transposed.
MODELS = [(tail, c) for tail, *pair in zip(TAILS, cycle(PLANES), cycle(VOLUMES)) for c in pair]
INFERENCE = [Chain(tail, "infer", convolution=c) for tail, c in [*MODELS, *HUGE]]
TRAINING = [Chain(tail, "train", convolution=c) for tail, c in MODELS[::3]]
SUITE = Suite([*INFERENCE, *TRAINING], misses=bars(MEAN_BAR, INFERENCE), counts_matches=True, is_large=True)
