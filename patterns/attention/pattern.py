"""Attention over up to 32 tokens and what surrounds it, the largest fusion first:

stacks of encoder layers, the attention core, residual norms, and a patch convolution with its projection.
"""

from collections.abc import Iterator

from fusion_backend.pattern import ReaderPattern, Reading, Root

from . import read_core, read_norm, read_patches, read_stack
from .parts import Refusal


def read(root: Root) -> Iterator[Reading | str]:
    for reader in (read_stack, read_core, read_norm, read_patches):
        try:
            yield from reader.readings(root)
        except Refusal as refusal:
            yield str(refusal)


PATTERN = ReaderPattern("attention", read)
