"""Which of a model's convolutions the kernels take."""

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


def check_images(call: Call) -> None:
    """Those that the convolution gives. This, `checked` and `fitted` raise a `Refusal` if the kernels cannot run it."""
    images = call.result
    if images.dim() != call.arguments["weight"].dim():
        raise Refusal("the kernels take only batches of images")
    _check_size(images)
    if images.shape[1] > MOST_CHANNELS:
        raise Refusal(f"the kernels that work on each pixel take at most {MOST_CHANNELS} channels")


def checked(call: Call, x: Tensor) -> Convolution:
    check_images(call)
    _check_size(x)
    if reason := why_not_dtypes([x.dtype, call.arguments["weight"].dtype]):
        raise Refusal(reason)
    if not (convolution := described(call)):
        raise Refusal("the convolution has groups, uneven padding, or options that change from call to call")
    if not x.shape[1]:
        raise Refusal("it is empty")
    return convolution


def _check_size(images: Tensor) -> None:
    if any(map(is_dynamic, images.shape[1:])):
        raise Refusal("the size of its images changes from call to call")
    if not stays_below(images.shape[0] * math.prod(images.shape[2:]), MAX_PIXELS):
        raise Refusal("the kernels take fewer than 2^31 pixels")


def fitted(job: Job) -> Boxes:
    if boxes := best_boxes(Gpu.for_reports(job.x.device), job.problem):
        return boxes
    raise Refusal("its filters and windows are too large for the kernel, or do not fit each other")


def tuned_samples(x: Tensor) -> int:
    return power_of_two(size_hint(x.shape[0])) if is_dynamic(x.shape[0]) else size_hint(x.shape[0])
