"""The choices that are made from a network's sizes when it is compiled. They add no guards."""

from typing import NamedTuple

import torch

from fusion_backend.pattern import Network

from .plan import MAX_ATOMIC_BLOCKS
from .program import MAX_WIDTH
from .source import blocks_in

_MAX_REGISTER_BLOCKS = 96  # of weight gradients, which a thread block sums in its registers
_MAX_KEPT_COLUMNS = 1024  # of activations, which wait in shared memory for their gradients


def example(size: int | torch.SymInt) -> int:
    return int(size.node.hint) if isinstance(size, torch.SymInt) else size


def weight_shapes(network: Network) -> list[tuple[int, ...]]:
    """Each layer's outputs and inputs."""
    return [tuple(map(example, network.values[layer.tensors["w"]].shape)) for layer in network.layers]


def recomputes(network: Network) -> bool:
    """Whether the backward pass can keep everything on the chip. It then has time to compute the layers again."""
    shapes = weight_shapes(network)
    weights = sum(blocks_in(outputs) * blocks_in(inputs) for outputs, inputs in shapes)
    if len(shapes) == 1 or max(inputs for _, inputs in shapes) > 2 * MAX_WIDTH:
        return False
    in_float32 = all(network.values[layer.tensors["w"]].dtype == torch.float32 for layer in network.layers)
    atomic = in_float32 and blocks_in(example(network.rows)) * weights <= MAX_ATOMIC_BLOCKS
    return weights <= _MAX_REGISTER_BLOCKS or (atomic and sum(map(min, shapes)) <= _MAX_KEPT_COLUMNS)


class Work(NamedTuple):
    precision: str
    casts: bool
    training: bool
    activated: bool
    shapes: tuple[tuple[int, ...], ...]


def wins(work: Work, rows: int) -> bool:
    return True


def slower(network: Network) -> str | None:
    return None
