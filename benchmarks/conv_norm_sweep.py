"""Races convolutions with norms, activations and pools against Inductor, and prints a Markdown table.

Every point is fused for the race. Those that `fuse="auto"` leaves to Inductor are printed in brackets, and the exit
status is 1 if any other is more than 3% slower. To try a changed rule, pass the file that an earlier run wrote.
"""

import argparse
import json
import os
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path

import torch
from sweep import Figures, sweep
from torch import Tensor, nn

from fusion_backend.bench.task import Task

SLOWEST_RATIO = 0.97
CHAINS = {
    "conv, BN, ReLU, max": lambda n: [nn.BatchNorm2d(n), nn.ReLU(), nn.MaxPool2d(2)],
    "convT, BN, ReLU": lambda n: [nn.BatchNorm2d(n), nn.ReLU()],
    "conv, GN, SiLU": lambda n: [nn.GroupNorm(32, n), nn.SiLU()],
    "convT, BN, tanh, max, GN": lambda n: [nn.BatchNorm2d(n), nn.Tanh(), nn.MaxPool2d(2), nn.GroupNorm(8, n)],
    "conv, BN, SiLU, mean": lambda n: [nn.BatchNorm2d(n), nn.SiLU(), nn.AvgPool2d(2)],
    "conv, ReLU, max": lambda n: [nn.ReLU(), nn.MaxPool2d(2)],
}


@dataclass(frozen=True)
class Case:
    """`shape` is that of the convolution's output."""

    shape: tuple[int, int, int]  # samples, channels, side
    inner: bool  # channels-last and before another convolution, so that Inductor has no layout to change either


CASES = {
    "alone": Case((64, 128, 56), False),
    "large": Case((32, 128, 64), True),
    "medium": Case((32, 256, 16), True),
    "small": Case((8, 64, 8), True),
}


@dataclass(frozen=True)
class Point(Task):
    """`run` may also be "eval", which is inference with running statistics."""

    case: str = ""

    def __str__(self) -> str:
        return f"{super().__str__()} {self.case}"

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        case, transposed = CASES[self.case], self.workload.startswith("convT")
        samples, channels, side = case.shape
        first = nn.ConvTranspose2d(64, channels, 4, 2, 1) if transposed else nn.Conv2d(64, channels, 3, padding=1)
        model = nn.Sequential(first, *CHAINS[self.workload](channels), *[nn.Conv2d(channels, 128, 1)] * case.inner)
        x = torch.randn(samples, 64, side >> transposed, side >> transposed, device=device)
        layout = torch.channels_last if case.inner else torch.contiguous_format
        model.to(device, memory_format=layout).train(self.run != "eval")
        return model, (x.to(memory_format=layout),)


POINTS = [
    Point(chain, run, precision, case)
    for chain, run, precision, case in product(CHAINS, ("eval", "infer", "train"), ("fp32", "bf16"), CASES)
    if run != "infer" or "BN" in chain
]


def is_fused(point: Point) -> bool:
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON with the figures; only the points that it lacks are measured")
    file = parser.parse_args().file
    known = json.loads(file.read_text()) if file.exists() else {}
    if missing := [point for point in POINTS if str(point) not in known]:
        known |= {str(point): x for point, x in sweep(missing, len(os.sched_getaffinity(0))).items()}
        file.write_text(json.dumps(known))
    ratios = {point: Figures(*known[str(point)]).ratio for point in POINTS if str(point) in known}
    fused = [point for point in ratios if is_fused(point)]

    print(f"| Chain | Pass | Precision | {' | '.join(CASES)} |\n{'| --- ' * (len(CASES) + 3)}|")
    for line, points in groupby(ratios, lambda point: (point.workload, point.run, point.precision)):
        cells = {p.case: f"{ratios[p]:.2f}" if p in fused else f"({ratios[p]:.2f})" for p in points}
        print(f"| {' | '.join([*line, *(cells.get(case, '') for case in CASES)])} |")
    raise SystemExit(len(ratios) < len(POINTS) or min(ratios[point] for point in fused) < SLOWEST_RATIO)


if __name__ == "__main__":
    main()
