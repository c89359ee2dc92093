"""Derivatives and decompositions of expressions, found by watching PyTorch compute them.

Autograd's own formulas are recorded, not derived again, so kinks, NaN and `detach` behave as in eager.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..torch_private import OpOverload, TorchDispatchMode, get_decompositions
from .expression import Builder, Expression, Operand, Statement, constant
from .functions import FUNCTIONS, ROUNDINGS, all_arguments, spell

aten = torch.ops.aten

_LEAST_DIVISOR = 1e-30  # whose reciprocal is an ordinary float32
_LARGEST_EXPONENT = 88.0  # whose power of e is a float32
# A minimax fit of log1p(z) / z on [0, 1], from the highest power down. In float32, it gives log1p within 2.2 ulp.
_LOG1P = 0.0053648166, -0.030065764, 0.07920449, -0.13753799, 0.19153653, -0.24857163, 0.33321324, -0.49999648, 1.0
_COPIES = {"alias", "clone", "detach", "expand", "lift_fresh", "sum", "view"}  # on scalars
_FILLS = {
    "empty_like",
    "full",
    "full_like",
    "new_full",
    "new_ones",
    "new_zeros",
    "ones_like",
    "scalar_tensor",
    "zeros",
    "zeros_like",
}
_DECOMPOSED = (
    "elu elu_backward gelu gelu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh "
    "hardtanh_backward leaky_relu leaky_relu_backward log_sigmoid_forward log_sigmoid_backward mish mish_backward "
    "sigmoid_backward silu silu_backward tanh_backward threshold threshold_backward "
    "binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss "
    "huber_loss_backward smooth_l1_loss"
)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a == b) & a.isinf(), a, torch.maximum(a, b) + torch.log1p(torch.exp(-(a - b).abs())))


def _clamp(x: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _nan_to_num(x: Tensor, nan: float, most: float, least: float) -> Tensor:
    return torch.where(x.isnan(), nan, torch.where(x == math.inf, most, torch.where(x == -math.inf, least, x)))


def _shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where((x >= -limit) & (x <= limit), 0.0, grad)


def _smooth_l1_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    """Unlike PyTorch's decomposition, and like its kernels, this keeps NaN."""
    return grad * ((x - target) / beta).clamp(-1.0, 1.0)


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """CUDA's `log1p` has a branch for each element, and the compiler overlaps nothing across those."""
    scaled = x * beta
    if threshold > _LARGEST_EXPONENT:  # below which eager overflows
        return torch.where(scaled > threshold, x, scaled.exp().log1p() / beta)
    small = (-scaled.abs()).exp()
    quotient = functools.reduce(lambda total, c: total * small + c, _LOG1P[2:], small * _LOG1P[0] + _LOG1P[1])
    return torch.where(scaled > threshold, x, (small * quotient + scaled.clamp_min(0.0)) / beta)


def _softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    """Unlike PyTorch's decomposition, this has no division."""
    return torch.where(x * beta > threshold, grad, grad * torch.sigmoid(x * beta))


def _lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return torch.where(weight.abs() < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        **get_decompositions([getattr(aten, name) for name in _DECOMPOSED.split()]),
        aten.clamp.default: _clamp,
        aten.hardshrink.default: lambda x, limit=0.5: _shrink_backward(x, x, limit),
        aten.hardshrink_backward.default: _shrink_backward,
        aten.softshrink.default: lambda x, limit=0.5: _shrink_backward(x - x.sign() * limit, x, limit),
        aten.softshrink_backward.default: _shrink_backward,
        aten.sinc.default: lambda x: torch.where(x == 0, 1.0, torch.sin(math.pi * x) / (math.pi * x)),
        aten.lerp.Tensor: _lerp,
        aten.logaddexp.default: _logaddexp,
        aten.logit.default: lambda x: torch.log(x / (1 - x)),
        aten.logit_backward.default: lambda grad, x: torch.where((x < 0) | (x > 1), math.nan, grad / (x * (1 - x))),
        aten.nan_to_num.default: _nan_to_num,
        aten.xlogy.Tensor: lambda x, y: torch.where((x == 0) & ~y.isnan(), 0.0, x * y.log()),
        aten.smooth_l1_loss_backward.default: _smooth_l1_backward,
        aten.softplus.default: _softplus,
        aten.softplus_backward.default: _softplus_backward,
        aten.relu.default: lambda x: x.clamp_min(0.0),
    }


class _Recorder(TorchDispatchMode):
    """Writes the ops that run on scalar tensors as statements that have CUDA code."""

    def __init__(self) -> None:
        super().__init__()
        self.builder = Builder()
        # By address, since autograd hands back saved tensors as new objects. Holding them keeps addresses apart.
        self._known: dict[int, tuple[Operand, Tensor]] = {}

    def remember(self, tensor: Tensor, operand: Operand) -> Tensor:
        self._known[tensor.data_ptr()] = operand, tensor
        return tensor

    def operand(self, tensor: Tensor) -> Operand:
        known = self._known.get(tensor.data_ptr())
        return known[0] if known else constant(tensor.item())

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            # Composite ops get here undecomposed, since decompositions run below autograd.
            decomposed = _decompositions().get(op, op.decompose)(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        name = op.overloadpacket.__name__
        arguments = [_Value(self.operand(x)) if isinstance(x, Tensor) else x for x in all_arguments(op, args, kwargs)]
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor) or result.numel() != 1:
            return result
        value: _Value | None
        if name in _COPIES:
            value = arguments[0]
        elif name in _FILLS or op is aten.fill_.Scalar:
            value = _Value(constant(result.item()))
        elif name in ("_to_copy", "convert_element_type"):
            value = self._cast(arguments[0], args[0].dtype, result.dtype)
        else:
            value = spell(name.removesuffix("_"), arguments, result.dtype == torch.bool, self._call)
        if value is None:
            raise NotImplementedError(f"{op} has no CUDA code")
        return self.remember(result, value.operand)

    def _cast(self, value: "_Value", source: torch.dtype, target: torch.dtype) -> "_Value":
        if source == target:
            return value
        if target == torch.bool:
            return self._call("ne", value, 0)
        if source == torch.bool:
            return self._call("real", value)
        return self._call(ROUNDINGS[target], value) if target in ROUNDINGS else value

    def _call(self, name: str, *arguments: Any) -> "_Value":
        if FUNCTIONS[name].cuda is None:
            raise NotImplementedError(f"{name} has no CUDA code")
        operands = (x.operand if isinstance(x, _Value) else constant(x) for x in arguments)
        return _Value(self.builder.call(name, *operands))


class _Value:
    """Tells a recorded operand from a Python constant."""

    def __init__(self, operand: Operand) -> None:
        self.operand = operand


def _record(names: Sequence[str], function: Callable[..., Sequence[Tensor]]) -> Expression:
    def run() -> Expression:
        recorder = _Recorder()
        scalars = [torch.ones((), dtype=torch.float32, device="cpu", requires_grad=True) for _ in names]
        for name, scalar in zip(names, scalars, strict=True):
            recorder.remember(scalar, name)
        with recorder:
            outputs = function(*scalars)
        return recorder.builder.finish(names, [recorder.operand(output) for output in outputs])

    # Callers are inside an op or a trace, where autograd is off and modes are on. A new thread has neither.
    with ThreadPoolExecutor(1) as pool, torch.autograd.set_detect_anomaly(False):
        return pool.submit(run).result()


@functools.lru_cache(maxsize=1024)
def lowered(expression: Expression) -> Expression:
    """The same expression, in functions that have CUDA code."""
    recorded = _record(expression.inputs, expression)
    return replace(recorded, statements=tuple(without_division(x, recorded.inputs) for x in recorded.statements))


def without_division(statement: Statement, inputs: Sequence[str]) -> Statement:
    """Multiplies by a constant's reciprocal, as eager does on a GPU. A division has a branch, and a slow path."""
    function, args = statement
    by_constant = function == "div" and isinstance(args[1], str) and args[1] not in inputs
    if by_constant and _LEAST_DIVISOR < abs(divisor := float(args[1])) < 1 / _LEAST_DIVISOR:
        return "mul", (args[0], constant(1 / divisor))
    return statement


@functools.lru_cache(maxsize=1024)
def vjp(expression: Expression) -> Expression:
    """Maps the inputs and a gradient for each output to a gradient for each input, followed by the outputs."""
    count = len(expression.inputs)

    def pull_back(*scalars: Tensor) -> list[Tensor]:
        inputs, outputs = scalars[:count], expression(*scalars[:count])
        live = [(output, grad) for output, grad in zip(outputs, scalars[count:], strict=True) if output.requires_grad]
        if not live:
            return [*map(torch.zeros_like, inputs), *outputs]
        roots, grads = zip(*live, strict=True)
        return [*torch.autograd.grad(roots, inputs, grads, materialize_grads=True), *outputs]

    return _record([*expression.inputs, *(f"grad_{i}" for i in range(len(expression.outputs)))], pull_back)
