"""Conditional VAEs of several sizes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from harness.suite import COLUMNS, Suite, of_family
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
        return f"{super().__str__()} {self.rows} rows"

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        features, hidden, latent = self.sizes
        model = ConditionalVAE(features, LABELS, hidden, latent).to(device).train(self.run == "train")
        labels = F.one_hot(torch.randint(LABELS, (self.rows,)), LABELS).float()
        return model, (torch.rand(self.rows, features, device=device), labels.to(device))


POINTS = [
    Point(", ".join(map(str, sizes)), run, precision, sizes, n)
    for sizes in ROWS
    for n in ROWS[sizes]
    for precision, run in COLUMNS
]
SUITE = Suite(POINTS, takes=lambda _, matches: all(x.applied for x in of_family("vae", matches)))
