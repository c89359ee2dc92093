"""Has a graph from AOTAutograd say what to do if its gradients are differentiated.

Its own error gives no cure. And it gives none at all, but a wrong result, where it saved nothing that has a history.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..graph.gradient_flow import ends_behind, tracked_inputs
from .pullback import final, no_derivative

_Call = Callable[..., Any]

_REASON = "it is not fused whole, and so goes through AOTAutograd. fusion_backend.explain says what is not fused"


def first_order_only(compiler: private.Compiler) -> private.Compiler:
    def compile(module: fx.GraphModule, inputs: Sequence[Any]) -> _Call:
        is_new = torch.is_grad_enabled() and bool(tracked_inputs(module.graph))
        compiled = compiler(module, inputs)

        def call(*inputs: Any) -> Any:
            nonlocal is_new
            outputs = compiled(*inputs)
            if is_new:
                is_new = False
                _wrap_backward([y for y in private.tree_leaves(outputs) if isinstance(y, Tensor)])
            return outputs

        return call if is_new else compiled

    return compile


def _wrap_backward(outputs: Sequence[Tensor]) -> None:
    nodes = (x.grad_fn for y in outputs for x in (y, private.base(y)))
    if node := next((x for x in nodes if type(x).__name__ == "CompiledFunctionBackward"), None):
        private.wrap_backward(node, _explaining)


def _explaining(backward: _Call) -> _Call:
    def explaining(ctx: Any, *grads: Any) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *grads)
        try:
            gradients = backward(ctx, *private.tree_map_only(Tensor, Tensor.detach, grads))
        except RuntimeError as error:
            if "donated buffers" in str(error):
                raise no_derivative(_REASON) from error
            raise
        leaves = [getattr(node, "variable", None) for node in ends_behind([ctx])]
        return final(gradients, _REASON, [*gradients, *private.tree_leaves(grads), *leaves])

    return backward if backward.__code__ is explaining.__code__ else explaining
