"""Decides whether two ways to compute the same thing differ by more than rounding.

How much rounding matters depends on the values: sums cancel, and a ReLU or a pool may fall to either side. So the
model's own code is run again on inputs that are moved by a rounding error, and sets the bar.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ...graph.trace import CONVOLUTIONS, aten_name
from ...runtime.plan import Gpu
from ...torch_private import tree_map

# How far inputs are moved, relative to their size. That of float32 allows for three-term products and long sums.
_ROUNDING = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_TF32_ROUNDING = _ROUNDING[torch.float16]
_FACTOR = 4  # a replacement may be this many times as far off as the moved runs are
_PAIRS = 2  # of runs whose inputs are moved in opposite ways, so that one of the two crosses a nearby kink


@dataclass(frozen=True)
class Trial:
    original: fx.GraphModule
    rewritten: fx.GraphModule
    inputs: Sequence[str]
    outputs: Sequence[str]
    tracked: Sequence[bool]  # for each input, whether it gets a gradient
    differentiated: Sequence[bool]  # for each output, whether it is given one
    dtypes: set[torch.dtype]
    device: torch.device


def disagreement(trial: Trial, inputs: Sequence[Any]) -> str:
    """The first output, written input or gradient that is off, with the size of the error, or ""."""
    expected = _results(trial, trial.original, inputs)
    actual = _results(trial, trial.rewritten, inputs)
    rounding = rounding_of(trial.dtypes, [node.target for node in trial.original.graph.nodes], trial.device)
    moved = {name: torch.zeros_like(x, dtype=torch.float64) for name, x in expected.items()}
    for each in _moved_inputs(inputs, rounding, trial.device):
        for name, value in _results(trial, trial.original, each).items():
            moved[name] = moved[name].maximum(deviation(value, expected[name]))

    def problem(name: str, true: Tensor) -> str:
        # float16 may overflow in the model alone, and whether a NaN reaches a gradient depends on the algebra.
        strict = name.startswith("the result") and torch.float16 not in trial.dtypes
        return special_values(actual[name], true, strict) or error_in(actual[name], true, moved[name], rounding)

    problems = {name: found for name, true in expected.items() if (found := problem(name, true))}
    # The replacement may be the more exact of the two.
    exact = _results(trial, _in_float64(trial.original), tree_map(widened, inputs)) if problems else {}
    wrong = (name for name in problems if problem(name, exact[name].to(expected[name].dtype)))
    return next((f"{name} {problems[name]}" for name in wrong), "")


def widened(x: Any) -> Any:
    if isinstance(x, torch.dtype):
        return torch.float64 if x.is_floating_point else x
    return x.detach().to(widened(x.dtype)) if isinstance(x, Tensor) else x


def _in_float64(module: fx.GraphModule) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        node.args, node.kwargs = tree_map(widened, (node.args, node.kwargs))
    return fx.GraphModule({}, graph)


def special_values(got: Tensor, true: Tensor, strict: bool) -> str:
    if (got.shape, got.dtype) != (true.shape, true.dtype):
        return f"is {got.dtype} {list(got.shape)}, and should be {true.dtype} {list(true.shape)}"
    if count := int((true.isfinite() & ~got.isfinite()).sum()):
        return f"has {count} values that are NaN or infinite, where the model's are finite"
    if strict and (count := int(((true.isnan() & got.isfinite()) | (true.isinf() & (got != true))).sum())):
        return f"has {count} other values where the model's are NaN or infinite"
    return ""


def error_in(got: Tensor, true: Tensor, moved: Tensor, rounding: float) -> str:
    """Equal values are left out, so that a large constant such as a mask's hides nothing."""
    differs = true.isfinite() & (got != true)
    got, true, moved = (x[differs].double() for x in (got, true, moved))
    for order, measure in ((torch.inf, "up to"), (2, "a norm of")) if len(true) else ():
        error, size, shift = (float(torch.linalg.vector_norm(x, order)) for x in (got - true, true, moved))
        if error > (allowed := _FACTOR * max(shift, rounding * size)):
            return (
                f"is off by {measure} {error:.3g}, in values of {measure} {size:.3g}; rounding explains {allowed:.3g}"
            )
    return ""


def _results(trial: Trial, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any]) -> dict[str, Tensor]:
    """The outputs, the inputs as they are left, and the gradients, by names that a message can use."""
    copies = [_copy(x, tracked) for x, tracked in zip(inputs, trial.tracked, strict=True)]
    with torch.random.fork_rng([trial.device] if trial.device.type == "cuda" else []):  # so that all runs draw alike
        outputs = function(*copies)
    results = {f"the result `{name}`": y for name, y in zip(trial.outputs, outputs, strict=True)}
    tensors = {name: x for name, x in zip(trial.inputs, copies, strict=True) if isinstance(x, Tensor)}
    results |= {f"`{name}` after the call": x for name, x in tensors.items() if x.is_floating_point()}

    leaves = {name: x for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()}
    gradients: Sequence[Tensor] = [torch.zeros_like(x) for x in leaves.values()]
    generator = torch.Generator(trial.device).manual_seed(0)
    weights = [torch.randn(y.shape, generator=generator, device=trial.device).to(y) for y in outputs]
    graded = [i for i, y in enumerate(outputs) if trial.differentiated[i] and y.requires_grad]
    if leaves and graded:
        with torch.autocast(trial.device.type, enabled=False):
            gradients = torch.autograd.grad(
                [outputs[i] for i in graded], [*leaves.values()], [weights[i] for i in graded], materialize_grads=True
            )
    results |= {f"the gradient of `{name}`": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: value.detach() for name, value in results.items()}


def _copy(x: Any, tracked: bool) -> Any:
    """With the same strides and alignment, which choose a kernel."""
    if not isinstance(x, Tensor):
        return x
    memory = x.untyped_storage().clone()
    return x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride()).requires_grad_(tracked)


def rounding_of(dtypes: Iterable[torch.dtype], targets: Iterable[Any], device: torch.device) -> float:
    """That of the lowest precision at work, in calls of these targets."""
    convolves = any(aten_name(target) in CONVOLUTIONS for target in targets)
    backends: Any = torch.backends  # the older getters raise once a user has set `fp32_precision`
    tf32 = any(Gpu.allows_tf32(x.fp32_precision) for x in (backends.cuda.matmul, *[backends.cudnn.conv] * convolves))
    return max(_TF32_ROUNDING * (tf32 and device.type == "cuda"), *(_ROUNDING.get(x, 0.0) for x in dtypes))


def _moved_inputs(inputs: Sequence[Any], rounding: float, device: torch.device) -> Iterator[list[Any]]:
    def moved(x: Any, side: bool, generator: torch.Generator) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        result = _copy(x, False)
        move(result.new_empty(0).set_(result.untyped_storage()), side, generator, rounding)
        return result

    for seed in range(_PAIRS):
        for side in (False, True):
            generator = torch.Generator(device).manual_seed(seed)
            yield [moved(x, side, generator) for x in inputs]


def move(values: Tensor, side: bool, generator: torch.Generator, rounding: float) -> None:
    """One half of them or the other, and only toward zero, so that a probability stays one."""
    chosen = torch.rand(values.shape, generator=generator, device=generator.device).to(values.device) < 0.5
    values.copy_(values.where(chosen == side, values * (1 - 2 * rounding)))


def deviation(value: Tensor, true: Tensor) -> Tensor:
    """Zero where either is not finite."""
    return (value.double() - true.double()).nan_to_num(0.0, 0.0, 0.0).abs()
