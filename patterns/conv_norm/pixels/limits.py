"""Which of a model's convolutions the kernel takes."""

import math

from torch import Tensor

from fusion_backend.pattern import Call, Gpu, is_dynamic, size_hint, stays_below

from ...common.checks import Refusal, why_not_dtypes
from ...common.sizes import power_of_two
from ..convolution import described
from ..convolve import Convolution
from ..stage import MAX_PIXELS
from .boxes import Boxes, best_boxes
from .job import Job
from .op import MOST_CHANNELS

FEWEST_ELEMENTS = 1 << 21  # of the convolution's result. A smaller one stays in the L2 cache.


def is_large(call: Call) -> bool:
    """With a window of 1, a convolution is a layer of `linear`."""
    window, result = call.arguments["weight"].shape[2:], call.result.shape
    return math.prod(map(size_hint, window)) > 1 and math.prod(map(size_hint, result)) >= FEWEST_ELEMENTS


def checked(call: Call, x: Tensor) -> Convolution:
    """This and `fitted` raise a `Refusal` if the kernel cannot run it."""
    filters, images = call.arguments["weight"], call.result
    if images.dim() != filters.dim():
        raise Refusal("the kernels take only batches of images")
    if reason := why_not_dtypes([x.dtype, filters.dtype]):
        raise Refusal(reason)
    if any(map(is_dynamic, (*x.shape[1:], *images.shape[1:]))):
        raise Refusal("the size of its images changes from call to call")
    if not (convolution := described(call)):
        raise Refusal("the convolution has groups, uneven padding, or options that change from call to call")
    if images.shape[1] > MOST_CHANNELS:
        raise Refusal(f"the kernel that convolves gives at most {MOST_CHANNELS} channels")
    if not all(stays_below(each.shape[0] * math.prod(each.shape[2:]), MAX_PIXELS) for each in (x, images)):
        raise Refusal("the kernels take fewer than 2^31 pixels")
    if not x.shape[1]:
        raise Refusal("it is empty")
    return convolution


def fitted(job: Job) -> Boxes:
    if boxes := best_boxes(Gpu.for_reports(job.x.device), job.problem):
        return boxes
    raise Refusal("its filters and windows are too large for the kernel, or do not fit each other")


def tuned_samples(x: Tensor) -> int:
    return power_of_two(size_hint(x.shape[0])) if is_dynamic(x.shape[0]) else size_hint(x.shape[0])
