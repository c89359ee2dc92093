"""Axes, and the arithmetic that carries them through reshapes and slices. None of it adds a guard."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..graph import sizes
from ..graph.sizes import Size, size_hint


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop over `size` values. Where a reshape cuts it in two, it stands for both parts from then on."""

    size: Size
    parts: list[Axis] = field(default_factory=list)  # the outer and the inner one


Axes = tuple[Axis, ...]


def atoms(*groups: Iterable[Axis]) -> Axes:
    """The uncut axes that these consist of, outermost first. Compare axes only as atoms."""
    return tuple(atom for axes in groups for axis in axes for atom in (atoms(axis.parts) if axis.parts else [axis]))


def extent(axes: Iterable[Axis]) -> Size:
    return sizes.simplified(math.prod(axis.size for axis in axes))


class Index(NamedTuple):
    """A place along one dim: the offset, plus each axis's counter times its stride."""

    offset: Size
    steps: tuple[tuple[Axis, Size], ...]

    @staticmethod
    def over(axes: Sequence[Axis], stride: Size = 1) -> Index:
        """Counts through the axes, the last one fastest."""
        return Index(0, tuple((axis, stride * extent(axes[i + 1 :])) for i, axis in enumerate(axes)))

    @property
    def strides(self) -> dict[Axis, Size]:
        """By atom, the largest first."""
        steps = [step for axis, stride in self.steps for step in Index.over(atoms([axis]), stride).steps]
        return dict(sorted(steps, key=lambda step: -size_hint(step[1])))

    def scaled(self, factor: Size, offset: Size = 0) -> Index:
        return Index(self.offset * factor + offset, tuple((axis, stride * factor) for axis, stride in self.steps))

    def covers(self, size: Size) -> bool:
        """Whether it visits every place of a dim of this size."""
        return sizes.equal(extent(self.strides), size)

    def is_view_of(self, size: Size) -> bool:
        """Whether `narrow`, `unflatten` and a step can pick these places from a dim of this size."""
        steps, offset = list(self.strides.items()), self.offset
        for axis, stride in steps[:-1]:
            spare = sizes.simplified(size - axis.size * stride)
            if not isinstance(spare, int) or not isinstance(offset, int) or spare < 0:
                return False
            offset, size = offset - min(offset, spare), stride
        return isinstance(offset, int) and all(
            sizes.at_most(offset + (axis.size - 1) * stride + 1, size) for axis, stride in steps[-1:]
        )


def unreshaped(index: Sequence[Index], shape: Sequence[Size], original: Sequence[Size]) -> list[Index] | None:
    """The same places in the tensor that was reshaped, or None if they lie at no fixed strides there."""
    flat = [x.scaled(math.prod(shape[i + 1 :])) for i, x in enumerate(index)]
    offset, pending = sum(x.offset for x in flat), [step for x in flat for step in x.strides.items()]
    found = []
    for i, size in enumerate(original):
        unit, steps, inner = math.prod(original[i + 1 :]), list[tuple[Axis, Size]](), []
        for axis, stride in pending:
            run = sizes.quotient(unit, stride)
            outer = None if run is None or sizes.equal(run, 1) else sizes.quotient(axis.size, run)
            if run is not None and outer is not None and not sizes.equal(outer, 1):
                axis.parts.extend([Axis(outer), Axis(run)])
                steps.append((axis.parts[0], 1))
                inner.append((axis.parts[1], stride))
            elif (step := sizes.quotient(stride, unit)) is not None:
                steps.append((axis, step))
            else:
                inner.append((axis, stride))
        start = size_hint(offset) // size_hint(unit)
        if not sizes.at_most(start + sum((axis.size - 1) * step for axis, step in steps) + 1, size):
            return None
        found.append(Index(start, tuple(steps)))
        offset, pending = offset - start * unit, inner
    return found if sizes.equal(offset, 0) else None
