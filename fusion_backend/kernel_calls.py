"""Finds the kernels of a graph while it is compiled, before any of them runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from . import torch_private as private
from .graph import sizes
from .runtime import driver
from .runtime.nvrtc import Kernel, begin_kernels, compile_kernels
from .runtime.ops import Planner
from .runtime.plan import Gpu, Launch

_MOST_ROWS = 1 << 21  # beyond which no plan chooses another kernel


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    def on_meta(self) -> Tensor:
        memory = torch.empty(self.offset + sizes.span(self.shape, self.strides), dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset)


_Planned = list[tuple[Launch, torch.device]]


class KernelCalls:
    """The calls of kernel ops in a trace, forward and backward, with the present sizes and with later ones.

    With `begins_builds`, NVRTC starts on a call's kernels at once, and so works beside Inductor.
    """

    def __init__(self, begins_builds: bool = False) -> None:
        self._begins_builds, self._calls = begins_builds, dict[tuple[Planner, str], _Planned]()
        self._shapes: set[tuple[Planner, str]] = set()

    def add(self, planner: Planner, arguments: Sequence[Any]) -> None:
        present = _examples(arguments, sizes.size_hint)
        if (key := (planner, repr(present))) in self._calls:
            return
        shapes = planner, repr(private.tree_map_only(_Layout, lambda x: (x.shape, x.dtype), present))
        try:
            planned = self._calls[key] = _launches(planner, present)
        except ValueError:
            if shapes in self._shapes:  # Inductor's passes try other strides, and give the call its own in the end
                return
            raise
        self._shapes.add(shapes)
        for values in _other_values(planner.rows(*arguments)) if planner.rows else ():
            later = _examples(arguments, functools.partial(sizes.size_with, values))
            with contextlib.suppress(ValueError):  # the op refuses sizes that the graph's guards keep from it
                planned += _launches(planner, later)
        if self._begins_builds:
            begin_kernels(_targets([(launch, device) for launch, device in planned if device.type == "cuda"]))

    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch, _ in self._planned()))

    def build(self) -> None:
        """Compiles them side by side into the cache, and then asks the driver whether it takes each launch."""
        compile_kernels(_targets(planned := self._planned()))
        for launch, device in planned:
            if device.type == "cuda":
                driver.require_launch(launch, device.index)

    def _planned(self) -> _Planned:
        return [x for planned in self._calls.values() for x in planned]


def _targets(planned: _Planned) -> list[tuple[Kernel, int]]:
    return [(launch.kernel, Gpu.for_reports(device).architecture) for launch, device in planned]


def _launches(planner: Planner, arguments: Sequence[Any]) -> _Planned:
    device = next(x.device for x in private.tree_leaves(arguments) if isinstance(x, _Layout))
    with private.unset_fake_temporarily(), private.without_dispatch_modes():
        launches = planner(Gpu.for_reports(device), *private.tree_map_only(_Layout, _Layout.on_meta, arguments))
    return [(launch, device) for launch in launches if all(launch.grid)]


def _other_values(rows: sizes.Size) -> Iterator[Mapping[sympy.Symbol, int]]:
    """Values of its symbols, with which the number of rows is about four times as large each time."""
    symbols, last = sizes.symbols([rows]), 0
    for power in range(1, _MOST_ROWS.bit_length()) if symbols else ():
        values = dict.fromkeys(symbols, 1 << power)
        if max(1, 3 * last) <= (count := sizes.size_with(values, rows)):
            last = count
            yield values
        if count >= _MOST_ROWS:
            return


def _examples(arguments: Sequence[Any], value_of: Callable[[sizes.Size], int]) -> Any:
    def example(x: Any) -> Any:
        if isinstance(x, Tensor):
            shape, strides = (tuple(map(value_of, each)) for each in (x.shape, x.stride()))
            return _Layout(shape, strides, value_of(x.storage_offset()), x.dtype, x.device)
        if isinstance(x, torch.SymInt):
            return value_of(x)
        return private.hint(x) if isinstance(x, torch.SymFloat) else x

    return private.tree_map(example, arguments)
