"""A pattern that takes the graph apart itself, for skeletons in which reshapes change what an axis means."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...index.axes import Axes, Axis
from ...index.dropout import Noise
from ...index.element import Element
from ...index.view import View


@dataclass(frozen=True)
class Root:
    """A tensor of the model that a reader is asked about."""

    element: Element
    axes: Axes  # outermost in memory first
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


@dataclass(frozen=True)
class Reading:
    """One way to compute a root.

    `rewrite(*tensors)` is traced. It gets a tensor for each of the `inputs`. It gives the root, with one dim for each
    of the `groups`, and then a tensor for each of the `others`, which are whole tensors that the model computes on the
    way. Where the model passes no gradient to an input, it must not pass one either.

    If it draws the `noise` of dropouts that lie on the way, `rewrite` gets an int64 seed as its last argument.

    `slower` is the reason why Inductor would do as well, or None. Only `fuse="auto"` heeds it.
    """

    summary: str
    inputs: Sequence[View]
    groups: Sequence[Sequence[Axis]]
    rewrite: Callable[..., Sequence[Tensor]]
    others: Sequence[View] = ()
    slower: str | None = None
    noise: Sequence[Noise] = ()


@dataclass(frozen=True)
class ReaderPattern:
    """`read(root)` gives the readings of a tensor, the best first, and a reason for each that it had to give up.

    The first reading is taken that is safe to replace, and that computes nothing else which the graph needs.
    """

    family: str
    read: Callable[[Root], Iterable[Reading | str]]
