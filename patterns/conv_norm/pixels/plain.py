"""A convolution by itself, without its bias. It is differentiable, and its gradients are cuDNN's."""

from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import Call, composite_op

from ...common.checks import Refusal
from ..convolution import as_images, convolve, described, keeps_bias
from ..convolve import Convolution
from ..stage import channels_last_format
from . import op
from .job import Filters, Job
from .limits import checked, fitted, is_large, tuned_samples
from .program import PixelProgram
from .tail import Tail

_FEW_CHANNELS = 32


def beats_cudnn(call: Call) -> bool:
    """cuDNN fills its tiles badly with few channels, and is slow at any transposed 3-D convolution of few."""
    if not (is_large(call) and (its := described(call))) or its.is_exact:
        return False
    inputs, outputs = call.arguments["weight"].shape[:2][:: 1 if its.transposed else -1]
    return inputs <= _FEW_CHANNELS and (outputs <= _FEW_CHANNELS or (its.transposed and len(its.stride) == 3))


def why_not_plain(call: Call, x: Tensor) -> str | None:
    if not beats_cudnn(call):
        return "cuDNN is as fast at this convolution by itself"
    try:
        fitted(_job(x, call.arguments["weight"], checked(call, x), tuned_samples(x), False))
    except Refusal as refusal:
        return str(refusal)
    return None


def convolve_plainly(call: Call, x: Tensor, channels_last: bool) -> Tensor:
    """cuDNN often keeps float32 for these shapes. TF32 would move values across kinks, and gradients by a percent."""
    convolution = checked(call, x)._replace(avoids_tf32=call.result.requires_grad)
    factors = (each.to(call.result.dtype) for each in (x, call.arguments["weight"]))
    y: Tensor = _op(*factors, str(convolution), tuned_samples(x), channels_last)
    return y


def stored(call: Call, x: Tensor, turns: bool = True) -> Tensor:
    """The result, in 2-D at least. It is ours, which is channels-last, or that of `convolve`, whichever is faster."""
    return convolve(call, x, turns) if why_not_plain(call, x) else as_images(convolve_plainly(call, x, True))


def lacks_bias(call: Call, x: Tensor) -> bool:
    """Whether that result does."""
    return not (keeps_bias(call) and why_not_plain(call, x))


def _job(x: Tensor, filters: Tensor, convolution: Convolution, samples: int, channels_last: bool) -> Job:
    nothing = PixelProgram(int(filters.shape[convolution.transposed])).finish()
    tail = Tail(nothing, nothing, (1,) * (x.dim() - 2), "sum", None, convolution.dtype)
    return Job(x, Filters(filters, convolution), [], tail, samples, channels_last)


class _Convolved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, text: str, samples: int, channels_last: bool) -> Tensor:
        ctx.convolution, ctx.channels_last = Convolution.parse(text), channels_last and x.dim() > 3
        ctx.save_for_backward(x, filters)
        return op.run(_job(x, filters, ctx.convolution, samples, channels_last))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        its, tensors = ctx.convolution, [grad, *ctx.saved_tensors]
        if ctx.channels_last:
            tensors = [x.contiguous(memory_format=channels_last_format(x)) for x in tensors]
        options = its.stride, its.padding, its.dilation, its.transposed, its.output_padding, 1
        grads = torch.ops.aten.convolution_backward(*tensors, None, *options, [*ctx.needs_input_grad[:2], False])
        return *grads, None, None


_op = composite_op(
    "conv_norm_plain(Tensor x, Tensor filters, str convolution, int samples, bool channels_last) -> Tensor",
    _Convolved.apply,
)
