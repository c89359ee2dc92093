"""Puts back what a training step changes.

A function may reach its model and its optimizer through any closure, global or object. So they are looked for among
all of the process's objects, and a large tensor is copied only when something is about to write to it.
"""

import contextlib
import gc
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import torch_private as private
from ..graph.effects import is_barrier
from ..graph.trace import is_plain, storage_of
from ..pipeline import Outcome
from .verify.noisy import written_tensors
from .verify.runnable import held

_STEPPED = (Optimizer, LRScheduler, torch.amp.GradScaler)


class Undo(contextlib.ExitStack):  # type: ignore[type-arg]
    """At its end, all that it was told to keep is as it was then."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: set[int] = set()
        self._in_memory: dict[Hashable, list[Tensor]] = defaultdict(list)  # the tensors that were there at the start

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Keeps all that the code in this block changes, apart from what runs without dispatch modes."""
        self._keep_state()
        with register_optimizer_step_pre_hook(self._step_hook()), _BeforeWrites(self._keep_memory):
            yield

    def _keep_state(self) -> None:
        self.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        for found in _instances(Tensor, nn.Module, *_STEPPED):
            if isinstance(found, _STEPPED):
                for each in _within(vars(found), set()):
                    self._keep_items(each)
            elif isinstance(found, nn.Module):
                self._keep_buffers(found)
            elif type(found) is Tensor or isinstance(found, nn.Parameter):
                self._keep_leaf(found)

    def keep_values(self, tensors: Iterable[Tensor | None]) -> None:
        for x in tensors:
            if x is not None and id(x) not in self._kept and _has_values(x):
                self._kept.add(id(x))
                self.enter_context(_restored(x))

    def _keep_items(self, container: Any) -> None:
        if isinstance(container, dict | list | set):
            self.callback(_refill, container, dict(container) if isinstance(container, dict) else list(container))

    def _keep_buffers(self, module: nn.Module) -> None:
        buffers = private.buffers_by_name(module)
        self.keep_values(buffers.values())
        # The other attributes may describe a buffer, as the length of a cache does. A lazy module changes its class.
        if len(buffers) and not isinstance(module, LazyModuleMixin):
            self._keep_items(buffers)
            self._keep_items(vars(module))

    def _keep_leaf(self, x: Tensor) -> None:
        if not (_has_values(x) and x.is_leaf):
            return
        if x.requires_grad or x.grad is not None:
            self.callback(_rebind, x, x.data, x.grad)
            self._keep_items(vars(x))  # Dynamo marks an optimizer's parameters, and compiles them differently after
        if is_plain(x):
            self._in_memory[storage_of(x)].append(x)
        if x.grad is not None and is_plain(x.grad):
            self._in_memory[storage_of(x.grad)].append(x.grad)
        else:
            self.keep_values([x.grad])

    def _keep_memory(self, x: Tensor) -> None:
        if is_plain(x):
            self.keep_values(self._in_memory.pop(storage_of(x), ()))

    def _step_hook(self) -> Callable[..., None]:
        """Optimizers may have kernels of their own. Dynamo calls `keep` while it traces, and so breaks no graph."""
        done = False

        @torch.compiler.assume_constant_result
        def keep() -> None:
            nonlocal done
            if not done:
                done = True
                with private.unset_fake_temporarily():
                    for optimizer in _instances(Optimizer):
                        tensors = [x for x in _within(vars(optimizer), set()) if isinstance(x, Tensor)]
                        self.keep_values([*tensors, *(x.grad for x in tensors if x.is_leaf)])

        return lambda optimizer, args, kwargs: keep()


class _BeforeWrites(private.TorchDispatchMode):
    """Shows each tensor before it is written to, in the code that Dynamo leaves to Python."""

    supports_higher_order_operators = True

    def __init__(self, show: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._show = show

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo would else compile nothing."""
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if isinstance(op, private.OpOverload):
            for x in written_tensors(op, args, kwargs or {}):
                self._show(x)
        return op(*args, **kwargs or {})


def written_by_graph(outcome: Outcome) -> Callable[[Sequence[Any]], list[Tensor]]:
    """A function of a call's inputs, which gives those of them and of the graph's attributes that it may write to."""
    if outcome.findings is None:
        return lambda inputs: []
    trace, writes = outcome.findings.trace, outcome.findings.schedule.writes
    # Calls such as those that write to lists of tensors are barriers, and are made for nothing but their effect.
    calls = [x for x in trace.graph.nodes if x.op != "output" and not x.users and is_barrier(trace, x)]
    memory = {storage for storage in writes if writes[storage]} | trace.storages([x.all_input_nodes for x in calls])
    places = [i for i, x in enumerate(trace.graph.find_nodes(op="placeholder")) if memory & trace.storages(x)]
    attributes = [held(outcome.module, x) for x in trace.graph.find_nodes(op="get_attr") if memory & trace.storages(x)]
    return lambda inputs: [*(inputs[i] for i in places), *attributes]


def _instances(*classes: type) -> list[Any]:
    """By their types alone, since `isinstance` runs the code of proxies."""
    objects = gc.get_objects()
    types = list(map(type, objects))
    wanted = {each for each in set(types) if issubclass(each, classes)}
    return list(compress(objects, map(wanted.__contains__, types)))


def _within(value: Any, seen: set[int]) -> Iterator[Any]:
    """The value, and all that is in it if it is a container."""
    if id(value) not in seen:
        seen.add(id(value))
        yield value
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
            yield from _within(item, seen)


def _has_values(x: Tensor) -> bool:
    return not (nn.parameter.is_lazy(x) or private.is_fake(x) or private.is_functorch_wrapper(x) or x.is_meta)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items.items():  # a Counter's `update` would add
            container[key] = value
    else:
        container.extend(items) if isinstance(container, list) else container.update(items)


def _rebind(x: Tensor, data: Tensor, gradient: Tensor | None) -> None:
    if is_plain(x) and not x.is_set_to(data):
        x.data = data
    if x.grad is not gradient:
        x.grad = gradient


@contextlib.contextmanager
def _restored(x: Tensor) -> Iterator[None]:
    """In its own memory and with its version, which CUDA graphs and pending backward passes rely on."""
    memory, values, tracked = x.data, x.detach().clone(), x.requires_grad
    version = None if x.is_inference() else private.version(x)
    with contextlib.nullcontext() if version is None else private.keeping_version(x):
        try:
            yield
        finally:
            with torch.inference_mode(version is None), torch.no_grad():
                if x.grad_fn and not tracked:
                    x.detach_()
                if is_plain(x) and not x.is_set_to(memory):
                    x.data = memory
                # Fused optimizers, batch norms and writes to `.data` move no version.
                same = torch.equal(x, values) if is_plain(x) else version is not None and private.version(x) == version
                if not same:
                    x.copy_(values)
