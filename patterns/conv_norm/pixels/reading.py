"""Reads the calls after a convolution as a `Tail`."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import POINTWISE, Call, Expression, Value

from ...common.checks import Refusal, why_not_dtypes
from ...common.tensors import dtype_name
from ..reading import NORMS, POOLS, broadcasts_like, needs_statistics, pool_geometry
from .program import PixelProgram
from .statistics import statistics
from .tail import Tail

_CHANNELS = 1  # among the dims of the convolution's result
_MOST_OPERANDS = 32

TURNS = ("permute", "movedim", "moveaxis", "transpose")
_SOFTMAXES = ("softmax", "_softmax", "log_softmax", "_log_softmax")
_REDUCTIONS = {"sum": "sum", "mean": "sum", "max": "max", "amax": "max", "min": "min", "amin": "min", "logsumexp": ""}
FOLLOWING = ("layer_norm", *NORMS, *POOLS, *TURNS, *_SOFTMAXES, *_REDUCTIONS)  # beside pointwise code

_EXP_OF_DIFFERENCE = Expression.parse("(x, y) t0 = sub(x, y); t1 = exp(t0); return t1")
_FINITE = Expression.parse("(x) t0 = abs(x); t1 = eq(t0, inf); t2 = where(t1, 0.0, x); return t2")


class Reading:
    """`dims` names those of the last call's result by their places in the convolution's, which lacks the `bias`.

    A norm that needs statistics gets them from `moments(tail, operands, x)`, where x is like the norm's input and the
    tail ends in its moments. `writes` then has the new value of each running statistic.
    """

    def __init__(
        self, calls: Sequence[Call], bias: Tensor | None, moments: Callable[[Tail, list[Tensor], Tensor], Tensor]
    ) -> None:
        images, self._moments, self.writes = calls[0].result, moments, list[tuple[Tensor, Tensor]]()
        self.dims, self._rank = list(range(images.dim())), images.dim()
        self._programs, self._dtype = [PixelProgram(images.shape[1])], calls[-1].result.dtype
        self._window, self._pool = (1,) * (self._rank - 2), "sum"
        self._total: str | None = None
        if bias is not None:
            self._code.y = self._code.map("add", self._code.y, self._code.operand(bias))
        for previous, call in pairwise(calls):
            if self._total:
                raise Refusal("the kernel ends with a sum over the image")
            if call.result.requires_grad:
                raise Refusal("in training, the kernel only convolves")
            self._add(call, previous.result)
        if all(call.name in TURNS for call in calls[1:]):
            raise Refusal("it computes nothing")
        if reason := why_not_dtypes(x.dtype for x in (*self.operands, *(call.result for call in calls))):
            raise Refusal(reason)
        if len(self.operands) > _MOST_OPERANDS:
            raise Refusal(f"the kernel reads at most {_MOST_OPERANDS} tensors beside the images")

    @property
    def operands(self) -> list[Tensor]:
        return [x for program in self._programs for x in program.operands]

    @property
    def tail(self) -> Tail:
        before, after, *_ = *self._programs, PixelProgram(self._code.y.width)
        how = self._window, self._pool, self._total, dtype_name(self._dtype)
        return Tail(before.finish(), after.finish(), *how)

    @property
    def _code(self) -> PixelProgram:
        return self._programs[-1]

    def _add(self, call: Call, x: Tensor) -> None:
        code, given = self._code, call.arguments
        if call.name == POINTWISE:
            code.y = code.map(given["expression"], code.y, *(self._operand(each, x) for each in given["operands"]))
        elif "other" in given:
            code.y = code.map(f"{call.name}imum", code.y, self._operand(given["other"], x))
        elif call.name in TURNS:
            lengths = torch.empty([2 + dim for dim in self.dims], device="meta")
            self.dims = [int(n) - 2 for n in call.op(lengths, *given.values()).shape]
        elif call.name in POOLS:
            self._add_pool(call, x)
        elif call.name in _REDUCTIONS:
            self._add_reduction(call)
        elif call.name in _SOFTMAXES:
            self._require_channels([given["dim"]])
            shifted = code.map("sub", code.y, code.reduce("max", code.y))
            total = code.reduce("sum", powers := code.map("exp", shifted))
            is_log = "log" in call.name
            last = code.map("log" if is_log else "reciprocal", total)
            code.y = code.map("sub", shifted, last) if is_log else code.map("mul", powers, last)
        elif call.name == "layer_norm":
            self._require_channels(range(-len(given["normalized_shape"]), 0))
            centred = code.map("sub", code.y, code.mean(code.y))
            code.normalise(centred, code.mean(code.map("mul", centred, centred)), call)
        else:
            self._add_norm(call, x)

    def _add_norm(self, call: Call, x: Tensor) -> None:
        code, given = self._code, call.arguments
        if self.dims[:2] != [0, _CHANNELS]:
            raise Refusal("it is not over the channels alone")
        if needs_statistics(call):
            moments = self._moments(self.tail._replace(total="moments", dtype="float32"), self.operands, x)
            mean, variance, writes = statistics(call, moments.flatten(1), math.prod(x.shape[2:]))
            self.writes += writes
        else:
            mean, variance = given["running_mean"].flatten(), given["running_var"].flatten()
        code.normalise(code.map("sub", code.y, code.operand(mean)), code.operand(variance), call)

    def _named(self, dims: Any) -> set[int]:
        """No dims stand for all."""
        return {self.dims[dim] for dim in ([dims] if isinstance(dims, int) else dims or range(len(self.dims)))}

    def _require_channels(self, dims: Any) -> None:
        if self._named(dims) != {_CHANNELS}:
            raise Refusal("it is not over the channels alone")

    def _operand(self, x: Tensor, images: Tensor) -> Value:
        by_channel = [n if dim == _CHANNELS else 1 for dim, n in zip(self.dims, images.shape, strict=True)]
        shapes = (by_channel, [1] * images.dim()) if x.dim() <= images.dim() else ()
        if any(broadcasts_like(x, shape) for shape in shapes):
            return self._code.operand(x.flatten())
        if self.dims[0] == 0 and any(broadcasts_like(x, [images.shape[0], *shape[1:]]) for shape in shapes):
            return self._code.operand(x.flatten(1))
        raise Refusal("it reads a tensor that has neither one value nor one for each channel")

    def _add_reduction(self, call: Call) -> None:
        code, named = self._code, self._named(call.arguments.get("dim"))
        if call.name in ("sum", "mean") and named == set(range(2, self._rank)):
            self._total = call.name
        elif named != {_CHANNELS}:
            raise Refusal("it is neither over the channels nor a sum over the image")
        elif call.name == "logsumexp":
            shift = code.map(_FINITE, code.reduce("max", code.y))
            total = code.reduce("sum", code.map(_EXP_OF_DIFFERENCE, code.y, shift))
            code.y = code.map("add", code.map("log", total), shift)
        else:
            code.y = code.mean(code.y) if call.name == "mean" else code.reduce(_REDUCTIONS[call.name], code.y)
        if not call.arguments["keepdim"]:
            self.dims = [dim for dim in self.dims if dim not in named]

    def _add_pool(self, call: Call, x: Tensor) -> None:
        if self.dims != list(range(self._rank)):
            raise Refusal("its images have been turned, or have lost their channels")
        geometry = pool_geometry(call, x)
        window = geometry["window"][2 - self._rank :]
        if "stride" in geometry:
            raise Refusal("the pool's windows do not tile the images")
        if "avg" in call.name and window == x.shape[2:]:
            self._total = "mean"
        elif any(a // n != b for a, n, b in zip(x.shape[2:], window, call.result.shape[2:], strict=True)):
            raise Refusal("the pool's last windows reach beyond the images")
        elif len(self._programs) > 1:
            raise Refusal("the kernel pools once")
        else:
            self._window, self._pool = window, "sum" if "avg" in call.name else "max"
            self._programs.append(code := PixelProgram(self._code.y.width))
            code.y = code.map("mul", code.y, repr(1 / math.prod(window))) if self._pool == "sum" else code.y
