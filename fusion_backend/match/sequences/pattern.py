"""A pattern of whole ATen calls, each on the result of the one before, and what it is told about one such sequence."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

POINTWISE = "pointwise"


@dataclass(frozen=True)
class Call:
    """One of the model's calls. The tensor that the sequence hands on is its first argument, and is left out.

    The name "pointwise" stands for any pointwise code, casts and copies included. It has no `op`, and its
    arguments are `expression`, of `x` and then `a0`, `a1`, ..., and `operands`, which broadcast to it.
    """

    name: str  # the op's, such as "batch_norm"
    op: Any
    arguments: Mapping[str, Any]  # by the names and in the order of the op's schema, with the defaults
    result: Tensor  # only its shape, strides, dtype, device and `requires_grad` may be read
    shared: bool = False  # whether the result has users beside the next call, so that the rewrite has to give it too


@dataclass(frozen=True)
class CallSequence:
    calls: Sequence[Call]
    any_layout: bool  # whether the result's users can do without a copy, if its strides are not the model's
    read_as: torch.dtype  # what they all cast it to, as under autocast, or else its own. It may be given in that.
    stored: bool  # whether Inductor has to write the result to memory too, and cannot fold it into its users
    input: Tensor  # the first call's first argument; like `Call.result`, it has no values
    input_stored: bool  # whether Inductor has that in memory too, and would not fold its code into the sequence
    operands_stored: bool  # the same for all pointwise operands that are not broadcast


@dataclass(frozen=True)
class SequencePattern:
    """A fusion of a call in `first` with calls in `following`, in any order and with pointwise code between.

    It has at least two calls, and at least one in `following`, which may be the first, and may be "pointwise". A first
    call in `led` may have one pointwise call before it. A call in `sharing` is taken even if its first argument has
    other users. A first call is passed over in silence unless `starts(call)` holds. With `alone`, it is enough by
    itself.

    `check(sequence)` gives the reason why it cannot be fused, or None. It is then asked about a shorter one.

    `slower(sequence)` gives the reason why Inductor would do as well, or None. Only `fuse="auto"` asks, and then
    takes the longest part for which there is none.

    `rewrite(sequence, x)` is traced. It gets the first call's first argument and any other tensors in any layout, and
    gives the last call's result, or a list of the shared results and then that one. It has to make the calls' writes
    too, such as those to running statistics.
    """

    family: str
    first: Collection[str]
    following: Collection[str]
    check: Callable[[CallSequence], str | None]
    rewrite: Callable[[CallSequence, Tensor], Tensor | Sequence[Tensor]]
    slower: Callable[[CallSequence], str | None] = lambda sequence: None
    led: Collection[str] = ()
    sharing: Collection[str] = ()
    starts: Callable[[Call], bool] = lambda call: True
    alone: bool = False
