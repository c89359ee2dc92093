"""The plain training loop, which defines what a step means."""

import copy
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..torch_private import tree_leaves, tree_map, tree_map_only


class CannotCapture(RuntimeError):
    """Its message completes the sentence "The step is not one CUDA graph, since ..."."""


def loss_in(results: Any) -> Tensor:
    loss = results[0] if isinstance(results, tuple | list) and results else results
    if not isinstance(loss, Tensor):
        raise TypeError(f"a loss function must return a tensor, or a tuple that starts with one, not {type(loss)}")
    return loss


def detached(results: Any) -> Any:
    return results.detach() if isinstance(results, Tensor) else tree_map_only(Tensor, Tensor.detach, results, _is_size)


def _is_size(x: Any) -> bool:
    """Pytree would make a plain tuple of it."""
    return isinstance(x, torch.Size)


def detached_throughout(results: Any) -> Any:
    """Also inside objects that pytree does not know, such as a dataclass. Dynamo finds those tensors by itself."""
    found: dict[int, Any] = {}

    def visit(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.detach() if x.grad_fn else x
        if id(x) not in found:
            found[id(x)] = x  # for an object that refers to itself
            if changed := {name: new for name, old in _attributes(x).items() if (new := inside(old)) is not old}:
                found[id(x)] = copy.copy(x)
                for name, new in changed.items():
                    object.__setattr__(found[id(x)], name, new)  # it may be frozen
        return found[id(x)]

    def inside(tree: Any) -> Any:
        return tree if all(visit(x) is x for x in tree_leaves(tree)) else tree_map(visit, tree, is_leaf=_is_size)

    return results.detach() if isinstance(results, Tensor) else inside(detached(results))


def _attributes(x: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots. Code and models are no results, and are not copied."""
    if callable(x) or inspect.ismodule(x) or isinstance(x, Optimizer):
        return {}
    state: Any = object.__getstate__(x)
    return {name: y for part in (state if isinstance(state, tuple) else [state]) for name, y in (part or {}).items()}


@dataclass
class Loop:
    optimizer: Optimizer
    max_grad_norm: float | None
    trained: list[Tensor] = field(default_factory=list)  # the parameters that got a gradient in the last `step`
    _warned: set[str] = field(default_factory=set)

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def needs_closure(self) -> bool:
        """Whether the optimizer computes the loss by itself, as L-BFGS does."""
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    def step(self, function: Callable[[], Any], closure: bool = False) -> Any:
        """Gives the function's results, detached. With `closure`, they are those of its first call."""
        found = []

        def backward() -> Tensor:
            self.optimizer.zero_grad()
            results = function()
            (loss := loss_in(results)).backward()
            self.trained = [parameter for parameter in self.parameters() if parameter.grad is not None]
            if self.max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(self.trained, self.max_grad_norm)
            found.append(detached_throughout(results))
            return loss

        if closure:
            self.optimizer.step(backward)  # type: ignore[arg-type]
        else:
            backward()
            self.optimizer.step()
        return found[0]

    def warn(self, reason: str) -> None:
        """Once for each reason."""
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"fusion-backend: train_step is not one CUDA graph, since {reason}", stacklevel=1)
