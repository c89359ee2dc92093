"""Races planar flows of other shapes than the two workloads against Inductor, and prints a Markdown table.

Each row has a process of its own, so this needs a large machine. They compile side by side, and then
take turns on the GPU.
"""

import multiprocessing
import os
from multiprocessing.synchronize import Barrier, Lock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusion_backend.bench import measure
from fusion_backend.bench.race import prepare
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


def print_row(task: Task, compiled: Barrier, turn: Lock) -> None:
    try:
        runners = prepare(task, ["inductor", "fusion"]).values()
    finally:
        torch.cuda.empty_cache()
        compiled.wait()
    with turn, task.settings():
        theirs, ours = (measure.gpu_time(runner)[0] for runner in runners)
        peaks = " | ".join(f"{measure.peak_memory(runner) / 2**20:.2f}" for runner in runners)
    print(f"| {task.workload} | {task.run} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.1f} | {peaks} |", flush=True)


def main() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    tasks = [ShapeTask(shape, run) for shape in SHAPES for run in PASSES]
    compiled, turn = context.Barrier(len(tasks)), context.Lock()
    print("| Flow | Pass | Inductor, GPU µs | Ours | Ratio | Inductor, peak MiB | Ours |")
    print("| --- " * 7 + "|", flush=True)
    processes = [context.Process(target=print_row, args=(task, compiled, turn)) for task in tasks]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
