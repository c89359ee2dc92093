"""The CUDA graph of one step, and the little that the host does around a replay."""

import operator
from collections.abc import Callable, Container, Sequence, Set
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..graph.trace import storages_of
from .feed import Feed
from .gradients import accumulate
from .loop import CannotCapture, Loop
from .loss_graph import LossGraph
from .memory import Memory
from .results import Results
from .update import Update


def why_not_leaves(tensors: Sequence[Tensor]) -> str:
    """Why a graph cannot end the backward pass at these inputs, or ""."""
    if private.has_gradient_hooks(tensors):
        return "a parameter has a gradient hook"
    if not all(x.is_leaf for x in tensors):
        return "an input needs a gradient, and was computed outside the loss function"
    return ""


class Capture:
    """Make it right after a plain step with these inputs, which wrote to those in `written`."""

    def __init__(
        self,
        graph: LossGraph,
        forward: Callable[..., Any],
        inputs: Sequence[Tensor],
        copied: Set[int],
        written: Set[int],
        loop: Loop,
        memory: Memory,
    ) -> None:
        _check_writes(inputs, copied, written, graph.unversioned)
        place = {id(x): i for i, x in enumerate(inputs)}
        if not all(id(x) in place for x in loop.trained):
            raise CannotCapture("a parameter gets its gradient from outside the loss function")
        trained = [place[id(x)] for x in loop.trained]
        others = [i for i, x in enumerate(inputs) if x.requires_grad and i not in trained]

        # New leaves, since the model's may belong to autograd graphs on other streams.
        self._inputs = [_own_memory(x) if i in copied else x.detach() for i, x in enumerate(inputs)]
        leaves = [self._inputs[i].requires_grad_() for i in (*trained, *others)]
        self._update = Update(loop, memory.gradients.of(loop.trained), graph.device)
        self._feed = Feed([self._inputs[i] for i in sorted(copied)], self._update.table)
        seeds = {dtype: torch.ones((), dtype=dtype, device=graph.device) for dtype in (torch.float32, torch.float64)}
        try:
            with memory.capturing(graph.device) as self._graph:
                loss, *rest = forward(*self._inputs)
                seed = seeds[loss.dtype].view(loss.shape) if loss.dtype in seeds else None
                gradients = torch.autograd.grad(loss, leaves, seed, allow_unused=True)
                self._update.record(gradients[: len(trained)])
                self._results = Results([loss, *rest], self._inputs)
        except CannotCapture:
            raise
        except RuntimeError as error:
            raise CannotCapture(f"its capture failed: {str(error).strip().splitlines()[0]}") from error
        self._seeds = seeds
        self._other_gradients = {i: x for i, x in zip(others, gradients[len(trained) :], strict=True) if x is not None}

        def mask(places: Container[int]) -> list[bool]:
            return [i in places for i in range(len(inputs))]

        self._numbers = {i: x.item() for i, x in enumerate(inputs) if x.is_cpu}
        self._is_copied, self._is_trained, self._is_other = mask(copied), mask(trained), mask(self._other_gradients)
        self._is_fixed = mask({i for i, x in enumerate(inputs) if not x.is_cpu}.difference(copied, trained))
        self._written = sorted(written)
        self._copied_back = sorted(copied & (written | graph.unversioned))
        self._addresses = list(map(Tensor.data_ptr, compress(inputs, self._is_fixed)))
        self._trained = list(compress(inputs, self._is_trained))
        self.replays = 0

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        """Whether a replay is a step on these inputs. Dynamo has checked their sizes, strides and dtypes."""
        others = list(compress(inputs, self._is_other))
        return (
            list(map(Tensor.data_ptr, compress(inputs, self._is_fixed))) == self._addresses
            and all(map(operator.is_, compress(inputs, self._is_trained), self._trained))
            and not (others and (why_not_leaves(others) or self._update.owns_any(others)))
            and not (self._numbers and any(inputs[i].item() != x for i, x in self._numbers.items()))
            and self._update.fits()
        )

    def moved(self, inputs: Sequence[Tensor]) -> set[int]:
        """The inputs that the graph reads in place and does not train, and that now lie elsewhere."""
        places = compress(range(len(inputs)), self._is_fixed)
        return {i for i, address in zip(places, self._addresses, strict=True) if inputs[i].data_ptr() != address}

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.replays += 1
        self._update.advance(self._feed.numbers)
        self._feed(list(compress(inputs, self._is_copied)))
        self._graph.replay()
        outputs = self._results.after_replay(inputs)
        for i in self._copied_back:
            inputs[i].data.copy_(self._inputs[i].detach())
        if self._written:
            torch.autograd.graph.increment_version([inputs[i] for i in self._written])
        if self._other_gradients:
            accumulate([inputs[i] for i in self._other_gradients], list(self._other_gradients.values()))
        self._update.finish()
        return outputs


def _own_memory(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _check_writes(inputs: Sequence[Tensor], copied: Set[int], written: Set[int], unversioned: Set[int]) -> None:
    for i in written | unversioned:
        if inputs[i].is_cpu:
            raise CannotCapture("the loss function writes to a tensor on the CPU")
        sharing = {j for j, x in enumerate(inputs) if storages_of(x) == storages_of(inputs[i])}
        if len(sharing) > 1 and sharing & copied:
            raise CannotCapture("the loss function writes to an input that shares its memory with another")
