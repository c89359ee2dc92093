"""Which networks `fuse="auto"` leaves to `linear` and to Inductor. benchmarks/suites/vae.py tests these limits."""

import functools

from fusion_backend.pattern import Gpu, Network

from ..linear import auto, policy
from ..linear.auto import Work
from ..linear.precision import PRECISIONS
from ..linear.program import MAX_WIDTH
from ..linear.wide import wide_tiling

_LOSING_SHARE = 0.1  # of the weights
_MOST_WEIGHTS = 1 << 19  # of a layer in 16 bits, beyond which cuBLAS gains more than the fusion saves
_MOST_TRAINED_ROWS = 1 << 14  # in 16 bits, beyond which it does in training


def slower(network: Network) -> str | None:
    if not policy.weight_shapes(network):
        return "with no linear layer next to it, Inductor makes as few kernels of it"
    if policy.widest(network) <= MAX_WIDTH:
        return auto.slower(network)
    return auto.slower(network, functools.partial(_obstacle, Gpu.for_reports(network.device)))


def _obstacle(gpu: Gpu, work: Work, rows: int) -> str | None:
    """Each layer of a wide network is a launch. Nearly all weights must be in layers that would win by themselves."""
    losing = 0
    for outputs, inputs in work.shapes:
        reason = auto.obstacle(work._replace(shapes=((outputs, inputs),)), rows)
        if reason not in (None, auto.LARGE):
            return reason
        is_wide = wide_tiling(gpu, PRECISIONS[work.precision], rows, outputs, inputs, gpu.multiprocessors, 1)
        few = outputs * inputs <= _MOST_WEIGHTS and (rows <= _MOST_TRAINED_ROWS or not work.training)
        wins = work.is_float32 or (work.casts_weights and few)
        losing += outputs * inputs if reason and not (is_wide and wins) else 0
    return auto.LARGE if losing > _LOSING_SHARE * sum(m * n for m, n in work.shapes) else None
