"""Tensors to run a graph on, and a state to run it in, so that the run leaves no trace."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import torch_private as private
from ...graph.trace import is_plain, storage_of

# Gives the values to use in place of those in a flat tensor, which it may overwrite.
Change = Callable[[Tensor], Tensor]


class Spares:
    """New tensors like the given ones: in layout, alignment, shared memory and need for a gradient.

    They have none of their hooks, history or versions. Without a `change` they are in the very same memory,
    as CUDA graphs expect of parameters. With one they are in a copy.
    """

    def __init__(self, values: Iterable[Any], change: Change | None) -> None:
        self.by_id: dict[int, Tensor] = {}
        self.leaves: dict[int, Tensor] = {}  # where the gradient of each arrives
        self._change = change
        self._copies: dict[Hashable, torch.UntypedStorage] = {}
        self._changed: dict[Hashable, Tensor] = {}
        with torch.inference_mode(False), torch.enable_grad():
            for x in (x for x in values if isinstance(x, Tensor)):
                spare = leaf = self._like(x.detach()).requires_grad_(x.requires_grad)
                if x.requires_grad:
                    self.leaves[id(x)] = leaf
                if not x.is_leaf:  # so that it may be written to
                    spare = private.untracked_view(leaf) if is_plain(x) else leaf.clone()
                self.by_id[id(x)] = spare

    def of(self, values: Iterable[Any]) -> list[Any]:
        return [self.by_id.get(id(x), x) for x in values]

    def _like(self, x: Tensor) -> Tensor:
        if not is_plain(x):
            return x.clone()
        memory, key = _flat(x.untyped_storage(), x.dtype), storage_of(x)
        if self._change:
            if key not in self._copies:
                self._copies[key] = x.untyped_storage().clone()
            if (key, x.dtype) not in self._changed:
                self._changed[key, x.dtype] = self._change(_flat(self._copies[key], x.dtype))
            memory = self._changed[key, x.dtype]
        return memory.new_empty(0).set_(memory.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def unchanged(values: Tensor) -> Tensor:
    return values


def _flat(memory: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=memory.device).set_(memory)


@contextlib.contextmanager
def writes_undone(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Memory that has not changed is not written to, since it may be read-only."""
    memories = {storage_of(x): _flat(x.untyped_storage(), torch.uint8) for x in tensors}.values()
    before = [memory.clone() for memory in memories]
    try:
        yield
    finally:
        for memory, values in zip(memories, before, strict=True):
            if not torch.equal(memory, values):
                memory.copy_(values)


def generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """The default ones of the CPU and of these devices."""
    return [torch.default_generator, *(torch.cuda.default_generators[x.index] for x in devices if x.type == "cuda")]


@contextlib.contextmanager
def aside(devices: Sequence[torch.device]) -> Iterator[None]:
    """Keeps the random state, grad mode and autocast, which a graph may leave switched, and autocast's cache."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([x for x in devices if x.type == "cuda"]))
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(private.without_saved_tensors_hooks())
        for kind in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False))
        yield
