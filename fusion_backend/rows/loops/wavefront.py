"""Runs the layers of a recurrent stack side by side, each a chunk of turns behind the one that it reads.

On few rows a layer keeps only a few multiprocessors busy. As an ensemble, the layers take hardly longer than one.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.plan import Gpu

_MOST_CHUNKS = 24  # each is a call in the graph
_TILE_ROWS, _CLUSTER = 16, 8  # so many rows of a layer take so many multiprocessors, at the most
_STAGE_MICROSECONDS = 70.0  # for its launches, on the host or on the GPU
_WORTHWHILE = 0.75  # of the time that the layers take one after another


def chunk_turns(gpu: Gpu, layers: int, turns: int, rows: int, hidden: int) -> int:
    """How long the chunks should be, or 0 if a wavefront does not pay. Turns beyond the last are not part of it."""

    def microseconds(stages: int, length: int) -> float:
        return stages * (length * (1 + hidden / 80) + _STAGE_MICROSECONDS) if length else 0

    def with_chunks(length: int) -> float:
        return microseconds(turns // length + layers - 1, length) + microseconds(layers, turns % length)

    if not 0 < layers * -(-rows // _TILE_ROWS) * _CLUSTER < gpu.multiprocessors:
        return 0
    best = min((max(1, turns // count) for count in range(1, _MOST_CHUNKS + 1)), key=with_chunks)
    return best if with_chunks(best) < _WORTHWHILE * microseconds(layers, turns) else 0


def wavefront(
    run: Callable[[list[Tensor]], Sequence[Tensor]],
    chunks: Sequence[Tensor],
    starts: Sequence[Sequence[Tensor]],
    parameters: Sequence[Sequence[Tensor]],
) -> tuple[Tensor, list[Sequence[Tensor]]]:
    """Gives the last layer's results, and each layer's final states. `run` takes an ensemble through one chunk.

    All layers run in each stage, so that one kernel serves. What one gives before or after its chunks is dropped.
    The first layer's input may be narrower than the others'.
    """
    layers, width = len(starts), starts[0][0].shape[1]

    def widened(x: Tensor) -> Tensor:
        return F.pad(x, (0, width - x.shape[-1]))

    weights = list(map(torch.stack, zip((widened(parameters[0][0]), *parameters[0][1:]), *parameters[1:], strict=True)))
    states = first = list(map(torch.stack, zip(*starts, strict=True)))
    y = chunks[0].new_zeros(len(chunks[0]), layers, *starts[0][0].shape)
    results, finals = [], list[Sequence[Tensor]]()
    for stage in range(len(chunks) + layers - 1):
        entering = widened(chunks[min(stage, len(chunks) - 1)])
        *states, y = run([torch.cat([entering[:, None], y[:, :-1]], 1), *states, *weights])
        if stage < layers - 1:
            states = [torch.cat([new[: stage + 1], old[stage + 1 :]]) for new, old in zip(states, first, strict=True)]
        else:
            results.append(y[:, -1])
        if stage >= len(chunks) - 1:
            finals.append([state[len(finals)] for state in states])
    return torch.cat(results), finals
