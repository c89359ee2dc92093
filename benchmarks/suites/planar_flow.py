"""Planar flows of other shapes than the reference model's."""

import torch
import torch.nn.functional as F
from harness.suite import Suite, takes_all
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, Task
from fusion_backend.bench.workloads import PlanarFlow

# rows, dim, steps, and the form
SHAPES = {
    "256 x 2, 16 steps": (256, 2, 16, ""),
    "2^20 x 1, 8 steps": (1 << 20, 1, 8, ""),
    "2^20 x 2, 2 steps": (1 << 20, 2, 2, ""),
    "2^20 x 2, 16 steps": (1 << 20, 2, 16, ""),
    "2^18 x 50, 8 steps": (1 << 18, 50, 8, ""),
    "2^17 x 256, 8 steps": (1 << 17, 256, 8, ""),
    "64 x 1024, 4 steps": (64, 1024, 4, ""),
    "2^15 x 1024, 2 steps": (1 << 15, 1024, 2, ""),
    "2^15 x 1024, 8 steps": (1 << 15, 1024, 8, ""),
    "128 x 64, 4 steps, per sample": (128, 64, 4, "per sample"),
    "2^17 x 64, 4 steps, per sample": (1 << 17, 64, 4, "per sample"),
    "2^13 x 1024, 4 steps, per sample": (1 << 13, 1024, 4, "per sample"),
    "256 x 10, 16 steps, z kept": (256, 10, 16, "kept"),
    "2^20 x 2, 8 steps, z kept": (1 << 20, 2, 8, "kept"),
    "2^18 x 32, 8 steps, z kept": (1 << 18, 32, 8, "kept"),
    "2^15 x 256, 2 steps, z kept": (1 << 15, 256, 2, "kept"),
    "2^17 x 64, 4 steps, per sample, z kept": (1 << 17, 64, 4, "per sample, kept"),
    "2^20 x 2, 16 steps, leaky ReLU": (1 << 20, 2, 16, "leaky"),
    "1024 x 2, 16 steps, leaky ReLU, inverse": (1024, 2, 16, "leaky inverse"),
    "2^18 x 32, 8 steps, leaky ReLU, inverse": (1 << 18, 32, 8, "leaky inverse"),
}
SLOPE = 0.2


def corrected(w: Tensor, u: Tensor) -> Tensor:
    overlap = (w * u).sum(1, keepdim=True)
    return u + (F.softplus(overlap) - 1 - overlap) * w / (w * w).sum(1, keepdim=True)


def tanh_step(z: Tensor, w: Tensor, u: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    h = torch.tanh((z * w).sum(1, keepdim=True) + b)
    return z + u * h, torch.log(torch.abs(1 + ((1 - h**2) * w * u).sum(1)) + 1e-8)


def leaky_step(z: Tensor, w: Tensor, u: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    height = (z * w).sum(1, keepdim=True) + b
    slope = torch.where(height[:, 0] < 0, SLOPE, 1.0)
    return z + u * F.leaky_relu(height, SLOPE), torch.log(torch.abs(1 + slope * (w * u).sum(1)))


def inverse_leaky_step(z: Tensor, w: Tensor, u: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    height = (z * w).sum(1, keepdim=True) + b
    scaled = torch.where(height < 0, SLOPE, 1.0) * u
    stretch = 1 + (w * scaled).sum(1, keepdim=True)
    return z - scaled * (height / stretch), -torch.log(torch.abs(stretch[:, 0]))


class StackedFlow(nn.Module):
    def __init__(self, rows: int, dim: int, steps: int, form: str) -> None:
        super().__init__()
        self.step = {"leaky": leaky_step, "leaky inverse": inverse_leaky_step}.get(form, tanh_step)
        self.keeps, rows = "kept" in form, rows if "per sample" in form else 1
        self.w, self.u = (nn.Parameter(torch.randn(steps, rows, dim) / dim**0.5) for _ in range(2))
        self.b = nn.Parameter(0.1 * torch.randn(steps, rows, 1))

    def forward(self, z: Tensor) -> tuple[Tensor | list[Tensor], Tensor]:
        path, terms = [], []
        for w, u, b in zip(self.w, self.u, self.b, strict=True):
            z, term = self.step(z, w, corrected(w, u), b)
            path.append(z)
            terms.append(term)
        return path if self.keeps else z, torch.stack(terms).sum(0)


class ShapeTask(Task):
    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        rows, dim, steps, form = SHAPES[self.workload]
        model = StackedFlow(rows, dim, steps, form) if form else PlanarFlow(dim, steps)
        return model.to(device), (torch.randn(rows, dim, device=device),)


TASKS = [ShapeTask(shape, run) for shape in SHAPES for run in PASSES]
SUITE = Suite(TASKS, takes=takes_all)
