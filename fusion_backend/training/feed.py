"""The one launch before a replay. cuda_kernels/training/feed.cu is the other side."""

import struct
from collections.abc import Sequence
from itertools import compress

from torch import Tensor

from ..runtime import copies
from ..runtime.config import Config
from ..runtime.driver import PreparedLaunch
from ..runtime.plan import Launch

_WORD = 8
_GAP_BYTES = 1 << 22


def launch_for(targets: Sequence[Tensor], table: Tensor) -> Launch:
    """The sources' addresses are its first arguments, and the table's new content its last."""
    count, words = copies.capacity(len(targets)), table.nbytes // _WORD
    config = Config(kTensors=count, kThreads=copies.THREADS, kWords=words)
    arguments, chunks = copies.arguments(targets, targets, count)
    kernel = config.kernel("training/feed.cu", "training_feed")
    return Launch(kernel, (chunks + 1,), copies.THREADS, [*arguments, table, *[0] * words])


class Feed:
    """Copies tensors into the `targets`, which have their strides, and `numbers` into the table.

    The numbers travel as the kernel's arguments. Unlike pinned memory, those may change as soon as the launch is made.
    """

    def __init__(self, targets: Sequence[Tensor], table: Tensor) -> None:
        self._is_compact = list(map(_is_compact, targets))
        self._scattered = [(i, x.detach()) for i, x in enumerate(targets) if not self._is_compact[i]]
        compact = list(compress(targets, self._is_compact))
        self._launch = PreparedLaunch(launch_for(compact, table), table.device.index)
        self._write_addresses = struct.Struct(f"{len(compact)}Q").pack_into
        self.numbers = self._launch.arguments[-table.nbytes :]

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        self._write_addresses(self._launch.arguments, 0, *map(Tensor.data_ptr, compress(tensors, self._is_compact)))
        self._launch()
        for i, target in self._scattered:
            target.copy_(tensors[i].detach())


def _is_compact(x: Tensor) -> bool:
    """Whether copying its gaps too takes less time than a launch of its own. `copy_` cannot write a broadcast."""
    return copies.span(x) <= x.nbytes + _GAP_BYTES or not all(x.stride())
