"""Which networks `fuse="auto"` leaves to `linear` and to Inductor. benchmarks/vae_sweep.py tests these limits."""

from fusion_backend.pattern import Network

from ..linear import auto, policy
from ..linear.auto import Work
from ..linear.program import MAX_WIDTH

_DEEP = 384  # inputs, from which a float32 layer with a loss behind it wins with any number of rows
_LOSING_SHARE = 0.1  # of the weights


def slower(network: Network) -> str | None:
    if not policy.weight_shapes(network):
        return "with no linear layer next to it, Inductor makes as few kernels of it"
    return auto.slower(network, _obstacle if policy.widest(network) > MAX_WIDTH else None)


def _obstacle(work: Work, rows: int) -> str | None:
    """Each layer of a wide network is a launch. Nearly all weights must be in layers that would win by themselves."""
    losing = []
    for outputs, inputs in work.shapes:
        reason = auto.obstacle(work._replace(shapes=((outputs, inputs),)), rows)
        if reason == auto.LARGE and work.is_float32 and inputs >= _DEEP:
            continue
        if reason and reason != auto.LARGE:
            return reason
        losing += [outputs * inputs] if reason else []
    return auto.LARGE if sum(losing) > _LOSING_SHARE * sum(m * n for m, n in work.shapes) else None
