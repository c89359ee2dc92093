"""Gives a replay's results memory of their own, in one launch, or that of the caller's tensor which they view."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.sizes import span
from ..graph.trace import storage_of
from ..runtime import snapshot
from ..torch_private import negated_view


class _View(NamedTuple):
    """A tensor's place in memory, counted from the first element of another."""

    like: Tensor
    bytes_after: int

    @staticmethod
    def between(base: Tensor, y: Tensor) -> "_View":
        return _View(y.detach(), y.data_ptr() - base.data_ptr())

    def of(self, base: Tensor) -> Tensor:
        y, first = self.like, int(base.storage_offset()) * base.itemsize + self.bytes_after
        if y.dtype != base.dtype:  # with no elements, any dtype fits. Unlike `set_`, a view shares the version.
            base = base.as_strided([0], [1], 0).view(y.dtype)
        view = base.detach().as_strided(y.shape, y.stride(), first // y.itemsize)
        view = view.conj() if y.is_conj() else view
        return negated_view(view) if y.is_neg() else view


class Results:
    """Make it during the capture. Results that share memory, such as a returned and a kept state, still do."""

    def __init__(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        given = {_memory(x): i for i, x in enumerate(inputs) if x.numel()}
        groups = defaultdict[Hashable, list[int]](list)
        self._of_inputs: dict[int, tuple[int, _View]] = {}
        self._constants: dict[int, Tensor] = {}
        for i, y in enumerate(outputs):
            if y.numel() and (at := given.get(_memory(y))) is not None:
                self._of_inputs[i] = at, _View.between(inputs[at], y)
            elif y.is_cpu:
                self._constants[i] = y
            else:
                groups[storage_of(y) if y.numel() else i].append(i)
        self._sources: list[Tensor] = []
        self._of_copies: dict[int, tuple[int, _View | None]] = {}
        for at, places in enumerate(groups.values()):
            group = [outputs[i].detach() for i in places]
            source = _around(group) if group[1:] else group[0]
            self._sources.append(snapshot.without_gaps(source))
            self._of_copies |= {i: (at, _View.between(source, outputs[i]) if group[1:] else None) for i in places}
        self._are_the_sources = len(self._sources) == len(outputs)

    def after_replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        copies: list[Tensor] = snapshot.forward_op(self._sources, 0) if self._sources else []
        if self._are_the_sources:
            return copies
        found = {i: view.of(copies[at]) if view else copies[at] for i, (at, view) in self._of_copies.items()}
        found |= {i: view.of(inputs[at]) for i, (at, view) in self._of_inputs.items()}
        found |= {i: y.clone() for i, y in self._constants.items()}
        return [found[i] for i in range(len(found))]


def _memory(x: Tensor) -> Hashable:
    """A number on the CPU may lie anywhere at a later call, and so shares nothing with its neighbours."""
    return x.data_ptr() if x.is_cpu else storage_of(x)


def _around(views: Sequence[Tensor]) -> Tensor:
    """All the bytes from their first element to their last, from a place at which each dtype may start."""
    first = min(int(y.storage_offset()) * y.itemsize for y in views)
    first -= first % max(y.itemsize for y in views)
    end = max((int(y.storage_offset()) + span(y.shape, y.stride())) * y.itemsize for y in views)
    return views[0].new_empty(0, dtype=torch.uint8).set_(views[0].untyped_storage(), first, [end - first], [1])
