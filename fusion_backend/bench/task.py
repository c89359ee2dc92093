"""One row of the benchmark: a workload, a pass and a precision, ready to be run by any variant."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import tree_leaves
from ..training.step import train_step
from .workloads import WORKLOADS

PASSES = ("infer", "train")
STEP = "step"  # a further pass: training with Adam
PRECISIONS = ("fp32", "tf32", "bf16")

LEARNING_RATE = 1e-6  # so that thousands of steps leave the values ordinary


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def tensors_in(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


@dataclass(frozen=True)
class Task:
    workload: str
    run: str  # one of PASSES, or STEP
    precision: str = "fp32"

    def __str__(self) -> str:
        return f"{self.workload} {self.run} {self.precision}"

    def build(self, device: str) -> tuple[nn.Module, tuple[Any, ...]]:
        torch.manual_seed(0)
        model, inputs = WORKLOADS[self.workload]()
        model.train(self.run != "infer")
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.train()  # the workloads use batch statistics in both passes
        return model.to(device), tuple(tensor.to(device) for tensor in inputs)

    def runner(self, variant: str, model: nn.Module, inputs: tuple[Any, ...], arguments: Mapping[str, Any]) -> "Runner":
        """`arguments` are the variant's for `torch.compile`. A subclass may know variants outside PyTorch."""
        return Runner(self, model, inputs, **arguments)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        before = "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"
        torch.set_float32_matmul_precision("high" if self.precision == "tf32" else "highest")
        try:
            with torch.set_grad_enabled(self.run != "infer"):
                yield
        finally:
            torch.set_float32_matmul_precision(before)


def _stepper(task: Task, model: nn.Module, compile_arguments: Mapping[str, Any]) -> Callable[..., Tensor]:
    """Our default is `train_step`. Any other variant runs the plain loop, with PyTorch's fastest Adam."""
    device = next(model.parameters()).device.type

    def loss_of(*inputs: Any) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=task.precision == "bf16"):
            outputs = [y for y in tensors_in(model(*inputs)) if y.requires_grad]
        first, *rest = [y.square().mean() if y.dim() else y for y in outputs]
        return sum(rest, first)

    if compile_arguments.get("backend") == "fusion" and "mode" not in compile_arguments:
        options = compile_arguments.get("options")
        return train_step(loss_of, torch.optim.Adam(model.parameters(), LEARNING_RATE), options=options)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    compiled = torch.compile(loss_of, **compile_arguments) if compile_arguments else loss_of

    def step(*inputs: Any) -> Tensor:
        optimizer.zero_grad()
        (loss := compiled(*inputs)).backward()
        optimizer.step()
        return loss.detach()

    return step


class Runner:
    """Calls its own copy of a model: forward, and in training backward too. Use it inside `Task.settings`."""

    def __init__(self, task: Task, model: nn.Module, inputs: tuple[Any, ...], **compile_arguments: Any) -> None:
        self.model, self.inputs = copy.deepcopy(model), inputs
        tensors = [*self.model.parameters(), *tensors_in(inputs)]
        self._leaves = [x for x in tensors if x.requires_grad and task.run != "infer"]
        self._output_grads: list[Tensor] = []
        self._forward: Callable[..., Any] = self.model
        if compile_arguments:
            self._forward = torch.compile(self.model, **compile_arguments)
        if task.precision == "bf16":
            self._forward = torch.autocast(tensors[0].device.type, torch.bfloat16)(self._forward)
        self._step = _stepper(task, self.model, compile_arguments) if task.run == STEP else None
        self._first_state = copy.deepcopy(model.state_dict()) if self._step else None

    def __call__(self) -> Any:
        if self._step:
            return self._step(*self.inputs)
        if not self._leaves:
            return self._forward(*self.inputs)
        self.zero_grad()
        outputs = self._forward(*self.inputs)
        graded = [x for x in tensors_in(outputs) if x.requires_grad]
        if not self._output_grads:
            generator = torch.Generator().manual_seed(0)
            self._output_grads = [torch.randn(x.shape, generator=generator).to(x) for x in graded]
        torch.autograd.backward(graded, self._output_grads)
        return outputs

    def flush(self) -> None:
        """Waits for work that the device's queue does not hold yet. PyTorch leaves none, but other frameworks do."""

    def zero_grad(self) -> None:
        for leaf in self._leaves:
            leaf.grad = None

    def results(self) -> dict[str, Tensor]:
        """The outputs and gradients of one call."""
        if self._first_state:
            self.model.load_state_dict(self._first_state)
        found = {f"output {i}": output for i, output in enumerate(tensors_in(self()))}
        found |= {f"gradient of {name}": p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        return {name: tensor.detach().clone() for name, tensor in found.items()}
