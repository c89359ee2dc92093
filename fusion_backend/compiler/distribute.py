"""Moves pointwise calls in front of a `cat`, so that each piece's part can join the code that computes the piece."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .. import torch_private as private
from .effects import has_effect
from .expand import inherit_meta
from .program import Program, TensorFacts

aten = torch.ops.aten

_JOINS = (aten.cat.default, aten.concat.default, aten.concatenate.default, aten.hstack.default)


def distribute(program: Program) -> None:
    """`f(cat([a, b]))` becomes `cat([f(a), f(b)])`, where `f` has no other operands than numbers."""
    joins: set[fx.Node] = set()  # whose pieces cannot have changed since
    for node in list(program.graph.nodes):
        tensors = [x for x in node.all_input_nodes if x not in program.literals]
        if has_effect(node) and node not in program.pure:
            joins.clear()
        elif node.target in _JOINS:
            joins.add(node)
        elif len(tensors) == 1 and tensors[0] in joins and _commutes(program, node, tensors[0]):
            joins.add(_swap(program, node, tensors[0]))


def _pieces(join: fx.Node) -> Sequence[fx.Node]:
    return join.args[0]  # type: ignore[return-value]


def _commutes(program: Program, node: fx.Node, join: fx.Node) -> bool:
    if not isinstance(node.target, private.OpOverload) or torch.Tag.pointwise not in node.target.tags:
        return False
    result, whole = program.tensor(node), program.tensor(join)
    if result is None or whole is None or len(join.users) > 1 or not result.laid_out_like(whole):
        return False
    # With more dims, the pieces' strides would decide whether the result is channels-last.
    return len(whole.shape) < 4 and all(program.facts[x].dtype == whole.dtype for x in _pieces(join))


def _swap(program: Program, node: fx.Node, join: fx.Node) -> fx.Node:
    """Turns `node` into the join."""

    def applied(piece: fx.Node) -> fx.Node:
        call: Any = fx.map_arg((node.args, node.kwargs), lambda x: piece if x is join else x)
        with program.graph.inserting_before(node):
            new = program.graph.call_function(node.target, *call)  # type: ignore[arg-type]
        inherit_meta(node, new)
        facts = program.facts[piece]
        with private.faking(program.mode), torch.set_grad_enabled(node not in program.without_grad):
            program.facts[new] = TensorFacts.of(facts.stand_in().requires_grad_(facts.requires_grad).neg())
        program.autocast[new], program.origins[new] = program.autocast[node], program.origins[node]
        if node in program.without_grad:
            program.without_grad.add(new)
        return new

    pieces = [applied(piece) for piece in _pieces(join)]
    node.target, node.args, node.kwargs = join.target, (pieces, *join.args[1:]), join.kwargs
    program.graph.erase_node(join)
    return node
