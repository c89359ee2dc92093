"""Whole networks, which fuse only in parts."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from harness.suite import COLUMNS, Suite
from torch import Tensor, nn

from fusion_backend.bench.task import Task
from fusion_backend.bench.workloads import ConvViT


def unit(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + super().forward(x))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(*unit(3, 64), *unit(64, 64))
        self.middle = nn.Sequential(nn.MaxPool2d(2), *unit(64, 128), nn.ConvTranspose2d(128, 64, 2, 2))
        self.up = nn.Sequential(*unit(128, 64), nn.Conv2d(64, 2, 1))

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        return self.up(torch.cat([skip, self.middle(skip)], 1))


def vgg() -> nn.Module:
    stages = [[*unit(*sizes), nn.MaxPool2d(2)] for sizes in pairwise((3, 64, 128, 256))]
    return nn.Sequential(*(x for stage in stages for x in stage), nn.Flatten(), nn.Linear(256 * 8 * 8, 10))


def resnet() -> nn.Module:
    blocks = [Residual(*unit(128, 128), *unit(128, 128)[:2]) for _ in range(2)]
    return nn.Sequential(*unit(3, 128), nn.MaxPool2d(3, 2, 1), *blocks, nn.AdaptiveAvgPool2d(1))


def dcgan() -> nn.Module:
    stages = [[nn.ConvTranspose2d(2 * n, n, 4, 2, 1), nn.BatchNorm2d(n), nn.ReLU()] for n in (256, 128, 64)]
    return nn.Sequential(*(x for stage in stages for x in stage), nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh())


def diffusion() -> nn.Module:
    halves = [[nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 128, 3, padding=1)] for _ in range(4)]
    return nn.Sequential(
        nn.Conv2d(4, 128, 3, padding=1), Residual(*halves[0], *halves[1]), Residual(*halves[2], *halves[3])
    )


def long_encoder() -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(2)))


NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {  # with the input's shape
    "VGG": (vgg, (64, 3, 64, 64)),
    "ResNet": (resnet, (64, 3, 64, 64)),
    "U-Net": (UNet, (8, 3, 128, 128)),
    "DCGAN": (dcgan, (128, 512, 4, 4)),
    "diffusion": (diffusion, (32, 4, 32, 32)),
    "ConvViT 512, 10 images": (lambda: ConvViT(width=512, heads=8), (10, 3, 32, 32)),
    "ConvViT 512, 2048 images": (lambda: ConvViT(width=512, heads=8), (2048, 3, 32, 32)),
    "Encoder 256, 32 x 128 tokens": (long_encoder, (32, 128, 256)),
}


class Network(Task):
    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        make, shape = NETWORKS[self.workload]
        return make().to(device).train(self.run == "train"), (torch.randn(shape, device=device),)


TASKS = [Network(name, run, precision) for name in NETWORKS for precision, run in COLUMNS]
SUITE = Suite(TASKS)
