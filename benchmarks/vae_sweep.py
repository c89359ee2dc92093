"""Races conditional VAEs of several sizes against Inductor, and prints a Markdown table.

It fails if a result is wrong, or if fuse="auto" takes a point that is more than 3% slower.
"""

import argparse
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path

import torch
import torch.nn.functional as F
from sweep import SLOWEST_RATIO, auto_matches, resumed_sweep
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, Task
from fusion_backend.bench.workloads import ConditionalVAE

LABELS = 10
ROWS = {  # for each number of features, hidden units and latents
    (64, 64, 8): (128, 1 << 16),
    (784, 400, 20): (16, 128, 1024, 4096, 16384),
    (2000, 1024, 64): (128, 4096),
}


@dataclass(frozen=True)
class Point(Task):
    sizes: tuple[int, ...] = ()
    rows: int = 0

    def __str__(self) -> str:
        return f"{super().__str__()} {self.sizes} {self.rows}"

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        features, hidden, latent = self.sizes
        model = ConditionalVAE(features, LABELS, hidden, latent).to(device).train(self.run == "train")
        labels = F.one_hot(torch.randint(LABELS, (self.rows,)), LABELS).float()
        return model, (torch.rand(self.rows, features, device=device), labels.to(device))


COLUMNS = list(product(("fp32", "bf16"), PASSES))
POINTS = [Point("cvae", run, precision, sizes, n) for sizes in ROWS for n in ROWS[sizes] for precision, run in COLUMNS]


def is_fused(point: Point) -> bool:
    return all(x.applied for x in auto_matches(point, "vae", "cpu"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON with the figures; only the points that it lacks are measured")
    ratios = {point: x.ratio for point, x in resumed_sweep(POINTS, parser.parse_args().file).items()}
    fused = list(filter(is_fused, ratios))

    print(f"| Widths | Rows | {' | '.join(map(' '.join, COLUMNS))} |\n{'| --- ' * (len(COLUMNS) + 2)}|")
    for (sizes, rows), points in groupby(ratios, lambda point: (point.sizes, point.rows)):
        cells = {(p.precision, p.run): f"{ratios[p]:.2f}" if p in fused else f"({ratios[p]:.2f})" for p in points}
        print(f"| {', '.join(map(str, sizes))} | {rows} | {' | '.join(cells.get(x, '') for x in COLUMNS)} |")
    raise SystemExit(len(ratios) < len(POINTS) or min(ratios[point] for point in fused) < SLOWEST_RATIO)


if __name__ == "__main__":
    main()
