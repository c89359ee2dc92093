"""Races conditional VAEs of several sizes against Inductor, and prints a Markdown table.

It fails if a result is wrong, or if fuse="auto" takes a point that is more than 3% slower.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sweep import COLUMNS, auto_matches, race_grid
from torch import Tensor, nn

from fusion_backend.bench.task import Task
from fusion_backend.bench.workloads import ConditionalVAE

LABELS = 10
ROWS = {  # for each number of features, hidden units and latents
    (64, 64, 8): (128, 1 << 16),
    (784, 400, 20): (16, 128, 1024, 4096, 16384, 1 << 16),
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


POINTS = [Point("cvae", run, precision, sizes, n) for sizes in ROWS for n in ROWS[sizes] for precision, run in COLUMNS]


def is_fused(point: Point) -> bool:
    return all(x.applied for x in auto_matches(point, "vae", "cpu"))


def main() -> None:
    race_grid(POINTS, {"Widths": lambda p: ", ".join(map(str, p.sizes)), "Rows": lambda p: p.rows}, is_fused)


if __name__ == "__main__":
    main()
