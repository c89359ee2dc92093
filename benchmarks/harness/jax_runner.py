"""Runs a model's twin in JAX as `Runner` runs the model: inference, or a whole step with Adam, under one `jit`."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor, nn

from fusion_backend.bench.task import LEARNING_RATE, STEP, Runner, Task

# JAX reads this when it first uses the GPU. It would take three quarters of the memory, which other rows share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

Weights = dict[str, Array]
Forward = Callable[..., Any]  # takes the weights and the model's inputs

_BETA1, _BETA2, _EPS = 0.9, 0.999, 1e-8  # PyTorch's defaults


class State(NamedTuple):
    weights: Weights
    means: Weights  # of the gradients
    squares: Weights
    steps: Array


def _adam(state: State, gradients: Weights) -> State:
    steps = state.steps + 1
    means = jax.tree.map(lambda m, g: _BETA1 * m + (1 - _BETA1) * g, state.means, gradients)
    squares = jax.tree.map(lambda v, g: _BETA2 * v + (1 - _BETA2) * g * g, state.squares, gradients)
    rate, correction = LEARNING_RATE / (1 - _BETA1**steps), 1 - _BETA2**steps
    weights = jax.tree.map(
        lambda w, m, v: w - rate * m / (jnp.sqrt(v / correction) + _EPS), state.weights, means, squares
    )
    return State(weights, means, squares, steps)


def _infer(forward: Forward, weights: Weights, inputs: list[Array]) -> Any:
    with jax.default_matmul_precision("highest"):
        return forward(weights, *inputs)


def _step(forward: Forward, state: State, inputs: list[Array]) -> tuple[State, Array]:
    def loss_of(weights: Weights) -> Array:
        return sum((y**2).mean() if y.ndim else y for y in jax.tree.leaves(forward(weights, *inputs)))

    with jax.default_matmul_precision("highest"):
        loss, gradients = jax.value_and_grad(loss_of)(state.weights)
    return _adam(state, gradients), loss


class JaxRunner(Runner):
    """`model` only lends its weights, and stays as it is."""

    def __init__(self, task: Task, model: nn.Module, inputs: tuple[Tensor, ...], forward: Forward) -> None:
        super().__init__(Task(task.workload, "infer"), model, inputs)
        self._device = jax.devices(inputs[0].device.type)[0]  # raises where JAX would fall back to the CPU
        self._arrays = [self._array(x) for x in inputs]
        self._trains = task.run == STEP
        self._jitted = (
            jax.jit(partial(_step, forward), donate_argnums=0) if self._trains else jax.jit(partial(_infer, forward))
        )
        self.state, self._outputs = self._new_state(), None

    def _array(self, tensor: Tensor) -> Array:
        return jax.device_put(tensor.numpy(force=True).copy(), self._device)

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.array(array)).to(self.inputs[0].device)

    def _new_state(self) -> State:
        def each(make: Callable[[Tensor], Tensor]) -> Weights:
            return {name: self._array(make(x)) for name, x in self.model.named_parameters()}

        return State(each(Tensor.detach), each(torch.zeros_like), each(torch.zeros_like), self._array(torch.zeros(())))

    def __call__(self) -> Any:
        if self._trains:
            self.state, self._outputs = self._jitted(self.state, self._arrays)
        else:
            self._outputs = self._jitted(self.state.weights, self._arrays)
        return self._outputs

    def flush(self) -> None:
        jax.block_until_ready((self.state.steps, self._outputs))

    def results(self) -> dict[str, Tensor]:
        """The gradients are read from Adam's first means, so that the function that is checked is the one timed."""
        self.state = self._new_state()
        found = {f"output {i}": self._tensor(y) for i, y in enumerate(jax.tree.leaves(self()))}
        if self._trains:
            found |= {f"gradient of {name}": self._tensor(x) / (1 - _BETA1) for name, x in self.state.means.items()}
        return found
