"""Races linear layers and chains against Inductor over rows, widths and precisions, and prints a Markdown table.

Every point is fused for the race. Those that `fuse="auto"` leaves to Inductor are printed in brackets, and the exit
status is 1 if any other is more than 3% slower, or if a point fails. To try a changed rule, pass the file that an
earlier run wrote.
"""

import argparse
import math
import random
from dataclasses import dataclass
from itertools import groupby, pairwise, product
from operator import attrgetter
from pathlib import Path

import torch
from fusion_patterns.linear import auto
from sweep import SLOWEST_RATIO, print_grid, resumed_sweep
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, Task

ROWS = (1, 8, 32, 256, 1 << 11, 1 << 14, 1 << 17)
LAYERS = (
    *((64, 64), (256, 256), (1024, 1024), (4096, 4096)),
    *((64, 1024), (512, 2048), (2048, 512), (4096, 64), (300, 10)),
)
CHAINS = (
    *((32, 64, 64, 64, 16), (64, 128, 128, 128, 16), (63, 256, 256, 256, 4), (63, *[256] * 8, 4), (17, 256, 256, 6)),
    *((64, 64, 64), (128, 128, 128), (256, 256, 256), (784, 128, 10), (512, 256, 128, 1)),
)
PRECISIONS = {"fp32": "float32", "tf32": "tf32", "bf16": "bfloat16", "fp16": "float16"}  # bf16 is autocast
MAX_ELEMENTS = 1 << 25  # of an activation


@dataclass(frozen=True)
class Point(Task):
    """Layers with SiLU between them. A single layer's input needs a gradient, as in a larger model."""

    widths: tuple[int, ...] = ()
    rows: int = 0
    ends_in_silu: bool = False

    def __str__(self) -> str:
        return f"{super().__str__()} {self.rows} rows"

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        dtype, single = torch.float16 if self.precision == "fp16" else torch.float32, len(self.widths) == 2
        layers = [x for sizes in pairwise(self.widths) for x in (nn.Linear(*sizes, device=device), nn.SiLU())]
        x = torch.randn(self.rows, self.widths[0], dtype=dtype, device=device)
        model = nn.Sequential(*(layers if self.ends_in_silu else layers[:-1])).to(dtype)
        return model, (x.requires_grad_(single and self.run == "train"),)

    @property
    def is_fused(self) -> bool:
        shapes = tuple((outputs, inputs) for inputs, outputs in pairwise(self.widths))
        columns = self.widths[0] + self.widths[-1], sum(self.widths[1:-1])
        work = auto.Work(PRECISIONS[self.precision], self.precision == "bf16", self.run == "train", shapes, *columns)
        return auto.obstacle(work, self.rows) is None


MODELS = [*product(LAYERS, [False, True], PRECISIONS), *product(CHAINS, [False], PRECISIONS)]
POINTS = [
    Point("-".join(map(str, widths)) + ", SiLU" * silu, run, precision, widths, rows, silu)
    for run, (widths, silu, precision), rows in product(PASSES, MODELS, ROWS)
    if rows * max(widths) <= MAX_ELEMENTS
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON with the figures; only the points that it lacks are measured")
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--fused-only", action="store_true", help="skip the points that are left to Inductor")
    parser.add_argument("--sample", type=int, help="race this many of the points, picked with a fixed seed")
    arguments = parser.parse_args()
    file, points = arguments.file, [point for point in POINTS if point.run in arguments.passes]
    points = [point for point in points if point.is_fused or not arguments.fused_only]
    shuffled = list(points)
    random.Random(0).shuffle(shuffled)
    points = sorted(shuffled[: arguments.sample], key=points.index)
    figures = {}
    for _, of_one_pass in groupby(points, lambda point: point.run):
        figures |= resumed_sweep(list(of_one_pass), file)
    fused = {point: x.ratio for point, x in figures.items() if point.is_fused}
    labels = {"Widths": attrgetter("workload"), "Pass": attrgetter("run"), "Precision": attrgetter("precision")}
    print_grid(figures, fused, labels, lambda point: f"{point.rows} rows")
    lowest = min(fused.values(), default=math.inf)
    print(f"\n{len(fused)} of {len(points)} points are fused, and the lowest ratio among them is {lowest:.2f}.")
    raise SystemExit(len(figures) < len(points) or lowest < SLOWEST_RATIO)


if __name__ == "__main__":
    main()
