"""The entry point. It finds the compiled step whose guards hold, compiles one, or runs the plain loop."""

import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, fx
from torch.optim import Optimizer

from .. import registry
from .. import torch_private as private
from ..backend import backend
from ..options import Options
from ..runtime.support import why_no_kernels
from .guarded import GuardedStep
from .loop import CannotCapture, Loop, detached, loss_in
from .loss_graph import LossGraph, mark_loss
from .memory import Memory
from .tracking import TrackedArguments

MAX_GRAPHS = 8

_MISS = object()
_TRACKS = "the loss function makes a new tensor that needs a gradient. Make it before the step, and pass it in"


def train_step(
    loss_function: Callable[..., Any],
    optimizer: Optimizer,
    max_grad_norm: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Gives a function that takes one training step, and returns the results of `loss_function`, detached.

    A step zeroes the optimizer's gradients, calls `loss_function` with the step's arguments, runs backward from its
    result or from the first item of a tuple, clips the gradients to `max_grad_norm`, and steps the optimizer. On a GPU
    that is one CUDA graph. `options` are those of `torch.compile`.
    """
    if not callable(loss_function):
        raise TypeError(f"loss_function must be callable, and is {type(loss_function)}")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, and is {type(optimizer)}")
    if max_grad_norm is not None and not (isinstance(max_grad_norm, Real) and float(max_grad_norm) >= 0):
        raise ValueError(f"max_grad_norm must be None or a number from 0 up, not {max_grad_norm!r}")
    loop = Loop(optimizer, None if max_grad_norm is None else float(max_grad_norm))
    return TrainStep(loss_function, loop, options)


def _traced(loss_function: Callable[..., Any], step_args: Sequence[Any], step_kwargs: Mapping[str, Any]) -> Any:
    """Dynamo's code for this takes the whole step. As plain Python, it says that there is no such code."""
    if not torch.compiler.is_dynamo_compiling():
        return _MISS
    results = loss_function(*step_args, **step_kwargs)
    mark_loss(loss_in(results))
    return detached(results)


class TrainStep:
    def __init__(self, loss_function: Callable[..., Any], loop: Loop, options: Mapping[str, Any] | None) -> None:
        settings = Options.parse(options, registry.families())
        if settings.inductor.get("triton.cudagraphs"):
            raise ValueError("train_step makes its own CUDA graphs; leave the option 'triton.cudagraphs' out")
        self._loop, self._closure = loop, loop.needs_closure()
        self._plain = torch.compile(loss_function, backend=backend, options=dict(options or {}))
        self._settings, self._memory = replace(settings, backward_follows=True), Memory()
        self._steps: list[GuardedStep] = []
        self.has_begun = False  # whether a compiled step has been entered since the last miss
        self._refusal = ""  # why no more steps are compiled
        self._tracked, self._has_learnt = TrackedArguments(loss_function), False

        # Dynamo keeps its cache in the code, and its compiled functions in the globals. These go with the step.
        self._code = _traced.__code__.replace()
        self._traced = types.FunctionType(self._code, dict(_traced.__globals__))
        self._compile = torch.compile(self._traced, backend=_StepBackend(self), fullgraph=True, dynamic=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        changed = self._tracked.track((args, kwargs))
        results = private.call_without_compiling(self._traced, self._tracked.function, args, kwargs)
        if results is not _MISS:
            return results
        with private.strict_guards():
            return self._on_miss(args, kwargs, changed)

    def add_step(self, module: fx.GraphModule, inputs: Sequence[Any]) -> GuardedStep:
        """Compiles one of Dynamo's graphs."""
        if not private.compilations(self._code):  # as after `torch.compiler.reset()`
            self._steps.clear()
        self._tracked.check(module, inputs)
        graph = LossGraph.extracted(module, inputs)
        forward = backend.compile(module, inputs, None, self._settings)
        self._steps.append(GuardedStep(graph, forward, self._loop, self._memory))
        return self._steps[-1]

    def _on_miss(self, args: Sequence[Any], kwargs: Mapping[str, Any], changed: list[Tensor]) -> Any:
        parameters = self._loop.parameters()
        device = next((x.device for x in parameters if x.device.type != "cpu"), None)
        reason = self._why_plain(device) if device else ""
        failure = ""
        if device and not reason:
            self.has_begun = False
            try:
                with private.tracing_autograd(), self._tracked.compiling((args, kwargs)):
                    results = self._compile(self._tracked.function, args, kwargs)
                if results is not _MISS:
                    return results
            except Exception as error:
                if self.has_begun:
                    raise
                failure = _cause(error)

        for x in changed:
            x.requires_grad_(False)
        if failure == _TRACKS and not self._has_learnt:  # the call can be traced once it changes nothing
            with self._tracked.learning((args, kwargs)):
                results = self._plain_step(args, kwargs)
            self._has_learnt = True
            return results
        # An error of the model's own comes again here, and is no reason to give up on later calls.
        results = self._plain_step(args, kwargs)
        self._refusal = self._refusal or failure
        if reason or failure:
            self._loop.warn(reason or failure)
        return results

    def _plain_step(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def function() -> Any:
            with private.tracing_autograd():  # or a derivative would end the graph, which then has no second one
                return self._plain(*args, **kwargs)

        return self._loop.step(function, self._closure)

    def _why_plain(self, device: torch.device) -> str:
        name = type(optimizer := self._loop.optimizer).__name__
        if self._closure:
            return f"{name} calls the loss function by itself"
        if type(optimizer).zero_grad is not Optimizer.zero_grad:
            return f"{name} has its own zero_grad"
        if private.compilations(self._code) >= MAX_GRAPHS:
            return (
                f"it has {MAX_GRAPHS} graphs already, and other calls need more. Pad batches to a few sizes, and pass "
                "numbers that change as tensors on the GPU"
            )
        return self._refusal or why_no_kernels(device, build=True)


class _StepBackend:
    """Dynamo keeps its backends for good, so this holds nothing of the user's."""

    __name__ = "fusion_train_step"

    def __init__(self, owner: TrainStep) -> None:
        self._owner: Any = weakref.proxy(owner)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        owner, step = self._owner, weakref.proxy(self._owner.add_step(module, inputs))

        def call(*inputs: Any) -> Any:
            owner.has_begun = True
            return step(inputs)

        return call


def _cause(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, CannotCapture):
        return str(cause)
    summary = str(cause).strip().partition("\n")[0]
    if "requires_grad" in summary:
        return _TRACKS
    return f"Dynamo cannot take the loss function as one graph ({summary}). fusion_backend.explain lists its breaks"
