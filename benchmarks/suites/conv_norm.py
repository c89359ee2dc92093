"""Convolutions with norms, activations and pools."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from harness.internals import explained
from harness.suite import Suite, of_family
from torch import Tensor, nn

from fusion_backend.bench.task import Task
from fusion_backend.report import Fusion

CHAINS: dict[str, Callable[[int], list[nn.Module]]] = {
    "conv, BN, ReLU, max": lambda n: [nn.BatchNorm2d(n), nn.ReLU(), nn.MaxPool2d(2)],
    "convT, BN, ReLU": lambda n: [nn.BatchNorm2d(n), nn.ReLU()],
    "conv, GN, SiLU": lambda n: [nn.GroupNorm(32, n), nn.SiLU()],
    "convT, BN, tanh, max, GN": lambda n: [nn.BatchNorm2d(n), nn.Tanh(), nn.MaxPool2d(2), nn.GroupNorm(8, n)],
    "conv, BN, SiLU, mean": lambda n: [nn.BatchNorm2d(n), nn.SiLU(), nn.AvgPool2d(2)],
    "conv, GN, SiLU, max": lambda n: [nn.GroupNorm(32, n), nn.SiLU(), nn.MaxPool2d(2)],
    "conv, ReLU, max": lambda n: [nn.ReLU(), nn.MaxPool2d(2)],
}


@dataclass(frozen=True)
class Case:
    """`shape` is that of the convolution's output."""

    shape: tuple[int, int, int]  # samples, channels, side
    followed: bool = True  # by another convolution
    channels_last: bool = True
    inputs: int = 64
    groups: int = 1


CASES = {
    "large": Case((32, 128, 64)),
    "medium": Case((16, 256, 16)),
    "small": Case((8, 64, 8)),
    "alone": Case((64, 128, 56), followed=False, channels_last=False),
}
# These show the cost of the layout, which is the same for every chain.
LAYOUT_CASES = {
    "RGB": Case((32, 64, 64), channels_last=False, inputs=3),
    "depthwise": Case((32, 256, 32), channels_last=False, inputs=256, groups=256),
}
# Without gradients, our own kernel convolves these before a pool.
SHALLOW_CASES = {"shallow": Case((100, 32, 56), channels_last=False, inputs=16)}
ALL_CASES = CASES | LAYOUT_CASES | SHALLOW_CASES
# With the pass of each. "eval" uses running statistics, and the others those of the batch.
MODES = {"eval": "infer", "infer": "infer", "train": "train"}


@dataclass(frozen=True)
class Point(Task):
    case: str = ""
    mode: str = ""  # one of MODES

    def __str__(self) -> str:
        return f"{self.workload} {self.mode} {self.precision} {self.case}"

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        case, transposed = ALL_CASES[self.case], self.workload.startswith("convT")
        samples, channels, side = case.shape
        kind, sizes = (nn.ConvTranspose2d, (4, 2, 1)) if transposed else (nn.Conv2d, (3, 1, 1))
        first = kind(case.inputs, channels, *sizes, groups=case.groups)
        model = nn.Sequential(first, *CHAINS[self.workload](channels), *[nn.Conv2d(channels, 128, 1)] * case.followed)
        x = torch.randn(samples, case.inputs, side >> transposed, side >> transposed, device=device)
        layout = torch.channels_last if case.channels_last else torch.contiguous_format
        model.to(device, memory_format=layout).train(self.mode != "eval")
        return model, (x.to(memory_format=layout),)


def _is_in_sweep(chain: str, mode: str, precision: str, case: str) -> bool:
    if mode == "infer" and "BN" not in chain:
        return False
    if (chain, mode, precision, case) == ("conv, BN, ReLU, max", "train", "fp32", "RGB"):
        return False  # Inductor's own gradient fails the check
    if case in SHALLOW_CASES:
        return mode != "train" and ("max" in chain or "mean" in chain) and not chain.startswith("conv, GN")
    return case in CASES or (mode != "infer" and chain in list(CHAINS)[:3])


POINTS = [
    Point(chain, MODES[mode], precision, case, mode)
    for chain, mode, precision, case in product(CHAINS, MODES, ("fp32", "bf16"), ALL_CASES)
    if _is_in_sweep(chain, mode, precision, case)
]


def takes_chain(_: Task, matches: Sequence[Fusion]) -> bool:
    (match,) = of_family("conv_norm", matches)
    return match.applied


def star(point: Task) -> str:
    """Marks where our own kernel convolves. The report does not tell, but a dump does."""
    with tempfile.TemporaryDirectory() as folder:
        explained(point, fuse="always", dump=folder)
        return "*" * any("conv_norm_convolving" in x.read_text("utf-8") for x in Path(folder).glob("*/rewritten.py"))


SUITE = Suite(POINTS, takes=takes_chain, mark=star)
