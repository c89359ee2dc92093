"""The arguments on which a loss function calls `requires_grad_()`, as a PINN's does on its points.

Dynamo cannot trace that call on an input, unless it changes nothing. So later steps make it before the function does.
That is the same only if the function does nothing with the tensor before its own call, which each graph has to show.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ..graph.trace import examples
from ..torch_private import tree_leaves
from .loop import CannotCapture


@torch.compiler.allow_in_graph
def _mark_tracked(x: Tensor) -> Tensor:
    """Leaves a node in Dynamo's graph where the function has its call."""
    return x


class _Marking(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is Tensor.requires_grad_ and args[0].requires_grad:
            _mark_tracked(args[0])
        return function(*args, **(kwargs or {}))


class TrackedArguments:
    """`function` is the loss function to trace."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._places: list[int] = []  # among the leaves of the arguments
        self._tensors: list[Any] = []  # at those places, while a step is compiled

    @contextlib.contextmanager
    def learning(self, arguments: Any) -> Iterator[None]:
        """Around a step of the plain loop."""
        before, plain = _untracked(arguments), self.function
        yield

        def marking(*args: Any, **kwargs: Any) -> Any:
            with _Marking():
                return plain(*args, **kwargs)

        self._places = [i for i, x in before.items() if x.requires_grad and x.is_leaf]
        self.function = marking if self._places else plain

    def track(self, arguments: Any) -> list[Tensor]:
        """Gives those that it has changed."""
        untracked = _untracked(arguments) if self._places else {}
        return [untracked[i].requires_grad_() for i in self._places if i in untracked]

    @contextlib.contextmanager
    def compiling(self, arguments: Any) -> Iterator[None]:
        self._tensors = [x for i, x in enumerate(tree_leaves(arguments)) if i in self._places]
        try:
            yield
        finally:
            self._tensors = []

    def check(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        """Takes the marks out of the graph. Raises `CannotCapture`."""
        graph = module.graph
        for node, x in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            first = min((user for user in node.users if examples(user)), default=None)
            if first and first.target is not _mark_tracked and any(x is tracked for tracked in self._tensors):
                raise CannotCapture("the loss function uses an argument before its `requires_grad_()`. Call that first")
        for node in graph.find_nodes(op="call_function", target=_mark_tracked):
            graph.erase_node(node)


def _untracked(arguments: Any) -> dict[int, Tensor]:
    tensors = ((i, x) for i, x in enumerate(tree_leaves(arguments)) if isinstance(x, Tensor))
    return {i: x for i, x in tensors if x.is_floating_point() and not x.requires_grad and not x.is_inference()}
