"""Which matches `fuse="auto"` leaves to Inductor. The limits come from benchmarks/suites/attention.py on an H100.

A size that may change from call to call has to win with every value.
"""

from collections.abc import Sequence, Set

import torch

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from .patch_kernels import Tiling
from .stack import Stack

Size = int | torch.SymInt

_HEADS_TO_FILL_GPU = 1024
_FEW_TILES = 14  # which each get a whole cluster
_TILES_TO_FILL_GPU = 128
_NARROW_WEIGHTS, _WIDE_WEIGHTS = 1 << 16, 1 << 18  # of a layer
_NARROW = 128
_MANY_ROWS = 4096
_FEW_IMAGES = 64


def _at_least(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size >= limit


def core(heads: Size, tokens: int) -> str | None:
    """`heads` counts those of the whole batch."""
    if tokens > FRAGMENT and not _at_least(heads, _HEADS_TO_FILL_GPU):
        return f"with over {FRAGMENT} tokens, PyTorch is as fast unless the batch always has {_HEADS_TO_FILL_GPU} heads"
    return None


def stack(stack: Stack, training: bool, batch: Size, width: int, mixed: Sequence[int]) -> str | None:
    rows, sizes = fragments_in(stack.tokens) * FRAGMENT, zip(stack.sublayers, mixed, strict=True)
    per_tile, weights = rows // stack.tokens, width * sum((x.parts + 1) * n for x, n in sizes)
    if isinstance(batch, int) and ceil_div(batch, per_tile) <= _FEW_TILES:
        return None
    filled = per_tile * stack.tokens / rows
    if weights > _WIDE_WEIGHTS or width > _NARROW:
        wins = not training and filled > 0.9 and _at_least(batch, _TILES_TO_FILL_GPU * per_tile)
    else:
        wins = not training or stack.tokens <= FRAGMENT or filled > 0.9 or weights <= _NARROW_WEIGHTS
    return None if wins else "at this size, the layers are as fast in parts"


def norm(training: bool, foldable: bool, dtypes: Set[torch.dtype], rows: Size, width: int) -> str | None:
    """It is `foldable` if Inductor can compute an addend in the norm's kernel."""
    if not training:
        return "without gradients, Inductor makes one kernel of it too"
    if foldable or dtypes != {torch.float32}:
        return "Inductor folds the casts and the pointwise code around it into its own kernel"
    return None if width <= _NARROW or _at_least(rows, _MANY_ROWS) else "with few wide rows, Inductor is as fast"


def patches(tiling: Tiling, folds: bool, images: Size) -> str | None:
    if (folds and tiling.channels >= 2 * tiling.pixels) or (isinstance(images, int) and images <= _FEW_IMAGES):
        return None
    return "folding the weights saves too little, and cuDNN is as fast for many images"
