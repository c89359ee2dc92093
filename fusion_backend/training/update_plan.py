"""Lists the launches that clip gradients and update parameters. cuda_kernels/training/update.cu has the kernels."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.config import Config
from ..runtime.copies import capacity
from ..runtime.nvrtc import CUDA_TYPES
from ..runtime.plan import Argument, Launch

TYPES = (*CUDA_TYPES, torch.float64)

_THREADS = 256
_ELEMENTS = 4  # for each thread
_NORM_BLOCKS = 256  # at most, since each block of the update adds up their sums
_ENTRY_WORDS = 10  # with its first chunk
_OTHER_WORDS = 3


class Entry(NamedTuple):
    """All that belongs to one parameter, apart from its gradient."""

    parameter: Tensor
    grad: Tensor  # where the clipped gradient goes
    states: tuple[Tensor | None, ...]
    step: Tensor | None
    row: Tensor | None


class _Batch(NamedTuple):
    """As many parameters of one dtype as a launch can take."""

    config: Config
    chunks: int


def launches(
    rule: str | None, entries: Sequence[Entry], gradients: Sequence[Tensor], max_norm: float | None, max_bytes: int
) -> list[Launch]:
    """`max_bytes` is what a kernel's arguments may take. Without a rule, only the gradients are stored."""
    most = capacity((max_bytes // 8 - _OTHER_WORDS) // _ENTRY_WORDS + 1) // 2
    batches = []
    for dtype in TYPES:
        alike = [(x, y) for x, y in zip(entries, gradients, strict=True) if y.dtype == dtype and y.numel()]
        batches += [_batch(rule, dtype, alike[i : i + most]) for i in range(0, len(alike), most)]

    def launch(name: str, batch: _Batch, blocks: int, *arguments: Argument) -> Launch:
        kernel = batch.config.kernel("training/update.cu", f"training_{name}")
        return Launch(kernel, (blocks,), _THREADS, [*arguments, *batch.config.arguments])

    if max_norm is None or not batches:
        return [launch("update", batch, batch.chunks, None, 0, 0.0) for batch in batches]
    counts = [min(batch.chunks, _NORM_BLOCKS) for batch in batches]
    parts = gradients[0].new_empty(sum(counts), dtype=torch.float64)
    norms = zip(batches, parts.split(counts), strict=True)
    return [
        *(launch("norm", batch, len(part), batch.chunks, part) for batch, part in norms),
        *(launch("update", batch, batch.chunks, parts, len(parts), float(max_norm)) for batch in batches),
    ]


def _batch(rule: str | None, dtype: torch.dtype, pairs: Sequence[tuple[Entry, Tensor]]) -> _Batch:
    count, unused = capacity(len(pairs)), capacity(len(pairs)) - len(pairs)
    *firsts, chunks = accumulate((-(-y.numel() // (_THREADS * _ELEMENTS)) for _, y in pairs), initial=0)
    config = Config(*firsts, *[chunks] * unused)
    for entry, gradient in pairs:
        config.add(gradient.numel(), entry.parameter, gradient, entry.grad, *entry.states, entry.step, entry.row)
    config.add(*[0] * (unused * (_ENTRY_WORDS - 1)))
    config.define(T=dtype, Real=torch.promote_types(dtype, torch.float32), Rule=f"{rule or 'NoRule'}<Real>")
    config.define(kUpdates=bool(rule), kTensors=count, kThreads=_THREADS, kElements=_ELEMENTS)
    return _Batch(config, chunks)
