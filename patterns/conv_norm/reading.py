"""Reads a model's calls as a convolution and a list of stages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Call, Expression

from .stage import IDENTITY, MAX_WINDOW, Norm, Stage

NORMS = ("batch_norm", "native_batch_norm", "group_norm", "instance_norm")
POOLS = ("max_pool2d", "max_pool2d_with_indices", "avg_pool2d", "adaptive_max_pool2d", "adaptive_avg_pool2d")

_ADDITIONS = [Expression.parse(f"(x, a0) t0 = add({operands}); return t0") for operands in ("x, a0", "a0, x")]


class Refusal(Exception):
    """Its message is for the report."""


@dataclass
class Chain:
    convolution: Call
    bias: Tensor | None
    stages: list[Stage] = field(default_factory=list)
    norms: list[Norm] = field(default_factory=list)  # without the bias
    running: list[Tensor] = field(default_factory=list)  # the statistics that are updated

    def _begin(self, stage: Stage, norm: Norm) -> None:
        self.stages.append(stage)
        self.norms.append(norm)

    def add_norm(self, call: Call) -> None:
        given, dtype = call.arguments, call.result.dtype
        eps, norm = _number(given, "eps"), Norm(weight=given["weight"], shift=given["bias"])
        running = given.get("running_mean"), given.get("running_var")
        if not call.name.endswith("batch_norm"):
            if any(x is not None for x in running):
                raise Refusal("the kernels keep no running statistics for an instance norm")
            groups = _number(given, "num_groups") if call.name == "group_norm" else call.result.shape[1]
            if not isinstance(groups, int):
                raise Refusal("its number of channels changes from call to call")
            self._begin(Stage(dtype, "group", groups, eps), norm)
        elif given["training"]:
            tracked = [x for x in running if x is not None]
            if len(tracked) == 1:
                raise Refusal("it keeps only one of the two running statistics")
            self._begin(Stage(dtype, "batch", eps=eps, momentum=_number(given, "momentum") if tracked else None), norm)
            self.running += tracked
        else:
            self._begin(Stage(dtype, eps=eps), norm._replace(mean=running[0], variance=running[1]))

    def add_pool(self, call: Call, x: Tensor) -> None:
        window = _adaptive_window(x, call.result) if call.name.startswith("adaptive") else _window(call.arguments)
        if window == (1, 1) and self.stages:
            return
        if math.prod(window) > MAX_WINDOW:
            raise Refusal(f"the pool's window has more than {MAX_WINDOW} pixels")
        if not self.stages or self.stages[-1].pools:
            self._begin(Stage(call.result.dtype), Norm())
        pool: Any = "mean" if "avg" in call.name else "max"
        changes = {
            "dtype": call.result.dtype,
            "pool": pool,
            "window": window,
            "ceil_mode": call.arguments.get("ceil_mode", False),
        }
        self.stages[-1] = replace(self.stages[-1], **changes)

    def add_pointwise(self, call: Call) -> None:
        expression, operands = call.arguments["expression"], call.arguments["operands"]
        if expression in _ADDITIONS and self.bias is None and not self.stages and _is_per_channel(operands[0], call):
            self.bias, expression = operands[0].flatten(), IDENTITY
        elif operands:
            raise Refusal("it reads another tensor, and an activation may have only numbers")
        if not expression.differentiates("x"):
            raise Refusal("it passes no gradient")
        if not self.stages:
            if expression == IDENTITY:
                return
            self._begin(Stage(call.result.dtype), Norm())
        last = replace(self.stages[-1], dtype=call.result.dtype)
        if last.pools:
            self.stages[-1] = replace(last, after=last.after.then(expression))
        else:
            self.stages[-1] = replace(last, before=last.before.then(expression))


def read(calls: Sequence[Call]) -> Chain:
    convolution = calls[0]
    if convolution.result.dim() != 4 or convolution.arguments["weight"].dim() != 4:
        raise Refusal("the kernels take only batches of 2-D images")
    chain = Chain(convolution, convolution.arguments["bias"])
    for previous, call in pairwise(calls):
        if call.name in NORMS:
            chain.add_norm(call)
        elif call.name in POOLS:
            chain.add_pool(call, previous.result)
        else:
            chain.add_pointwise(call)
    parameters = [x for x in (*chain.running, *(x for norm in chain.norms for x in norm)) if x is not None]
    tensors = [chain.bias, *parameters, *(call.result for call in calls)]
    if dtypes := {str(x.dtype) for x in tensors if x is not None and x.dtype not in CUDA_TYPES}:
        raise Refusal(f"it computes in {min(dtypes)}, and the kernels take float32, float16 and bfloat16")
    if any(x.dim() != 1 for x in parameters):
        raise Refusal("a norm's parameters are not vectors")
    return chain


def _window(given: Mapping[str, Any]) -> tuple[int, int]:
    window = _pair(given, "kernel_size")
    if given["stride"] and _pair(given, "stride") != window:
        raise Refusal("the pool's stride differs from its window")
    if any(_pair(given, "padding")) or ("dilation" in given and _pair(given, "dilation") != (1, 1)):
        raise Refusal("the pool has padding or dilation")
    if given.get("divisor_override") is not None:
        raise Refusal("the pool has a divisor of its own")
    return window


def _adaptive_window(x: Tensor, result: Tensor) -> tuple[int, int]:
    height, width, down, across = (_constant(n, "window") for n in (*x.shape[2:], *result.shape[2:]))
    if not (down and across) or height % down or width % across:
        raise Refusal("the pool's windows overlap")
    return height // down, width // across


def _is_per_channel(x: Tensor, call: Call) -> bool:
    channels = call.result.shape[1]
    static = all(isinstance(n, int) for n in (*x.shape, channels))
    return static and x.shape in ((channels, 1, 1), (1, channels, 1, 1))


def _constant(value: Any, name: str) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        raise Refusal(f"its {name} changes from call to call")
    return value


def _number(arguments: Mapping[str, Any], name: str) -> Any:
    return _constant(arguments[name], name)


def _pair(arguments: Mapping[str, Any], name: str) -> tuple[int, int]:
    values = arguments[name] if isinstance(arguments[name], list | tuple) else [arguments[name]]
    return _constant(values[0], name), _constant(values[-1], name)
