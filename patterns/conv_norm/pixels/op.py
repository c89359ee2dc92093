"""The kernel op that convolves and runs a `Tail`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu, Launch, kernel_op

from ...common.checks import requirement
from ..convolve import Convolution
from . import plan
from .job import Job
from .tail import Tail

MOST_CHANNELS = 128  # which a warp holds of each pixel

_require = requirement("conv_norm_pixels")


def _job(x: Tensor, filters: Tensor, operands: Sequence[Tensor], convolution: str, tail: str, *options: Any) -> Job:
    return Job(x, filters, operands, Convolution.parse(convolution), Tail.parse(tail), *options)


def _fake(*arguments: Any) -> Tensor:
    x, filters, operands, convolution, tail, _, channels_last = job = _job(*arguments)
    _require(3 <= x.dim() == filters.dim() == 2 + len(tail.window) <= 5, "the kernel convolves batches of images")
    _require(x.shape[1] == filters.shape[not convolution.transposed], "the filters are for another number of channels")
    _require(all(each.dtype in CUDA_TYPES for each in (x, filters, *operands)), "there is no kernel for these dtypes")
    _require([each.shape for each in operands] == tail.operand_shapes(x.shape[0]), "the operands do not fit")
    _require(tail.total != "moments" or tail.dtype == "float32", "moments are in float32")
    _require(job.images.shape[1] == tail.before.inputs[0].width <= MOST_CHANNELS, "the channels do not fit")
    return tail.empty_result(job.images, channels_last)


def _reference(*arguments: Any) -> Tensor:
    x, filters, operands, convolution, tail, *_ = _job(*arguments)
    return tail.reference(convolution.reference(x, filters), operands)


def _plan(gpu: Gpu, output: Tensor, *arguments: Any) -> list[Launch]:
    return plan.launches(gpu, _job(*arguments), output)


pixels_op = kernel_op(
    "conv_norm_pixels(Tensor x, Tensor filters, Tensor[] operands, str convolution, str tail, int samples, "
    "bool channels_last) -> Tensor",
    fake=_fake,
    reference=_reference,
    plan=_plan,
)


def run(job: Job) -> Tensor:
    y: Tensor = pixels_op(*job[:3], str(job.convolution), str(job.tail), job.samples, job.channels_last)
    return y
