"""The functions that the derivatives of activations call, where a model takes those itself.

Each takes a gradient, and then the activation's input or its result. It stays one function, so that a kernel keeps that
value alone for it, and so that its own derivative is autograd's.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .functions import FUNCTIONS, Function

aten = torch.ops.aten


def _elu(grad: Tensor, x: Tensor, alpha: float, scale: float, input_scale: float, is_result: float) -> Tensor:
    return aten.elu_backward(grad, alpha, scale, input_scale, bool(is_result), x)


def _gelu(approximate: str) -> Callable[[Tensor, Tensor], Tensor]:
    """The CPU's kernel does not broadcast."""
    return lambda grad, x: aten.gelu_backward(*torch.broadcast_tensors(grad, x), approximate=approximate)


def _leaky_relu(grad: Tensor, x: Tensor, slope: float, is_result: float) -> Tensor:
    return aten.leaky_relu_backward(grad, x, slope, bool(is_result))


def _silu(grad: Tensor, x: Tensor) -> Tensor:
    """PyTorch's op has no derivative, and nor has that for `mish`. Autograd writes them out if it needs one."""
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


def _mish(grad: Tensor, x: Tensor) -> Tensor:
    gate = aten.softplus(x).tanh()
    return grad * (gate + x * x.sigmoid() * (1 - gate * gate))


FUNCTIONS.update(
    elu_backward=Function(2, _elu, constants=4),
    gelu_backward=Function(2, _gelu("none")),
    gelu_tanh_backward=Function(2, _gelu("tanh")),
    hardswish_backward=Function(2, aten.hardswish_backward),
    hardtanh_backward=Function(2, aten.hardtanh_backward, constants=2),
    leaky_relu_backward=Function(2, _leaky_relu, constants=2),
    mish_backward=Function(2, _mish),
    sigmoid_backward=Function(2, aten.sigmoid_backward),
    silu_backward=Function(2, _silu),
    softplus_backward=Function(2, aten.softplus_backward, constants=2),
    tanh_backward=Function(2, aten.tanh_backward),
    threshold_backward=Function(2, aten.threshold_backward, constants=1),
)
