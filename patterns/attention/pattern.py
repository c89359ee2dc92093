"""Attention over up to 32 tokens, and what surrounds it.

Stacks of encoder layers are a pattern of their own, or a norm behind one would take its last sum. What is left is fused
in parts: the attention core, residual norms, and a patch convolution with its projection.
"""

from collections.abc import Callable, Iterator

from fusion_backend.pattern import ReaderPattern, Reading, Root

from ..common.checks import Refusal
from . import read_core, read_norm, read_patches, read_stack


def _pattern(*readers: Callable[[Root], Iterator[Reading]]) -> ReaderPattern:
    def read(root: Root) -> Iterator[Reading | str]:
        for reader in readers:
            try:
                yield from reader(root)
            except Refusal as refusal:
                yield str(refusal)

    return ReaderPattern("attention", read)


LAYERS = _pattern(read_stack.readings)
PARTS = _pattern(read_core.readings, read_norm.readings, read_patches.readings)
