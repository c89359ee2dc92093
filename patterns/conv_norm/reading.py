"""Reads a model's calls as a list of stages, and any convolution before them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion_backend.pattern import Call, Expression

from ..common.checks import Refusal, why_not_dtypes
from .convolution import CONVOLUTIONS
from .stage import IDENTITY, MAX_WINDOW, Norm, Operands, Stage

NORMS = ("batch_norm", "native_batch_norm", "group_norm", "instance_norm")
_POOLS = ("max_pool{}d", "max_pool{}d_with_indices", "avg_pool{}d", "adaptive_max_pool{}d", "adaptive_avg_pool{}d")
POOLS = {name.format(dims): dims for name in _POOLS for dims in (1, 2, 3)}

_ADDITIONS = [Expression.parse(f"(x, a0) t0 = add({operands}); return t0") for operands in ("x, a0", "a0, x")]


@dataclass
class Chain:
    """Its stages see 1-D images as having one row. Its tensors are the model's."""

    convolution: Call | None
    biases: list[Tensor] = field(default_factory=list)  # added first; [channels] or [samples, channels]
    stages: list[Stage] = field(default_factory=list)
    norms: list[Norm] = field(default_factory=list)  # without the input bias
    operands: list[Operands] = field(default_factory=list)
    running: list[Tensor] = field(default_factory=list)  # the statistics that are updated

    def _begin(self, stage: Stage, norm: Norm) -> None:
        self.stages.append(stage)
        self.norms.append(norm)
        self.operands.append(Operands())

    def add_norm(self, call: Call) -> None:
        given, dtype = call.arguments, call.result.dtype
        eps, norm = number(given, "eps"), Norm(weight=given["weight"], bias=given["bias"])
        if not needs_statistics(call):
            fixed = norm._replace(mean=given["running_mean"], variance=given["running_var"])
            return self._begin(Stage(dtype, eps=eps), fixed)
        tracked = running_statistics(call)
        self.running += tracked
        momentum = number(given, "momentum") if tracked else None
        if call.name.endswith("batch_norm"):
            return self._begin(Stage(dtype, "batch", eps=eps, momentum=momentum), norm)
        groups = number(given, "num_groups") if call.name == "group_norm" else call.result.shape[1]
        if not isinstance(groups, int):
            raise Refusal("its number of channels changes from call to call")
        self._begin(Stage(dtype, "group", groups, eps, momentum), norm)

    def add_pool(self, call: Call, previous: Call) -> None:
        geometry = pool_geometry(call, previous.result)
        pooling = Stage(call.result.dtype, **geometry)
        if math.prod(pooling.window) > MAX_WINDOW or math.prod(pooling.stride) > MAX_WINDOW:
            raise Refusal(f"the pool's window or stride has more than {MAX_WINDOW} pixels")
        if previous.shared and (pooling.slides or not pooling.pools):
            raise Refusal("its input is also used elsewhere, and only pools whose windows tile the images write that")
        if not pooling.pools and self.stages:
            return
        if self.stages and self.operands[-1].residual is not None:
            raise Refusal("the kernels do not pool after a residual")
        if not self.stages or self.stages[-1].pools:
            self._begin(Stage(call.result.dtype), Norm())
        pool: Any = "mean" if "avg" in call.name else "max"
        skip = previous.result.dtype if previous.shared else None
        self.stages[-1] = replace(self.stages[-1], dtype=call.result.dtype, pool=pool, skip=skip, **geometry)

    def add_pointwise(self, call: Call) -> None:
        expression, tensors = call.arguments["expression"], call.arguments["operands"]
        if expression in _ADDITIONS and not self.stages and (bias := _as_bias(tensors[0], call.result)) is not None:
            self.biases.append(bias)
            return
        if not expression.differentiates("x"):
            raise Refusal("it passes no gradient")
        if not self.stages and expression == IDENTITY:
            return
        last = self.stages[-1] if self.stages else None
        if last is None or (last.pools and (tensors or (last.slides and expression != IDENTITY))):
            self._begin(Stage(call.result.dtype), Norm())
        last = replace(self.stages[-1], dtype=call.result.dtype)
        if last.pools:
            self.stages[-1] = replace(last, after=last.after.then(expression))
            return
        names = [
            self._add_operand(x if expression.differentiates(name) else x.detach(), call.result)
            for name, x in zip(expression.inputs[1:], tensors, strict=True)
        ]
        passed_on = (Expression.parse(f"({name}) return {name}") for name in names)
        inputs = Expression.join([*last.before.inputs, *names], last.before, *passed_on)
        self.stages[-1] = replace(last, before=inputs.then(expression))

    def _add_operand(self, x: Tensor, images: Tensor) -> str:
        """Gives its name among the `Operands`."""
        if broadcasts_like(x, images.shape):
            name = "residual"
            x = x[(None,) * (images.dim() - x.dim())]
        elif broadcasts_like(x, _by_channel(images)) or broadcasts_like(x, [1] * images.dim()):
            name, x = "slope", x.flatten()
        else:
            raise Refusal("it reads a tensor that has neither the images' shape nor one value for each channel")
        if getattr(self.operands[-1], name) is not None:
            kind = "of the images' shape" if name == "residual" else "of slopes"
            raise Refusal(f"it reads a second tensor {kind}, and an activation may have only one")
        self.operands[-1] = self.operands[-1]._replace(**{name: x})
        return name


def read(calls: Sequence[Call]) -> Chain:
    first = calls[0]
    chain = Chain(first if first.name in CONVOLUTIONS else None)
    dims = first.result.dim()
    if not 3 <= dims <= 5 or (chain.convolution and first.arguments["weight"].dim() != dims):
        raise Refusal("the kernels take only batches of images")
    if chain.convolution and first.arguments["bias"] is not None:
        chain.biases.append(first.arguments["bias"])
    for i, call in enumerate(calls):
        if call.name in NORMS:
            chain.add_norm(call)
        elif call.name in POOLS:
            chain.add_pool(call, calls[i - 1])
        elif call is not chain.convolution:
            chain.add_pointwise(call)
        if i == 0 and call.op is None and not chain.biases:
            raise Refusal("only a bias may come before the first norm")
    if any(x.dim() == 2 for x in chain.biases) and not any(x.norm == "group" for x in chain.stages[:1]):
        raise Refusal("only a group norm takes a bias for each sample, with nothing between them")
    parameters = [x for x in (*chain.running, *(x for norm in chain.norms for x in norm)) if x is not None]
    tensors = [*chain.biases, *parameters, *(x for each in chain.operands for x in each), *(x.result for x in calls)]
    if reason := why_not_dtypes(x.dtype for x in tensors if x is not None):
        raise Refusal(reason)
    if any(x.dim() != 1 for x in parameters):
        raise Refusal("a norm's parameters are not vectors")
    return chain


def needs_statistics(norm: Call) -> bool:
    """Whether it takes them from its input."""
    return bool(norm.arguments.get("training", norm.arguments.get("use_input_stats", True)))


def running_statistics(norm: Call) -> list[Tensor]:
    """The mean and the variance, if it has them."""
    found = [x for name in ("running_mean", "running_var") if (x := norm.arguments.get(name)) is not None]
    if len(found) == 1:
        raise Refusal("it keeps only one of the two running statistics")
    return found


def pool_geometry(call: Call, x: Tensor) -> dict[str, Any]:
    """The fields of a `Stage` that say where the pool's windows lie."""
    given, dims = call.arguments, POOLS[call.name]
    if dims != call.result.dim() - 2:
        raise Refusal("the kernels take only batches of images")
    if call.name.startswith("adaptive"):
        return _adaptive(x, call.result)
    window, padding = _sizes(given, "kernel_size", dims, 1), _sizes(given, "padding", dims, 0)
    stride = _sizes(given, "stride", dims, 1) if given["stride"] else window
    if "dilation" in given and set(_sizes(given, "dilation", dims, 1)) != {1}:
        raise Refusal("the pool has dilation")
    if given.get("divisor_override") is not None:
        raise Refusal("the pool has a divisor of its own")
    tiling = {"window": window, "ceil_mode": given["ceil_mode"]}
    if stride == window and not any(padding):
        return tiling
    if dims == 3:
        raise Refusal("a 3-D pool has padding, or its stride differs from its window")
    return tiling | {"stride": stride, "padding": padding, "counts_padding": given.get("count_include_pad", True)}


def _adaptive(x: Tensor, result: Tensor) -> dict[str, Any]:
    sizes = [
        (_constant(a, "window"), _constant(b, "window")) for a, b in zip(x.shape[2:], result.shape[2:], strict=True)
    ]
    if any(not after or before % after for before, after in sizes):
        raise Refusal("the pool's windows overlap")
    return {"window": (1,) * (len(sizes) == 1) + tuple(before // after for before, after in sizes)}


def _by_channel(images: Tensor, samples: int = 1) -> list[int]:
    return [samples, images.shape[1], *[1] * (images.dim() - 2)]


def broadcasts_like(x: Tensor, shape: Sequence[int]) -> bool:
    """Whether x has that shape on every call, but for leading ones."""
    own = [*[1] * (len(shape) - x.dim()), *x.shape]
    return all(statically_known_true(a == b) for a, b in zip(own, shape, strict=True))


def _as_bias(x: Tensor, images: Tensor) -> Tensor | None:
    if broadcasts_like(x, _by_channel(images)):
        return x.flatten()
    return x.flatten(1) if broadcasts_like(x, _by_channel(images, images.shape[0])) else None


def _constant(value: Any, name: str) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        raise Refusal(f"its {name} changes from call to call")
    return value


def number(arguments: Mapping[str, Any], name: str) -> Any:
    return _constant(arguments[name], name)


def _sizes(arguments: Mapping[str, Any], name: str, dims: int, neutral: int) -> tuple[int, ...]:
    """A pool's option for each dimension. A 1-D pool gets the `neutral` one for its single row."""
    values = arguments[name] if isinstance(arguments[name], list | tuple) else [arguments[name]]
    return (neutral,) * (dims == 1) + tuple(_constant(values[i % len(values)], name) for i in range(dims))
