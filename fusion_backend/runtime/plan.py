"""Launch plans, and their encoding for the C++ launcher. cuda_kernels/launcher/launcher.cpp has the format."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.trace import storage_of
from ..torch_private import tree_leaves
from .nvrtc import Kernel

Argument = Tensor | int | float | None


@dataclass(frozen=True)
class Gpu:
    """What a plan may know about the device."""

    architecture: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    slow_tensor_cores: bool = False  # whether they are no faster in TF32 than the plain cores in float32
    gigabytes: float = field(default=0.0, compare=False)  # a second, that its memory is built for, if it is a real one
    cache_bytes: int = field(default=0, compare=False)  # of its L2

    @staticmethod
    def of(device: int) -> Gpu:
        """Matching comes before the check of the device. So without an NVIDIA GPU, as on ROCm, this is an H100."""
        if assumed := _assumed.get():
            return assumed
        if torch.version.cuda is None or not torch.cuda.is_available():
            return _H100
        card: Any = torch.cuda.get_device_properties(device)
        sizes = card.multi_processor_count, card.shared_memory_per_block_optin
        gigabytes = 2e-6 * card.memory_clock_rate * card.memory_bus_width / 8  # from kHz, with two transfers a cycle
        return Gpu(10 * card.major + card.minor, *sizes, "GeForce" in card.name, gigabytes, card.L2_cache_size)

    @staticmethod
    def for_reports(device: torch.device) -> Gpu:
        """Off CUDA, reports and dumps describe an H100."""
        return Gpu.of(device.index or 0) if device.type == "cuda" else _assumed.get() or _H100

    @contextlib.contextmanager
    def assumed(self) -> Iterator[None]:
        """Has `explain` take every device for this GPU. Nothing may be compiled meanwhile."""
        token = _assumed.set(self)
        try:
            yield
        finally:
            _assumed.reset(token)

    @staticmethod
    def is_assumed() -> bool:
        return _assumed.get() is not None

    @staticmethod
    def allows_tf32(fp32_precision: str) -> bool:
        """Whether cuBLAS or cuDNN may use TF32 with this setting of PyTorch's. NVIDIA's variable overrules it."""
        return fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


_H100 = Gpu(90, 132, 227 << 10, cache_bytes=50 << 20)
_assumed: ContextVar[Gpu | None] = ContextVar("assumed", default=None)


class Work(NamedTuple):
    """What a launch asks of its busiest multiprocessor, for estimates. Moving each of its tensors once is implied."""

    cycles: float = 0.0
    tf32_products: float = 0.0  # of two numbers, on the tensor cores
    half_products: float = 0.0


@dataclass(frozen=True)
class Launch:
    """One kernel launch. An empty grid launches nothing.

    Each argument fills 8 bytes: an int is a `long long`, a float a `double`, None a null pointer, and a
    tensor its address. Pass a struct as its fields. A tensor is one of the op's inputs or outputs, or a
    view of one. Any other, made on the meta device, is scratch memory that lasts for the call.
    """

    kernel: Kernel
    grid: tuple[int, ...]
    threads: int
    arguments: Sequence[Argument]
    shared_bytes: int = 0
    work: Work = field(default_factory=Work)
    checks_index: bool = False  # so that it may fail on made-up values, and is never timed on those


def encode(
    inputs: Sequence[Tensor],
    returns: Sequence[Tensor | Sequence[Tensor]],
    launches: Sequence[Launch],
    handle: Callable[[Kernel], int],
) -> tuple[list[Tensor], list[int]]:
    """The buffers to allocate, and the program that follows the context."""
    tensors = [*inputs, *tree_leaves(returns)]
    numbers = {storage_of(tensor): i for i, tensor in enumerate(tensors)}

    def number(tensor: Tensor) -> int:
        storage = storage_of(tensor)
        if storage not in numbers:
            numbers[storage] = len(tensors)
            tensors.append(torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8, device="meta"))
        return numbers[storage]

    def byte_offset(tensor: Tensor) -> int:
        return int(tensor.storage_offset()) * tensor.element_size()

    program = [len(returns)]
    for result in returns:
        count, items = (-1, [result]) if isinstance(result, Tensor) else (len(result), list(result))
        program += [count, *(number(item) - len(inputs) for item in items)]

    launches = [launch for launch in launches if all(launch.grid)]
    program.append(len(launches))
    for launch in launches:
        words: list[int] = []
        pointers: list[int] = []
        for argument in launch.arguments:
            if isinstance(argument, Tensor):
                owner = number(argument)
                pointers += [len(words), owner]
                words.append(byte_offset(argument) - byte_offset(tensors[owner]))
            elif isinstance(argument, float):
                words += struct.unpack("q", struct.pack("d", argument))
            else:
                words.append(argument or 0)
        program += [handle(launch.kernel), *(*launch.grid, 1, 1)[:3], launch.threads, launch.shared_bytes]
        program += [len(words), *words, len(pointers) // 2, *pointers]
    return tensors[len(inputs) :], program
