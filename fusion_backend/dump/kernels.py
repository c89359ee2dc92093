"""Finds the kernels of a graph while it is compiled, although they are only built when they first run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..compiler import sizes
from ..runtime.cache import digest
from ..runtime.nvrtc import whole_source
from ..runtime.ops import Planner
from ..runtime.plan import Gpu


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    def on_meta(self) -> Tensor:
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(self.offset + span, dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset)


class KernelCalls:
    """The calls of kernel ops in a trace, forward and backward, with the sizes of the present call."""

    def __init__(self) -> None:
        self._calls: dict[tuple[Planner, str], Sequence[Any]] = {}

    def add(self, planner: Planner, arguments: Sequence[Any]) -> None:
        arguments = private.tree_map(_example, arguments)
        self._calls[planner, repr(arguments)] = arguments

    def sources(self) -> dict[str, str]:
        """By file name."""
        found = {}
        with private.unset_fake_temporarily():
            for (planner, _), arguments in self._calls.items():
                gpu = Gpu.for_reports(next(x.device for x in private.tree_leaves(arguments) if isinstance(x, _Layout)))
                for launch in planner(gpu, *private.tree_map_only(_Layout, _Layout.on_meta, arguments)):
                    if all(launch.grid):
                        source = whole_source(launch.kernel)
                        found[f"{Path(launch.kernel.source).stem}-{digest([source])[:8]}.cu"] = source
        return found


def _example(x: Any) -> Any:
    if isinstance(x, Tensor):
        shape, strides = (tuple(map(sizes.size_hint, each)) for each in (x.shape, x.stride()))
        return _Layout(shape, strides, sizes.size_hint(x.storage_offset()), x.dtype, x.device)
    return x.node.hint if isinstance(x, torch.SymInt | torch.SymFloat) else x
