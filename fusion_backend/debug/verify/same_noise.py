"""Has the model's own dropout drop the elements that a replacement does, so that the two can be compared."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...expression.functions import FUNCTIONS, all_arguments
from ...graph import sizes
from ...index.dropout import ATTENTION, Noise, draw_seed
from ...pipeline import Outcome
from .runnable import copied


def with_noise(original: fx.GraphModule, noises: Sequence[Noise], device: torch.device) -> fx.GraphModule:
    """`original` is an excerpt. Like the replacement, it then draws one seed and nothing else."""
    graph = original.graph
    by_origin = {node.meta.get("origin"): node for node in graph.nodes}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        seed = graph.call_function(draw_seed, (device, *(noise.seeds for noise in noises[:1])))
    for noise in noises:
        _give(by_origin[noise.view.term.node], noise, seed)
    return fx.GraphModule({}, graph)


def with_fused_noise(outcome: Outcome) -> fx.Graph:
    """A copy of the whole unfused graph, in which each dropout that a replacement takes draws a seed as that does."""
    if outcome.findings is None:
        return copied(outcome.captured)
    copies: dict[Any, fx.Node] = {}
    graph = copied(outcome.findings.trace.graph, copies)
    taken = {x.view.term.node: (x, match.device) for match in outcome.findings.applied for x in match.noise}
    for node, (noise, device) in taken.items():
        with graph.inserting_before(copies[node]):
            _give(copies[node], noise, graph.call_function(draw_seed, (device, noise.seeds)))
    return graph


def _give(node: Any, noise: Noise, seed: fx.Node) -> None:
    node.args, node.kwargs = (seed, *all_arguments(node.target, node.args, node.kwargs)), {}
    node.target = _given(noise, _attention if node.target is ATTENTION else _dropout)


def _given(noise: Noise, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The sizes are those of the call being compiled."""
    places, draw, count = noise.view.places(), noise.draw, sizes.size_hint(math.prod(noise.view.term.sizes))

    def call(seed: Tensor, *arguments: Any) -> Tensor:
        index = torch.from_numpy(places).to(seed.device)
        return function(torch.ones(count, device=seed.device).put_(index, draw(seed, index.shape)), *arguments)

    return call


def _dropout(noise: Tensor, x: Tensor, p: float, training: bool = True) -> Tensor:
    return FUNCTIONS["drop"].eager(x, noise.view(x.shape), p)


def _attention(noise: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, *more: Any) -> Tensor:
    """With an identity matrix for its values, attention gives its weights."""
    causal, scale, grouped = more
    identity = torch.eye(k.shape[-2], dtype=v.dtype, device=v.device).expand(*v.shape[:-1], -1)
    weights = ATTENTION(q, k, identity, mask, 0.0, causal, scale=scale, enable_gqa=grouped)
    return _dropout(noise, weights, p) @ (v.repeat_interleave(q.shape[-3] // v.shape[-3], -3) if grouped else v)
