"""Norm blocks as libraries write them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from harness.suite import Suite, of_family
from torch import Tensor, nn

from fusion_backend.bench.task import Task

CHANNELS = 128
SAMPLES = {"large": 64, "medium": 16}  # with 1024 pixels each, which makes 2^23 and 2^21 elements
SIZES = {1: (1024,), 2: (32, 32), 3: (4, 16, 16)}


class Block(nn.Module):
    """Has the layers of all forms. `body` picks some, and a 1 x 1 convolution follows it."""

    def __init__(self, body: "Body", dims: int) -> None:
        super().__init__()
        convolution = getattr(nn, f"Conv{dims}d")
        self.body, self.prelu = body, nn.PReLU(CHANNELS)
        self.conv = convolution(CHANNELS, CHANNELS, 3, padding=1)
        self.side, self.last = (convolution(CHANNELS, CHANNELS, 1) for _ in range(2))
        self.bn, self.side_bn = (getattr(nn, f"BatchNorm{dims}d")(CHANNELS) for _ in range(2))
        self.gn, self.instance = nn.GroupNorm(32, CHANNELS), nn.InstanceNorm2d(CHANNELS, track_running_stats=True)
        self.join = convolution(2 * CHANNELS, CHANNELS, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.last(self.body(self, x, embedding))


Body = Callable[[Block, Tensor, Tensor], Tensor]


def u_net(m: Block, x: Tensor, _: Tensor) -> Tensor:
    skip = m.bn(m.conv(x)).relu()
    below = m.side(F.max_pool2d(skip, 2))
    return m.join(torch.cat([F.interpolate(below, scale_factor=2), skip], 1))


@dataclass(frozen=True)
class Form:
    body: Body
    runs: str  # "train" and "eval" are large and in bf16, unless "/fp32" or "/medium" follows
    channels_last: bool = True
    dims: int = 2


def residual(m: Block, x: Tensor, _: Tensor) -> Tensor:
    return (m.bn(m.conv(x)) + x).relu()


def norm_first(m: Block, x: Tensor, _: Tensor) -> Tensor:
    return F.silu(m.gn(x))


FORMS = {
    "conv, BN, residual, ReLU": Form(residual, "train train/fp32 train/medium"),
    "conv, BN, residual, ReLU in NCHW": Form(residual, "train", channels_last=False),
    "conv, BN, residual from conv, BN, ReLU": Form(
        lambda m, x, _: (m.bn(m.conv(x)) + m.side_bn(m.side(x))).relu(), "train"
    ),
    "conv, GN, residual, SiLU": Form(lambda m, x, _: F.silu(m.gn(m.conv(x)) + x), "train eval"),
    "GN, SiLU": Form(norm_first, "train train/medium eval eval/fp32 eval/medium"),
    "GN, SiLU in NCHW": Form(norm_first, "train eval", channels_last=False),
    "cat, GN, SiLU": Form(lambda m, x, _: F.silu(m.gn(torch.cat([m.conv(x)[:, :64], x[:, 64:]], 1))), "train"),
    "BN, ReLU": Form(lambda m, x, _: m.bn(x).relu(), "train"),
    "conv, embedding, GN, SiLU": Form(
        lambda m, x, embedding: F.silu(m.gn(m.conv(x) + embedding[:, :, None, None])),
        "train train/medium eval eval/medium",
    ),
    "conv, BN, ReLU, skip, max": Form(u_net, "train train/fp32 eval"),
    "conv, BN, PReLU": Form(lambda m, x, _: m.prelu(m.bn(m.conv(x))), "train train/medium"),
    "conv, GN, PReLU": Form(lambda m, x, _: m.prelu(m.gn(m.conv(x))), "eval"),
    "conv, IN with running statistics, ReLU": Form(lambda m, x, _: m.instance(m.conv(x)).relu(), "train"),
    "conv, BN, ReLU, max 3/2/1": Form(
        lambda m, x, _: F.max_pool2d(m.bn(m.conv(x)).relu(), 3, 2, 1), "train train/fp32 train/medium eval"
    ),
    "conv, ReLU, max 3/2": Form(lambda m, x, _: F.max_pool2d(m.conv(x).relu(), 3, 2), "train eval"),
    "conv, BN, ReLU, mean 3/2/1": Form(lambda m, x, _: F.avg_pool2d(m.bn(m.conv(x)).relu(), 3, 2, 1), "train"),
    "1-D conv, BN, ReLU, max": Form(lambda m, x, _: F.max_pool1d(m.bn(m.conv(x)).relu(), 2), "train eval", False, 1),
    "3-D conv, BN, ReLU, max": Form(lambda m, x, _: F.max_pool3d(m.bn(m.conv(x)).relu(), 2), "train eval", False, 3),
}


@dataclass(frozen=True)
class Point(Task):
    """`run` is "train", or "infer" in eval mode."""

    size: str = ""

    def __str__(self) -> str:
        return f"{super().__str__()} {self.size}"

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        form, samples, trains = FORMS[self.workload], SAMPLES[self.size], self.run == "train"
        layout = torch.channels_last if form.channels_last else torch.contiguous_format
        model = Block(form.body, form.dims).to(device, memory_format=layout).train(trains)
        x = torch.randn(samples, CHANNELS, *SIZES[form.dims], device=device).to(memory_format=layout)
        embedding = torch.randn(samples, CHANNELS, device=device)
        return model, (x.requires_grad_(trains), embedding.requires_grad_(trains))


def point(form: str, run: str) -> Point:
    precision, size = "fp32" if "fp32" in run else "bf16", "medium" if "medium" in run else "large"
    return Point(form, "train" if "train" in run else "infer", precision, size)


POINTS = [point(name, run) for name, form in FORMS.items() for run in form.runs.split()]


SUITE = Suite(POINTS, takes=lambda _, matches: any(x.applied for x in of_family("conv_norm", matches)))
