"""The kernel op that runs a `Tail`. With filters, it convolves first."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu, Launch, kernel_op

from ...common.checks import requirement
from ..convolve import Convolution
from . import plan
from .job import Filters, Job
from .tail import Tail

MOST_CHANNELS = 128  # which a warp holds of each pixel

_require = requirement("conv_norm_pixels")


def _job(x: Tensor, weight: Tensor | None, convolution: str, operands: Sequence[Tensor], tail: str, *rest: Any) -> Job:
    filters = None if weight is None else Filters(weight, Convolution.parse(convolution))
    return Job(x, filters, operands, Tail.parse(tail), *rest)


def _fake(*arguments: Any) -> Tensor:
    x, filters, operands, tail, _, channels_last = job = _job(*arguments)
    tensors = (x, filters.weight) if filters else (x,)
    _require(all(3 <= each.dim() == 2 + len(tail.window) <= 5 for each in tensors), "it takes batches of images")
    inputs = filters.weight.shape[not filters.convolution.transposed] if filters else x.shape[1]
    _require(x.shape[1] == inputs, "the filters are for another number of channels")
    _require(all(each.dtype in CUDA_TYPES for each in (*tensors, *operands)), "there is no kernel for these dtypes")
    _require([each.shape for each in operands] == tail.operand_shapes(x.shape[0]), "the operands do not fit")
    _require(tail.total != "moments" or tail.dtype == "float32", "moments are in float32")
    _require(job.images.shape[1] == tail.before.inputs[0].width <= MOST_CHANNELS, "the channels do not fit")
    return tail.empty_result(job.images, channels_last)


def _reference(*arguments: Any) -> Tensor:
    x, filters, operands, tail, *_ = _job(*arguments)
    return tail.reference(filters.convolution.reference(x, filters.weight) if filters else x.float(), operands)


def _plan(gpu: Gpu, output: Tensor, *arguments: Any) -> list[Launch]:
    return plan.launches(gpu, _job(*arguments), output)


pixels_op = kernel_op(
    "conv_norm_pixels(Tensor x, Tensor? filters, str convolution, Tensor[] operands, str tail, int samples, "
    "bool channels_last) -> Tensor",
    fake=_fake,
    reference=_reference,
    plan=_plan,
)


def run(job: Job) -> Tensor:
    weight, convolution = job.filters or (None, "")
    y: Tensor = pixels_op(job.x, weight, str(convolution), job.operands, str(job.tail), job.samples, job.channels_last)
    return y
