"""The noise that the kernels draw, in PyTorch's ops. cuda_kernels/attention/attend.cuh explains the squares."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusion_backend.pattern import noise

from ..common.sizes import FRAGMENT, ceil_div
from .source import require

_SQUARE_ROWS = 2 * FRAGMENT


def sequences_per_square(queries: int, keys: int) -> int:
    return max(1, FRAGMENT // max(queries, keys))


def weights_noise(seed: Tensor, stream: int, batch: int, heads: int, queries: int, keys: int) -> Tensor:
    """Of that shape. Some sequences share a square for each head, and lie along its diagonal."""
    count = sequences_per_square(queries, keys)
    squares = noise(seed, stream, ceil_div(batch, count) * heads * _SQUARE_ROWS, count * keys)
    squares = squares.view(-1, heads, _SQUARE_ROWS, count, keys)[:, :, : count * queries].unflatten(2, (count, queries))
    return squares.diagonal(0, 2, 4).movedim(-1, 1).flatten(0, 1)[:batch]


def factors(probability: float, seed: Tensor | None, draw: Callable[[Tensor], Tensor]) -> Tensor | float:
    """What a dropout multiplies with."""
    return (draw(seed) >= probability) * (1 / (1 - probability)) if probability and seed is not None else 1.0


def check_seed(seed: Tensor | None, *probabilities: float) -> None:
    require(all(0 <= p < 1 for p in probabilities), "a dropout's probability must be below 1")
    given = seed is not None and seed.dtype == torch.int64 and seed.dim() == 0
    require(given or not any(probabilities), "dropout needs a seed, which is one int64")
