"""Checks a variant's results, with eager PyTorch in float64 as the truth."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.plan import Gpu
from ..torch_private import tree_map_only
from .task import Runner, Task

# A result may be this many times as far from the truth as eager is, or within the floor of its precision.
_FACTOR = 4
_FLOOR = {"fp32": 1e-4, "tf32": 2e-3, "fp16": 3e-3, "bf16": 2e-2}
# Compiled graphs draw other random numbers than eager, so eager's distance is its worst over several draws.
_DRAWS = 6
# In a large batch, rounding decides the side of a kink such as ReLU's for a few values, and those few are most of a
# gradient's error. So each draw also moves the inputs by about the rounding error of a product.
_JITTER = 1e-6
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _changed(inputs: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The inputs with their floating tensors changed."""

    def leaf(x: Tensor) -> Tensor:
        return change(x.detach()).requires_grad_(x.requires_grad) if x.is_floating_point() else x

    return tree_map_only(Tensor, leaf, inputs)


def _jittered(x: Tensor) -> Tensor:
    """Whole numbers stay, since they may be labels, or probabilities at their limit."""
    return x.where(x == x.round(), x * (1 + _JITTER * torch.randn_like(x)))


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.nan_to_num(0, 0, 0)))


def _distance(result: Tensor, truth: Tensor) -> float:
    """Equal infinities, as in masked logits, are no error."""
    return float(torch.linalg.vector_norm((result.double() - truth).where(result != truth, 0)))


class Checker:
    def __init__(self, task: Task, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        wide = Runner(Task(task.workload, task.run), copy.deepcopy(model).double(), _changed(inputs, Tensor.double))
        self._truth = {name: value.double() for name, value in wide.results().items()}
        eager = Runner(task, model, inputs)
        draws = []
        for _ in range(_DRAWS):
            eager.inputs = _changed(inputs, _jittered)
            draws.append(self._errors(eager.results()))
        sizes = {name: _norm(value) for name, value in self._truth.items()}
        # A gradient that is zero on paper is only the rounding noise of the others.
        noise = 0.1 * max((size for name, size in sizes.items() if name.startswith("gradient")), default=0.0)
        # cuDNN may convolve in TF32, and whether it does depends on the layout that a variant chooses.
        convolves = any(isinstance(module, _CONVOLUTIONS) for module in model.modules())
        tf32 = convolves and Gpu.allows_tf32(torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
        floor = max(_FLOOR[task.precision], _FLOOR["tf32"] * tf32)
        self._allowed = {
            name: max(
                _FACTOR * max(draw[name] for draw in draws),
                floor * max(size, noise * name.startswith("gradient")),
            )
            for name, size in sizes.items()
        }

    def _errors(self, results: dict[str, Tensor]) -> dict[str, float]:
        return {name: _distance(results[name], value) for name, value in self._truth.items()}

    def disagreement(self, runner: Runner) -> str:
        """What is wrong with the runner's results, or ""."""
        for name, error in self._errors(runner.results()).items():
            if not error <= self._allowed[name]:
                return f"{name} is off by {error:.2e}, where {self._allowed[name]:.2e} is allowed"
        return ""
