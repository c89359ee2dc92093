"""The arguments of a kernel that copies several tensors. cuda_kernels/common/copy.cuh is the other side."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from ..graph import sizes
from .plan import Argument

THREADS = 256

_CHUNK = 16 * THREADS


def capacity(count: int) -> int:
    """The least power of two that is no less. The kernels search tables of such a length."""
    return 1 << max(count - 1, 0).bit_length()


def arguments(sources: Sequence[Tensor], targets: Sequence[Tensor], count: int) -> tuple[list[Argument], int]:
    """The fields of a `Copies` with `count` entries, and the number of its chunks. Gaps in a tensor are copied too."""
    lengths, unused = list(map(span, sources)), [0] * (count - len(sources))
    *firsts, chunks = accumulate((-(-length // _CHUNK) for length in lengths), initial=0)
    return [*sources, *unused, *targets, *unused, *lengths, *unused, *firsts, *[chunks] * len(unused)], chunks


def span(x: Tensor) -> int:
    """The bytes from its first element to its last."""
    return sizes.span(x.shape, x.stride()) * x.itemsize
