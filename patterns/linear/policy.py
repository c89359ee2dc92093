"""The choices that are made from a network's sizes when it is compiled. They add no guards."""

import torch

from fusion_backend.pattern import Network


def example(size: int | torch.SymInt) -> int:
    return int(size.node.hint) if isinstance(size, torch.SymInt) else size


def weight_shapes(network: Network) -> list[tuple[int, ...]]:
    """Each layer's outputs and inputs."""
    return [tuple(map(example, network.values[layer.tensors["w"]].shape)) for layer in network.layers]


def recomputes(network: Network) -> bool:
    return len(network.layers) > 1


def slower(network: Network) -> str | None:
    return None
