"""Which networks `fuse="auto"` leaves to Inductor and to the `linear` family."""

from fusion_backend.pattern import Network

from ..linear import auto, policy
from ..linear.program import MAX_WIDTH


def slower(network: Network) -> str | None:
    if not policy.weight_shapes(network):
        return "with no linear layer next to it, Inductor makes as few kernels of it"
    if policy.widest(network) <= MAX_WIDTH:
        return auto.slower(network)
    return None
