"""Races whole convolutional networks under `fuse="auto"` against Inductor, and prints a Markdown table."""

import os
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from sweep import sweep
from torch import Tensor, nn

from fusion_backend.bench.task import Task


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


NETWORKS = {
    "VGG": (vgg, (64, 3, 64, 64)),
    "ResNet": (resnet, (64, 3, 64, 64)),
    "U-Net": (UNet, (8, 3, 128, 128)),
    "DCGAN": (dcgan, (128, 512, 4, 4)),
    "diffusion": (diffusion, (32, 4, 32, 32)),
}


class Network(Task):
    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        make, shape = NETWORKS[self.workload]
        return make().to(device).train(self.run == "train"), (torch.randn(shape, device=device),)


def main() -> None:
    settings = list(product(("infer", "train"), ("fp32", "bf16")))
    tasks = [Network(name, *setting) for name in NETWORKS for setting in settings]
    figures = sweep(tasks, len(os.sched_getaffinity(0)), fuse="auto")
    print(f"| Network | {' | '.join(map(' '.join, settings))} |\n{'| --- ' * (len(settings) + 1)}|")
    for name in NETWORKS:
        found = (figures.get(Network(name, *setting)) for setting in settings)
        print(f"| {name} | {' | '.join(f'{x.ratio:.2f}' if x else '' for x in found)} |")
    raise SystemExit(len(figures) < len(tasks))


if __name__ == "__main__":
    main()
