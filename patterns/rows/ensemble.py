"""Makes the launches of one network serve all those of an ensemble. cuda_kernels/common/ensemble.cuh is the rest."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from fusion_backend.pattern import Gpu, Launch, Value, Work

from ..common.sizes import ceil_div

_ALIGNMENT = 16  # bytes


def is_aligned(x: Value, tensor: Tensor) -> bool:
    """Whether all networks can read their parts of an input in the way that the first does."""
    if tensor.dim() == len(x.shape):
        return True
    is_dense = any(part.is_contiguous() for part in (tensor, tensor.transpose(-1, -2) if x.is_matrix else tensor))
    return is_dense or statically_known_true(tensor.stride(0) * tensor.itemsize % _ALIGNMENT == 0)


class Ensemble:
    def __init__(self, count: int | None) -> None:
        self._count = count or 1
        self._strides: dict[StorageWeakRef, int] = {}  # in bytes

    def share_of(self, gpu: Gpu) -> Gpu:
        return replace(gpu, multiprocessors=max(1, gpu.multiprocessors // self._count))

    def first(self, tensor: Tensor, dims: int) -> Tensor:
        """The first network's part of a tensor. If that has only so many `dims`, they all share it."""
        is_shared = tensor.dim() == dims
        self._strides[StorageWeakRef(tensor.untyped_storage())] = 0 if is_shared else tensor.stride(0) * tensor.itemsize
        return tensor if is_shared else tensor[0]

    def launches(self, gpu: Gpu, launches: Sequence[Launch]) -> list[Launch]:
        """Each network gets a copy of any memory that `first` has not seen."""
        return [
            self._for_all(x, ceil_div(self._count, gpu.multiprocessors)) if self._count > 1 else x for x in launches
        ]

    def _for_all(self, launch: Launch, waves: int) -> Launch:
        arguments, strides = list(launch.arguments), dict[int, int]()
        for i, x in enumerate(launch.arguments):
            if isinstance(x, Tensor) and (stride := self._stride(x)):
                arguments[i] = x.as_strided((self._count, *x.shape), (stride // x.itemsize, *x.stride()))
                strides[len(arguments) - i] = stride
        config = f"{launch.kernel.config}#define ENSEMBLE_POINTERS {', '.join(map(str, strides))}\n"
        return replace(
            launch,
            kernel=replace(launch.kernel, config=config),
            grid=(launch.grid[0], self._count, *launch.grid[2:]),
            arguments=[*arguments, *strides.values()],
            work=Work(*(waves * x for x in launch.work)),
        )

    def _stride(self, tensor: Tensor) -> int:
        memory = tensor.untyped_storage()
        if (key := StorageWeakRef(memory)) not in self._strides:
            self._strides[key] = _ALIGNMENT * ceil_div(memory.nbytes(), _ALIGNMENT)
            memory.resize_(self._count * self._strides[key])
        return self._strides[key]
