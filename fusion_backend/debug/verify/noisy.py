"""Follows random numbers through both passes, to find the values that depend on none.

Runs under several seeds would not do: a rare event, such as a dropped layer, may occur in none of them.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import torch_private as private
from ...expression.functions import all_arguments
from ...graph.effects import RUNNING_STATISTICS
from ...graph.trace import is_plain, storage_of


def states(generators: Sequence[torch.Generator]) -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in generators]


def written_tensors(op: private.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Those that a call may write to."""
    arguments = zip(private.schema(op).arguments, all_arguments(op, args, kwargs), strict=True)
    written = [x for declared, x in arguments if declared.is_write or declared.name in RUNNING_STATISTICS]
    return [x for x in private.tree_leaves(written) if isinstance(x, Tensor)]


class NoiseTracker(private.TorchDispatchMode):
    """Marks the memory that a call gives or writes to, if the call draws a number or reads marked memory."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self._generators = generators
        self._marked: set[Hashable] = set()
        self._escaped = False  # into a Python number or a tensor without plain memory, and from there to anywhere

    def reaches(self, x: Tensor) -> bool:
        return self._escaped or (is_plain(x) and storage_of(x) in self._marked)

    def __torch_dispatch__(
        self, op: private.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        before, kwargs = states(self._generators), kwargs or {}
        result = op(*args, **kwargs)
        read = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if any(map(self.reaches, read)) or states(self._generators) != before:
            for x in private.tree_leaves((result, written_tensors(op, args, kwargs))):
                if isinstance(x, Tensor) and is_plain(x):
                    self._marked.add(storage_of(x))
                elif x is not None:
                    self._escaped = True
        return result
