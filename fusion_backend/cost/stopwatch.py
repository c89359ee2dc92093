"""Times calls on the user's GPU, and measures its rates. Nothing here changes a setting or the random state."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..graph.sizes import span
from ..graph.trace import TensorMeta
from ..runtime.cache import cached
from ..runtime.plan import Gpu
from .cards import Card, Rates, published
from .estimate import LAUNCH_CYCLES

# Short trials leave some untouched where another process shares the GPU.
_TRIALS, _MOST_REPEATS, _TRIAL_MICROSECONDS = 12, 8, 60
_CYCLES_PER_SECOND = 3e9  # at most
_EVENT_SECONDS, _LONGEST_WAIT_SECONDS = 1e-5, 0.05
_COPIED_BYTES = 256 << 20  # more than any L2 cache holds
_HALF_SIDE, _FLOAT32_SIDE = 4096, 2048


@functools.cache
def measured(device: torch.device, tf32: bool) -> Card:
    """Once for each kind of card. While `tf32` is allowed, float32's rate cannot be measured, and is not needed."""
    listed = published(Gpu.of(device.index))

    def measure(path: Path) -> None:
        with _really(device):
            path.write_text(json.dumps(_rates(device, listed.rates.float32 if tf32 else None)))

    ingredients = [torch.cuda.get_device_name(device), repr((listed, tf32))]
    try:
        return Card(listed.gpu, Rates(*json.loads(cached("rates.json", ingredients, measure).content)))
    except torch.OutOfMemoryError:
        return listed


def _rates(device: torch.device, float32: float | None) -> Rates:
    memory = torch.empty(_COPIED_BYTES, dtype=torch.uint8, device=device)

    def teraflops(dtype: torch.dtype, side: int) -> float:
        left, right, result = (
            memory.view(dtype)[: 3 * side**2].uniform_(generator=_generator(device)).view(3, side, side)
        )
        return 2e-6 * side**3 / _microseconds(lambda: torch.mm(left, right, out=result), 1)

    half, float32 = teraflops(torch.bfloat16, _HALF_SIDE), float32 or teraflops(torch.float32, _FLOAT32_SIDE)
    gigabytes = 2e-3 * _COPIED_BYTES / _microseconds(memory.view(torch.float32).neg_, 1)
    gigahertz = 1e3 / _microseconds(lambda: private.spin(10**6), 1)
    return Rates(float32, half / 2, half, gigabytes, gigahertz)  # TF32 has half the rate on all cards


def call_microseconds(node: fx.Node, launches: int, expected: float, card: Card, device: torch.device) -> float:
    """The time of the node's kernels on random tensors, without the gaps between its launches."""
    with _really(device):
        generator, repeats = _generator(device), max(1, min(_MOST_REPEATS, int(_TRIAL_MICROSECONDS / expected)))

        def example(x: fx.Node) -> Tensor:
            return random_like(TensorMeta.of(x.meta["val"]), generator, x.meta["val"].storage_offset())

        args, kwargs = fx.map_arg((node.args, node.kwargs), functools.cache(example))
        whole = _microseconds(lambda: node.target(*args, **kwargs), repeats)  # type: ignore[operator]
        nothing, launch = torch.empty(1, device=device).zero_, card.rates.spending(LAUNCH_CYCLES)
        first, later = (_microseconds(nothing, n) - launch for n in (repeats, _MOST_REPEATS))
    return max(whole - first - (launches - 1) * later, launches * launch)


def gpu_microseconds(step: Callable[[], object], device: torch.device) -> float:
    """The time of its kernels and the gaps between them, which leaves out the host."""
    with torch.cuda.device(device):
        return _microseconds(step, 1)


def random_like(meta: TensorMeta, generator: torch.Generator, offset: int = 0) -> Tensor:
    """Small numbers, or zeros if it has integers."""
    memory = torch.zeros(offset + span(meta.shape, meta.strides), dtype=meta.dtype, device=meta.device)
    if meta.dtype.is_floating_point:
        memory.uniform_(0, 0.1, generator=generator)
    return memory.as_strided(meta.shape, meta.strides, offset)


def _microseconds(call: Callable[[], object], repeats: int) -> float:
    """The least of some trials. The GPU spins while the calls are queued, so that it never waits for the host.

    A CUDA graph would do the same, but its capture makes some calls of other threads fail.
    """
    call()
    began = time.perf_counter()
    call()
    queuing = _TRIALS * (repeats + 1) * (time.perf_counter() - began + _EVENT_SECONDS)
    private.spin(int(_CYCLES_PER_SECOND * min(queuing, _LONGEST_WAIT_SECONDS)))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TRIALS + 1)]
    events[0].record()
    for event in events[1:]:
        for _ in range(repeats):
            call()
        event.record()
    events[-1].synchronize()
    return float(min(1e3 * start.elapsed_time(end) / repeats for start, end in pairwise(events)))


def _generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(0)


@contextlib.contextmanager
def _really(device: torch.device) -> Iterator[None]:
    """Has calls run as they are written, whatever modes the model is being compiled in."""
    with (
        private.unset_fake_temporarily(),
        private.without_dispatch_modes(),
        torch.cuda.device(device),
        torch.no_grad(),
        torch.autocast("cuda", enabled=False),
    ):
        yield
