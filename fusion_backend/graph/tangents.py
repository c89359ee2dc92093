"""Recognises the `vmap` over basis vectors by which `jacfwd`, `jacrev` and their users compute a Jacobian."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .. import torch_private as private
from . import sizes
from .naming import op_name

_MOST_TANGENTS = 8
_REARRANGING = {"contiguous", "expand", "getitem", "repeat", "reshape", "to", "type_as", "unsqueeze", "view"}


def tangent_count(body: Sequence[fx.Node], level: int, size: sizes.Size) -> int:
    """The size of the `vmap` with this body, if that takes a derivative along a few basis vectors. Otherwise 0."""
    size, batched = sizes.simplified(size), [x.all_input_nodes[0] for x in body if private.batches(x) == level]
    differentiates = any(private.is_functorchs_gradient(x) or private.dual_levels_entered(x) for x in body)
    is_basis = all(_diagonal_of(x) or _is_eye(x) for x in batched)
    return size if isinstance(size, int) and size <= _MOST_TANGENTS and differentiates and is_basis else 0


def basis_vector(batching: fx.Node, values: Mapping[fx.Node, Any], index: int) -> Tensor | None:
    """One of the vectors that this node hands to a `vmap`, written so that its numbers show. None if it is a user's."""
    stack = batching.all_input_nodes[0]
    if (diagonal := _diagonal_of(stack)) is None or stack not in values:
        return None
    like, (offset,) = values[stack], fx.map_arg(diagonal.args[1:], values.get)
    if offset is None or sizes.symbols(like.shape):
        return None
    shape = list(map(sizes.size_hint, like.shape[1:]))
    place, length = index + int(offset), math.prod(shape)  # type: ignore[arg-type]
    if not 0 <= place < length:  # it is the turn of another argument
        return torch.zeros(shape, dtype=like.dtype, device=like.device)
    one = torch.ones(1, dtype=like.dtype, device=like.device)
    return (F.pad(one, (place, length - 1 - place)) if length > 1 else one).view(shape)


def _diagonal_of(stack: fx.Node) -> fx.Node | None:
    """`torch.func` writes a basis as `new_zeros(...)`, `.diagonal(offset).fill_(1)` and `.view(...)`."""
    if stack.target != "view" or (zeros := stack.all_input_nodes[0]).target != "new_zeros":
        return None
    is_private = all(x.target == "size" or (private.batches(x) and x.args[1] == 0) for x in stack.users)
    if not is_private or [x.target for x in zeros.users] != ["diagonal", "view"]:
        return None
    diagonal = next(iter(zeros.users))
    is_filled = [(x.target, x.args[1:], len(x.users)) for x in diagonal.users] == [("fill_", (1,), 0)]
    return diagonal if is_filled and len(diagonal.args) == 2 else None


def _is_eye(node: fx.Node) -> bool:
    return _is_eye(node.all_input_nodes[0]) if op_name(node) in _REARRANGING else node.target is torch.eye
