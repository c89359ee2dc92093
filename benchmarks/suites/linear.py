"""Linear layers and chains, over rows, widths and precisions."""

from dataclasses import dataclass
from itertools import pairwise, product

import torch
from harness.suite import Suite, takes_all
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
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")  # bf16 is autocast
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


MODELS = [*product(LAYERS, [False, True], PRECISIONS), *product(CHAINS, [False], PRECISIONS)]
POINTS = [
    Point("-".join(map(str, widths)) + ", SiLU" * silu, run, precision, widths, rows, silu)
    for run, (widths, silu, precision), rows in product(PASSES, MODELS, ROWS)
    if rows * max(widths) <= MAX_ELEMENTS
]


SUITE = Suite(POINTS, takes=takes_all)
