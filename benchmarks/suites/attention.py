"""Attention over 1 to 32 tokens, encoder stacks and residual norms."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from harness.suite import COLUMNS, Suite, of_family
from torch import Tensor, nn

from fusion_backend.bench.task import Task
from fusion_backend.report import Fusion

HEADS = 4
FEW, SOME, MANY = 64, 4096, 32768  # tokens in a batch


class Core(nn.Module):
    """From a packed projection to merged heads. The projection is a parameter, so that its gradient is checked."""

    def __init__(self, packed: Tensor, written_out: bool) -> None:
        super().__init__()
        self.packed, self.written_out = nn.Parameter(packed), written_out

    def forward(self, _: Tensor) -> Tensor:
        q, k, v = self.packed.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.written_out:
            return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1).matmul(v).transpose(1, 2).flatten(2)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Norm(nn.Module):
    """Under autocast the branch is in bfloat16, and the next layer needs the result in that too."""

    def __init__(self, x: Tensor, branch: Tensor) -> None:
        super().__init__()
        self.x, self.branch, self.norm = nn.Parameter(x), nn.Parameter(branch), nn.LayerNorm(x.shape[-1])

    def forward(self, _: Tensor) -> tuple[Tensor, ...]:
        y = self.norm(self.x + self.branch)
        return (y,) if y.dtype == self.branch.dtype else (y, y.to(self.branch.dtype))


@dataclass(frozen=True)
class Point(Task):
    """The size is that of a head for a core, and else the width."""

    size: int = 0
    rows: int = 0
    tokens: int = 1

    def __str__(self) -> str:
        return f"{self.workload} {self.size} {self.run} {self.precision} {self.rows} rows of {self.tokens}"

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32

        def tokens(width: int) -> Tensor:
            return torch.randn(self.rows // self.tokens, self.tokens, width, device=device)

        model: nn.Module
        if self.workload == "encoder":
            sizes = self.size, HEADS, 4 * self.size
            model = nn.Sequential(*(nn.TransformerEncoderLayer(*sizes, dropout=0.0, batch_first=True) for _ in "12"))
            return model.to(device).train(self.run == "train"), (tokens(self.size),)
        if self.workload == "norm":
            model = Norm(tokens(self.size), tokens(self.size).to(dtype))
        else:
            model = Core(tokens(3 * HEADS * self.size).to(dtype), self.workload == "written out")
        return model.to(device), (torch.zeros(1, device=device),)


# For each workload and size: the rows and the tokens.
CASES = {
    ("SDPA", 64): ((FEW, MANY), (1, 2, 3, 5, 8, 9, 16, 17, 32)),
    ("SDPA", 16): ((MANY,), (2, 32)),
    ("SDPA", 128): ((FEW, 8192, MANY), (17, 32)),
    ("written out", 64): ((FEW, MANY), (1, 2, 32)),
    ("encoder", 64): ((FEW, MANY), (2, 17)),
    ("encoder", 128): ((FEW, 512, SOME, MANY), (2, 9, 32)),
    ("encoder", 256): ((FEW, 224, SOME, MANY), (2, 17)),
    ("norm", 128): ((FEW, SOME, MANY), (1,)),
    ("norm", 1024): ((FEW, SOME, MANY), (1,)),
}
POINTS = [
    Point(workload, run, precision, size, *case)
    for (workload, size), cases in CASES.items()
    for case in product(*cases)
    for precision, run in COLUMNS
]


def takes_largest(point: Task, matches: Sequence[Fusion]) -> bool:
    return all(
        x.applied for x in of_family("attention", matches) if point.workload != "encoder" or "layer" in x.summary
    )


SUITE = Suite(POINTS, takes=takes_largest)
