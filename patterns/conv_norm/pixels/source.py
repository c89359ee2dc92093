"""Checks and rewrites the calls after a convolution, for a kernel that computes its result or for one that reads it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fusion_backend.pattern import CallSequence, size_hint, write_back

from ...common.checks import Refusal
from ..convolve import allows_tf32
from . import op
from .job import Filters, Job
from .limits import fitted, tuned_samples
from .reading import Reading
from .tail import Tail

STORED_BYTES = 4.0  # of a norm's input, that a multiprocessor writes and then reads twice in one cycle
_STORING_PASSES = 3  # likewise


class Source(NamedTuple):
    """Where the pixels come from, as in a `Job`, and the bias that they lack."""

    x: Tensor
    filters: Filters | None
    bias: Tensor | None

    def check(self, sequence: CallSequence) -> None:
        """Raises a `Refusal` if the kernel cannot run it."""
        fitted(self._read(sequence, _checked_moments)[0])

    def rewrite(self, sequence: CallSequence) -> Tensor:
        job, reading = self._read(sequence, lambda its, _: op.run(its))
        y, dims, kept = op.run(job), reading.dims, sorted(reading.dims)
        for statistic, value in reading.writes:
            write_back(statistic, value)
        if gone := [dim for dim in range(y.dim()) if dim not in dims]:
            y = y.squeeze(gone)
        return y if dims == kept else y.permute([kept.index(dim) for dim in dims])

    def _read(self, sequence: CallSequence, moments: Callable[[Job, Tensor], Tensor]) -> tuple[Job, Reading]:
        """`moments` is given each job that finds those of a norm's input, and a tensor like that."""

        def job(tail: Tail, operands: list[Tensor], channels_last: bool = False) -> Job:
            return Job(self.x, self.filters, operands, tail, tuned_samples(self.x), channels_last)

        reading = Reading(sequence.calls, self.bias, lambda tail, operands, x: moments(job(tail, operands), x))
        channels_last = 1 in reading.dims and is_channels_last(sequence, reading.dims.index(1))
        return job(reading.tail, reading.operands, channels_last), reading


def is_channels_last(sequence: CallSequence, channels: int) -> bool:
    """A convolution on the tensor cores that reads the result would otherwise need a copy.

    Not in 3-D with gradients: Inductor keeps those in the model's layout, and is slow to read both at once.
    """
    images, result = sequence.calls[0].result, sequence.calls[-1].result
    is_free = sequence.any_layout and (images.itemsize == 2 or allows_tf32())
    is_free &= result.dim() == 4 or (result.dim() == 5 and not result.requires_grad)
    return is_free or size_hint(result.stride(channels)) == 1


def _checked_moments(job: Job, normed: Tensor) -> Tensor:
    read, size = (job.samples * math.prod(x.shape[1:]) * x.itemsize for x in (job.x, normed))
    if not job.filters and read > _STORING_PASSES * size:
        raise Refusal("reading the images once more for its statistics would take longer than storing its input")
    boxes = fitted(job)
    if job.filters and boxes.work.cycles * boxes.gpu.multiprocessors * STORED_BYTES > size:
        raise Refusal("convolving once more for its statistics would take longer than storing the images")
    return job.tail.empty_result(job.images, False)
