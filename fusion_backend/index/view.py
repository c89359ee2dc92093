"""A part of one of the model's tensors, with one dim for each group of axes that a pattern names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ..graph import sizes
from ..graph.sizes import Size
from . import layout
from .axes import Axis, Index, atoms
from .terms import Holder, Term


class _Run(NamedTuple):
    """Neighbouring axes of a group that step through one of the term's axes as one. Through none, it is broadcast."""

    along: int | None
    stride: Size
    size: Size


@dataclass(frozen=True)
class View:
    """Two are equal if they have the same values in the same places. `Element.view` makes one."""

    term: Term = field(repr=False)
    _offsets: tuple[Size, ...] = field(compare=False)
    _dims: tuple[tuple[_Run, ...], ...] = field(compare=False)
    _key: str

    @staticmethod
    def of(term: Term, index: Sequence[Index], groups: Sequence[Sequence[Axis]]) -> View | None:
        places = {axis: (i, stride) for i, x in enumerate(index) for axis, stride in x.strides.items()}
        if not places.keys() <= set(atoms(*groups)):
            return None
        dims = []
        for group in groups:
            runs: list[_Run] = []
            for axis in atoms(group):
                along, stride = places.get(axis, (None, 0))
                run = _Run(along, stride, axis.size)
                if runs and runs[-1].along == run.along and sizes.equal(runs[-1].stride, run.stride * run.size):
                    run = run._replace(size=sizes.simplified(runs.pop().size * run.size))
                runs.append(run)
            dims.append(tuple(runs) if any(run.along is not None for run in runs) else ())
        offsets = tuple(x.offset for x in index)
        return View(term, offsets, tuple(dims), repr((offsets, dims)))

    @property
    def stored(self) -> bool:
        """Whether the model has the tensor. What is inside a call has none, such as a product before its bias."""
        return bool(self.term.holders or self.term.repeaters)

    @property
    def holder(self) -> Holder:
        return (self.term.holders or self.term.repeaters)[0]

    @property
    def shape(self) -> tuple[Size, ...]:
        """A group that the values do not depend on has size 1."""
        return tuple(sizes.simplified(math.prod(run.size for run in runs)) for runs in self._dims)

    @property
    def dtype(self) -> torch.dtype:
        return self.holder.meta.dtype if self.stored else self.term.dtype

    @property
    def requires_grad(self) -> bool:
        return self.stored and self.holder.meta.requires_grad

    @property
    def is_whole(self) -> bool:
        return sizes.equal(math.prod(self.shape), math.prod(self.term.sizes))

    @property
    def lengths(self) -> list[Size]:
        """All sizes that `take` and `restore` use."""
        return [*self.term.sizes, *(x for runs in self._dims for run in runs for x in (run.size, run.stride))]

    def places(self) -> numpy.ndarray:
        """The number of each value among the term's, counted through its axes, with the sizes of the present call."""
        hint = sizes.size_hint
        units = [hint(math.prod(self.term.sizes[i + 1 :])) for i in range(len(self.term.sizes))]
        found = numpy.array(sum(hint(offset) * unit for offset, unit in zip(self._offsets, units, strict=True)))
        for run in (run for runs in self._dims for run in runs):
            step = 0 if run.along is None else hint(run.stride) * units[run.along]
            found = numpy.add.outer(found, step * numpy.arange(hint(run.size)))
        return found.reshape([*map(hint, self.shape)])

    def take(self, tensor: Tensor) -> Tensor:
        """Makes this view of its holder's tensor. It copies only where a group's axes do not merge."""
        groups, index = self._fresh_axes()
        labels: list[Axis | None] = []
        for dim in range(-len(self.holder.meta.shape), 0):
            if dim in self.holder.dims:
                x = index[self.holder.dims.index(dim)]
                tensor = _picked(tensor, len(labels), x)
                labels += x.strides
            elif dim in sizes.real_dims(self.holder.meta.shape):
                tensor = tensor.select(len(labels), 0)
            else:
                labels.append(None)
        return layout.merge(tensor, labels, groups, {axis: axis.size for group in groups for axis in group})

    def restore(self, tensor: Tensor, holder: Holder) -> Tensor:
        """Undoes `take` for a whole view, and gives the shape of any holder."""
        groups, index = self._fresh_axes()
        by_dim = dict(zip(holder.dims, index, strict=True))
        wanted = [axis for dim in sorted(by_dim) for axis in by_dim[dim].strides]
        tensor = layout.split(tensor, groups, {axis: axis.size for axis in wanted})
        tensor = layout.align(tensor, atoms(*groups), wanted)
        return tensor if sizes.all_equal(tensor.shape, holder.meta.shape) else tensor.reshape(holder.meta.shape)

    def _fresh_axes(self) -> tuple[list[list[Axis]], list[Index]]:
        """One for each run: by group, and as an index into the term."""
        groups = [[Axis(run.size) for run in runs] for runs in self._dims]
        pairs = [pair for both in zip(groups, self._dims, strict=True) for pair in zip(*both, strict=True)]
        return groups, [
            Index(offset, tuple((axis, run.stride) for axis, run in pairs if run.along == i))
            for i, offset in enumerate(self._offsets)
        ]


def _picked(tensor: Tensor, dim: int, index: Index) -> Tensor:
    """The tensor with a dim for each of the index's axes in the place of `dim`. `Index.is_view_of` has to hold."""
    offset, steps = index.offset, list(index.strides.items())
    if not steps:
        return tensor.select(dim, offset)
    for axis, stride in steps[:-1]:
        if spare := sizes.simplified(tensor.shape[dim] - axis.size * stride):
            tensor = tensor.narrow(dim, min(offset, spare), axis.size * stride)
            offset -= min(offset, spare)
        tensor, dim = tensor.unflatten(dim, (axis.size, stride)), dim + 1
    axis, stride = steps[-1]
    if sizes.equal(axis.size, tensor.shape[dim]):
        return tensor
    return torch.ops.aten.slice(tensor, dim, offset, offset + (axis.size - 1) * stride + 1, stride)
