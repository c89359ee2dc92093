"""Finds the kernels of a graph while it is compiled, before any of them runs."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import torch_private as private
from .graph import sizes
from .runtime import driver
from .runtime.nvrtc import Kernel, compile_kernel
from .runtime.ops import Planner
from .runtime.plan import Gpu, Launch

_BUILDERS = 8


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

    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch, _ in self._planned()))

    def build(self) -> None:
        """Compiles them side by side into the cache, and then asks the driver whether it takes each launch."""
        planned = self._planned()
        targets = dict.fromkeys((launch.kernel, Gpu.for_reports(device).architecture) for launch, device in planned)
        with ThreadPoolExecutor(min(_BUILDERS, len(os.sched_getaffinity(0)))) as pool:
            for future in [pool.submit(compile_kernel, *target) for target in targets]:
                future.result()
        for launch, device in planned:
            if device.type == "cuda":
                driver.require_launch(launch, device.index)

    def _planned(self) -> list[tuple[Launch, torch.device]]:
        found = []
        with private.unset_fake_temporarily():
            for (planner, _), arguments in self._calls.items():
                device = next(x.device for x in private.tree_leaves(arguments) if isinstance(x, _Layout))
                launches = planner(Gpu.for_reports(device), *private.tree_map_only(_Layout, _Layout.on_meta, arguments))
                found += [(launch, device) for launch in launches if all(launch.grid)]
        return found


def _example(x: Any) -> Any:
    if isinstance(x, Tensor):
        shape, strides = (tuple(map(sizes.size_hint, each)) for each in (x.shape, x.stride()))
        return _Layout(shape, strides, sizes.size_hint(x.storage_offset()), x.dtype, x.device)
    return private.hint(x) if isinstance(x, torch.SymInt | torch.SymFloat) else x
