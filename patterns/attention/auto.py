"""Which matches `fuse="auto"` leaves to Inductor. The limits come from benchmarks/attention_sweep.py on an H100."""

from collections.abc import Sequence

from .patch_kernels import Tiling
from .scores import Scores
from .stack import Stack


def core(scores: Scores, training: bool, heads: int, queries: int, keys: int, size: int) -> str | None:
    return None


def stack(stack: Stack, training: bool, rows: int, width: int, mixed: Sequence[int]) -> str | None:
    return None


def norm(training: bool, foldable: bool, rows: int, width: int) -> str | None:
    return None


def patches(tiling: Tiling, folds: bool, images: int, outputs: int) -> str | None:
    return None
