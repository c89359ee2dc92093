"""Active dropout, whose noise a kernel may draw for itself from a seed.

Its term is `drop(x, noise, p)`. The noise has no tensor, so only the one match that takes the call can compute it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..expression.functions import all_arguments
from ..graph import sizes
from ..graph.trace import TensorMeta, Trace
from .terms import Indexed, Terms
from .view import View
from .vocabulary import Call, apply_function, rule

aten = torch.ops.aten

ATTENTION = aten.scaled_dot_product_attention.default
_PROBABILITY = {aten.dropout.default: 1, aten.dropout_.default: 1, ATTENTION: 4}  # its place among the arguments


class Noise(NamedTuple):
    """Some of a dropout's noise. `draw(seed, shape)` gives in PyTorch what the kernel draws for that view."""

    view: View
    draw: Callable[[Tensor, Sequence[int]], Tensor]
    seeds: tuple[int, ...] = ()  # the shape of the seed. An ensemble has one for each network.


def probability(node: fx.Node) -> float | None:
    """That of a dropout which keeps some elements and drops others."""
    op: Any = node.target
    p = all_arguments(op, node.args, node.kwargs)[_PROBABILITY[op]] if op in _PROBABILITY else None
    return p if isinstance(p, float) and 0 < p < 1 else None


def allow_out_of_place(trace: Trace) -> None:
    for node in trace.graph.find_nodes(op="call_function", target=aten.dropout_.default):
        with private.faking(trace.mode):
            dense = TensorMeta.of(torch.empty_like(trace.meta[node].fake()))
        if probability(node) and dense.laid_out_like(trace.meta[node]):
            trace.twins[node] = aten.dropout.default


def free_draws(trace: Trace) -> None:
    """Lets dropout be moved, replaced and removed, as Inductor does. Its numbers are then no longer eager's."""
    trace.pure.update(
        node
        for node in trace.graph.nodes
        if node.target is not aten.dropout_.default and "example_value" not in node.meta and probability(node)
    )


def dropped(terms: Terms, x: Indexed, shape: dict[Any, sizes.Size], p: float, dtype: torch.dtype) -> Indexed:
    """`shape` has the label and the size of each of the tensor's dims."""
    real = {label: size for label, size in shape.items() if not sizes.equal(size, 1)}
    noise = terms.make("noise", (), list(real.values()), torch.float32, terms.node)
    return apply_function(terms, dtype, "drop", x, Indexed(noise, tuple(real)), p)


@rule("dropout")
def _dropout(terms: Terms, call: Call) -> Indexed | None:
    x, p, _ = call.arguments
    shape = dict(enumerate(call.result.shape, -call.rank))
    return dropped(terms, x.indexed, shape, p, call.result.dtype) if isinstance(p, float) and 0 < p < 1 else None


def draw_seed(device: torch.device, shape: tuple[int, ...] = ()) -> Tensor:
    return torch.randint(1 << 62, shape, device=device)
