"""Autograd's nodes for derivatives that can be differentiated again, and for those that cannot."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import torch_private as private
from .idle import metadata, only_real, with_stand_ins

Tensors = Sequence[Tensor | None]

_HELD_BYTES = 1 << 20  # of an input that is no leaf. A stand-in for it takes a call about 10 µs.
_READ = "fusion_read"  # in the metadata of a leaf's node: whether eager's derivatives read the leaf itself


class Pullback(Protocol):
    """The derivative of a call. It knows nothing of autograd.

    That of a kernel op knows the operands, the results and the outputs. Its sources are the operands and the outputs.
    An output is None, or a tensor with a result's values, which the derivative then reads in that result's place.
    """

    def __call__(
        self, known: Tensors, sources: Tensors, grads: Tensors, needed: Sequence[bool], again: bool
    ) -> tuple[Tensors, tuple[Pullback, Tensors, Tensors] | None]:
        """Gives a gradient for each of the `sources` that is `needed`, from the `grads` of the call's results.

        It reads the `known` values, and of a source only the shape and the dtype. With `again`, it also gives the
        gradients' own pullback, what that knows, and its sources. Those are these sources and then these `grads`, with
        None for each that no gradient depends on. It raises a `NotImplementedError` with the reason if there is no such
        derivative.
        """


def pulled(pullback: Pullback, known: Tensors, sources: Tensors, grads: Tensors, needed: Sequence[bool]) -> Tensors:
    """Under `create_graph`, the gradients have a history."""
    if not torch.is_grad_enabled():
        return pullback(known, sources, grads, needed, False)[0]
    with torch.no_grad():
        gradients, following = pullback(known, sources, grads, needed, True)
    return attached(gradients, *following) if following else gradients


def attached(results: Tensors, pullback: Pullback, known: Tensors, sources: Tensors) -> Tensors:
    """Gives a call's results their history."""
    found: Tensors = _FusedDerivative.apply(results, pullback, known, *sources)
    return found


class _FusedDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensors, pullback: Pullback, known: Tensors, *sources: Tensor | None) -> Tensors:
        ctx.pullback, ctx.sources = pullback, sources
        ctx.save_for_backward(*known)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        known, sources = ctx.saved_tensors, ctx.sources
        if not private.retains_graph():
            del ctx.sources
        remaining = iter(ctx.next_functions)  # one for each tensor
        edges = [(None, 0) if x is None else next(remaining) for x in sources]
        nodes = [node for node, _ in edges]
        needed = are_needed(sources, nodes)
        if torch.is_grad_enabled():
            sources = histories(sources, nodes)
        try:
            gradients = pulled(ctx.pullback, known, sources, only_real(grads), needed)
        except NotImplementedError as error:
            raise no_derivative(str(error)) from error
        return None, None, None, *with_stand_ins(gradients, needed, edges)


def are_needed(sources: Tensors, nodes: Sequence[Node | None]) -> list[bool]:
    """`needs_input_grad` does not say what `autograd.grad` was asked for.

    Asking about a leaf that it was asked for costs an exception, so one that is no parameter is taken to be needed.
    """
    return [
        node is not None and ((type(x) is Tensor and x.is_leaf) or private.will_run(node))
        for x, node in zip(sources, nodes, strict=True)
    ]


def histories(sources: Sequence[Any], nodes: Sequence[Node | None]) -> Tensors:
    """The sources, such that they lead to the nodes that they led to in the forward pass."""
    if not all(node is None or _leads_to(x, node) for x, node in zip(sources, nodes, strict=True)):
        raise RuntimeError(
            "fusion-backend: an input of a compiled graph was changed in place before a derivative with "
            "create_graph=True. Pass a clone of it."
        )
    return [x if node is None or x.requires_grad else _thawed(x, node) for x, node in zip(sources, nodes, strict=True)]


def mark_read(nodes: Iterable[Node | None]) -> None:
    """Says that eager's derivatives read these nodes' leaves themselves."""
    for node in filter(None, nodes):
        metadata(node)[_READ] = True


def _thawed(leaf: Tensor, node: Node) -> Tensor:
    """For one that was frozen since. Eager reads a linear layer's weight through a view, which keeps its history."""

    def refuse(_: Tensor) -> None:
        if leaf.requires_grad:
            raise RuntimeError(
                "fusion-backend: a parameter of a compiled graph was frozen for a derivative with create_graph=True, "
                "and is now trained through that. Eager would drop a part of its gradient. Leave its requires_grad as "
                "it is."
            )

    try:
        result = with_value(leaf.requires_grad_(), leaf)
    finally:
        leaf.requires_grad_(False)
    if _READ in metadata(node):
        result.register_hook(refuse)
    return result


class Watched:
    """An output of a graph. Its hooks outlive it."""

    def __init__(self, output: Tensor) -> None:
        self._output, self._hooks = weakref.ref(output), private.tensor_hooks(output)

    @property
    def is_observed(self) -> bool:
        output = self._output()
        return bool(self._hooks) or (output is not None and output.retains_grad)


def refuse_hooks(gradients: Tensors, outputs: Sequence[Watched]) -> None:
    """Eager's next derivative would pass through the outputs. Ours does not, and so raises if that could be seen."""

    def refuse(_: Tensor) -> None:
        if any(y.is_observed for y in outputs):
            raise RuntimeError(
                "fusion-backend: an output of a compiled graph has a hook or retains its gradient, and a higher "
                "derivative would pass it by. Apply the last function, such as a softmax, outside the compiled one."
            )

    for x in gradients:
        if outputs and x is not None and x.grad_fn:
            x.register_hook(refuse)


def _leads_to(x: Any, node: Node) -> bool:
    own = x.grad_fn
    return own is node or (own.name() == "_WithValueBackward" if own else not node.next_functions)


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Sequence[Tensor]) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def with_value(source: Tensor, value: Tensor) -> Tensor:
    """The value, with the source's history."""
    result: Tensor = _WithValue.apply(source, [value])
    return result


def history_of(x: Tensor) -> Tensor:
    """A tensor with the same history and shape, which keeps little memory alive that autograd does not."""
    if x.is_leaf or x.nbytes <= _HELD_BYTES:
        return x
    with torch.enable_grad():
        return with_value(x, x.new_empty_strided(x.shape, [0] * x.dim()))


def final(gradients: Tensors, reason: str, sources: Tensors) -> tuple[Tensor | None, ...]:
    """The gradients, with a history that raises on the way to any of the sources."""
    return tuple(_Final.apply(gradients, reason, *sources))


class _Final(torch.autograd.Function):
    """`once_differentiable` would let a gradient penalty get no gradient."""

    @staticmethod
    def forward(ctx: Any, gradients: Tensors, reason: str, *sources: Tensor | None) -> Tensors:
        ctx.reason = reason
        return tuple(x if x is None else x.detach() for x in gradients)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise no_derivative(ctx.reason)


def no_derivative(reason: str) -> RuntimeError:
    return RuntimeError(
        f"fusion-backend: this compiled graph has no second or higher derivative, since {reason}. Take the derivative "
        "inside the compiled function: with torch.func.grad, or with autograd.grad and "
        "torch._dynamo.config.trace_autograd_ops = True. Or compile only the network's layers."
    )
