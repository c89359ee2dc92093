"""A norm's statistics, from the moments of each channel of each image. This is traced, and Inductor runs it."""

from typing import NamedTuple

from torch import Tensor

from fusion_backend.pattern import Call
from fusion_backend.rows.across import joined_moments, moments_by_group

from ..reading import number, running_statistics


class Statistics(NamedTuple):
    mean: Tensor  # for each channel, and with a row for each sample unless they are the batch's
    variance: Tensor
    writes: list[tuple[Tensor, Tensor]]  # each running statistic, and its new value


def statistics(norm: Call, moments: Tensor, pixels: int) -> Statistics:
    """`moments` has each sample's means and then its variances, over so many `pixels`."""
    mean, variance = moments.chunk(2, 1)
    if norm.name == "group_norm":
        mean, variance = moments_by_group(mean, variance, number(norm.arguments, "num_groups"), mean.shape[1])
    elif norm.name != "instance_norm":
        mean, variance, pixels = *joined_moments(mean, variance, dim=0), pixels * moments.shape[0]
    if not (running := running_statistics(norm)):
        return Statistics(mean, variance, [])
    momentum, unbiased = number(norm.arguments, "momentum"), variance + variance / (pixels - 1)
    news = (x.mean(0) if x.dim() == 2 else x for x in (mean, unbiased))
    updated = (
        (1 - momentum) * old.float() + momentum * new.view(old.shape) for old, new in zip(running, news, strict=True)
    )
    return Statistics(mean, variance, list(zip(running, updated, strict=True)))
