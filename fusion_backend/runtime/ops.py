"""Defines ops in `torch.ops.fusion`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..torch_private import UNWRAPPING_KEY, OpOverload, tree_leaves, tree_map_only
from . import driver, launcher
from .plan import Gpu, Launch, encode
from .pullback import Pullback

_ALIGNMENT = 16  # the launcher tells signatures apart by addresses modulo this

_ops = torch.library.Library("fusion", "FRAGMENT")
_planners = torch.library.Library("fusion_plan", "FRAGMENT")


class Planner(NamedTuple):
    """The parts of a `kernel_op` that tell its kernels ahead of a call."""

    fake: Callable[..., Any]
    plan: Callable[..., Sequence[Launch]]
    rows: Callable[..., int] | None

    def __call__(self, gpu: Gpu, *arguments: Any) -> Sequence[Launch]:
        """The launches for the op's arguments, with meta tensors among them."""
        return self.plan(gpu, self.fake(*arguments), *arguments)


_planner_of: dict[OpOverload, Planner] = {}
_pullback_of: dict[OpOverload, Callable[..., Pullback] | None] = {}


def pullback_of(target: Any) -> Callable[..., Pullback] | None:
    return _pullback_of.get(target)


def planner_of(target: Any) -> Planner | None:
    """None unless the node's target is a kernel op."""
    return _planner_of.get(target) if isinstance(target, OpOverload) else None


_Watcher = Callable[[Planner, Sequence[Any]], None]
_watchers: ContextVar[tuple[_Watcher, ...]] = ContextVar("watchers", default=())


@contextlib.contextmanager
def watching(watcher: _Watcher) -> Iterator[None]:
    """Tells `watcher` of each call of a kernel op on fake tensors."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def kernel_op(
    schema: str,
    *,
    fake: Callable[..., Any],
    reference: Callable[..., Any],
    plan: Callable[..., Sequence[Launch]],
    rows: Callable[..., int] | None = None,
    pullback: Callable[..., Pullback] | None = None,
) -> OpOverload:
    """Defines an op that launches kernels on CUDA and runs `reference` elsewhere. It has no derivative.

    An argument with a forward-mode tangent is an error.

    `fake(*arguments)` checks the arguments and makes empty outputs, whose dtypes and strides hold on
    every device. `plan(gpu, outputs, *arguments)` lists the launches. It sees meta tensors, with the real
    ones' alignment as their storage offset, and is asked once for each signature: later calls run no Python.

    `rows(*arguments)` is for a plan that chooses among a few kernels by the number of rows, which it gives. Where
    that is dynamic, all of them are built with the graph. Each must serve a range of at least 16 to 1.

    `pullback(*arguments)`, with None for the tensors, is for derivatives under `create_graph`, where the op is the
    `<name>_forward` of a composite op. The call's sources are its tensors, and it knows those and then its results.
    """
    name = _ops.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op: OpOverload = getattr(torch.ops.fusion, name).default
    _planner_of[op] = Planner(fake, plan, rows)
    _pullback_of[op] = pullback

    def implementation(*arguments: Any) -> Any:
        if any(tensor.is_cuda for tensor in _tensors(arguments)):
            launcher.install(name)  # which takes all later CUDA calls away from this function
            return op(*arguments)
        _refuse_tangents(name, arguments)
        outputs = fake(*arguments)
        with without_autocast(arguments):
            for output, value in zip(_tensors(outputs), _tensors(reference(*arguments)), strict=True):
                output.copy_(value)
        return outputs

    unwrap = torch.library.get_kernel(op, UNWRAPPING_KEY)

    def transformed(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        """Only calls under `torch.func` come here, which takes the tangents off before the implementation runs."""
        _refuse_tangents(name, arguments)
        return unwrap.call_boxed(keys, *arguments)

    def planner(*arguments: Any) -> tuple[list[Tensor], list[int]]:
        device = _tensors(arguments)[0].device.index
        arguments = tree_map_only(Tensor, lambda x: on_meta(x, x.data_ptr()), arguments)
        outputs = fake(*arguments)
        launches = plan(Gpu.of(device), outputs, *arguments)
        returns = () if outputs is None else outputs if isinstance(outputs, tuple) else (outputs,)
        buffers, program = encode(_tensors(arguments), returns, launches, lambda k: driver.load_kernel(k, device))
        return buffers, [driver.primary_context(device), *program]

    def watched_fake(*arguments: Any) -> Any:
        for watcher in _watchers.get():
            watcher(_planner_of[op], arguments)
        return fake(*arguments)

    _ops.impl(name, implementation, "CompositeExplicitAutograd")
    # The default autograd fallback would cost each call microseconds, only to warn in a backward pass.
    _ops.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _ops.impl(name, transformed, UNWRAPPING_KEY, with_keyset=True)
    torch.library.register_fake(op, watched_fake, lib=_ops)
    _planners.define(f"{schema.rpartition('->')[0]} -> (Tensor[], int[])")
    _planners.impl(name, planner, "CompositeExplicitAutograd")
    _planners.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return op


def composite_op(schema: str, function: Callable[..., Any]) -> OpOverload:
    """Defines an op that the compiler traces through, such as an `autograd.Function` over kernel ops.

    Only the kernel ops are left in the compiled graph, so that autograd costs them no Python.
    """
    name = _ops.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _ops.impl(name, function, "CompositeImplicitAutograd")
    op: OpOverload = getattr(torch.ops.fusion, name).default
    return op


def without_autocast(arguments: Sequence[Any]) -> torch.autocast:
    """A kernel knows nothing of autocast, and so its reference must not."""
    return torch.autocast(_tensors(arguments)[0].device.type, enabled=False)


def _refuse_tangents(name: str, arguments: Sequence[Any]) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in _tensors(arguments)):
        raise NotImplementedError(f"fusion::{name} has no forward-mode derivative")


def _tensors(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def on_meta(tensor: Tensor, address: int | None = None) -> Tensor:
    """What a plan sees of it. A fake has no address, and its memory is taken to be aligned."""
    address = int(tensor.storage_offset()) * tensor.element_size() if address is None else address
    offset = address % _ALIGNMENT // tensor.element_size()
    length = tensor.untyped_storage().nbytes() // tensor.element_size() + offset
    return torch.empty(length, dtype=tensor.dtype, device="meta").as_strided(tensor.shape, tensor.stride(), offset)
