"""Races planar flows of other shapes than the two workloads against Inductor, and prints a Markdown table."""

import os

import torch
import torch.nn.functional as F
from sweep import sweep
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, Task
from fusion_backend.bench.workloads import PlanarFlow

# rows, dim, steps, and whether each row has its own parameters
SHAPES = {
    "256 x 2, 16 steps": (256, 2, 16, False),
    "2^20 x 1, 8 steps": (1 << 20, 1, 8, False),
    "2^20 x 2, 2 steps": (1 << 20, 2, 2, False),
    "2^20 x 2, 16 steps": (1 << 20, 2, 16, False),
    "2^18 x 50, 8 steps": (1 << 18, 50, 8, False),
    "2^17 x 256, 8 steps": (1 << 17, 256, 8, False),
    "64 x 1024, 4 steps": (64, 1024, 4, False),
    "2^15 x 1024, 2 steps": (1 << 15, 1024, 2, False),
    "2^15 x 1024, 8 steps": (1 << 15, 1024, 8, False),
    "128 x 64, 4 steps, per sample": (128, 64, 4, True),
    "2^17 x 64, 4 steps, per sample": (1 << 17, 64, 4, True),
    "2^13 x 1024, 4 steps, per sample": (1 << 13, 1024, 4, True),
}


class PerSampleFlow(nn.Module):
    def __init__(self, rows: int, dim: int, steps: int) -> None:
        super().__init__()
        self.w, self.u = (nn.Parameter(torch.randn(steps, rows, dim) / dim**0.5) for _ in range(2))
        self.b = nn.Parameter(0.1 * torch.randn(steps, rows, 1))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        terms = []
        for w, u, b in zip(self.w, self.u, self.b, strict=True):
            overlap = (w * u).sum(1, keepdim=True)
            u = u + (F.softplus(overlap) - 1 - overlap) * w / (w * w).sum(1, keepdim=True)
            h = torch.tanh((z * w).sum(1, keepdim=True) + b)
            z = z + u * h
            terms.append(torch.log(torch.abs(1 + ((1 - h**2) * w * u).sum(1)) + 1e-8))
        return z, torch.stack(terms).sum(0)


class ShapeTask(Task):
    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        rows, dim, steps, per_sample = SHAPES[self.workload]
        model = PerSampleFlow(rows, dim, steps) if per_sample else PlanarFlow(dim, steps)
        return model.to(device), (torch.randn(rows, dim, device=device),)


def main() -> None:
    tasks = [ShapeTask(shape, run) for shape in SHAPES for run in PASSES]
    figures = sweep(tasks, len(os.sched_getaffinity(0)))
    print("| Flow | Pass | Inductor, GPU µs | Ours | Ratio | Inductor, peak MiB | Ours |")
    print("| --- " * 7 + "|")
    for task, x in figures.items():
        peaks = f"{x.inductor_bytes / 2**20:.2f} | {x.fused_bytes / 2**20:.2f}"
        print(f"| {task.workload} | {task.run} | {x.inductor_us:.1f} | {x.fused_us:.1f} | {x.ratio:.1f} | {peaks} |")
    raise SystemExit(len(figures) < len(tasks))


if __name__ == "__main__":
    main()
