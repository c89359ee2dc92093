"""What a pattern is told about the pairwise products of each sample's vectors."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

MAX_VECTORS = 64
MAX_SIZE = 128
MAX_PAIRS = MAX_VECTORS**2


class Piece(NamedTuple):
    """Some neighbouring vectors. Their source is [samples, vectors, size], or a table."""

    source: int  # its number
    is_lookup: bool = False  # it then takes the next of the indices, which is [samples, vectors]
    wraps: bool = False  # whether a negative index counts from the end
    padding: int = -1  # the row that gets no gradient


class Interaction(NamedTuple):
    """`(x @ x.mT)[:, left, right]`, where x is the pieces joined along their second dim.

    Where the pairs are neither `listed` nor in two tensors, it gives all products, flattened.
    With an empty list, it multiplies nothing and gives x.
    """

    precision: str  # as in a row program
    pieces: tuple[Piece, ...]
    listed: tuple[int, ...] | None = None  # each pair's place among all products

    @property
    def only_joins(self) -> bool:
        return self.listed == ()

    def __str__(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def parse(text: str) -> Interaction:
        precision, pieces, listed = json.loads(text)
        return Interaction(precision, tuple(Piece(*x) for x in pieces), None if listed is None else tuple(listed))


# From the sources, the lookups' indices, and the two tensors of the pairs or none, to [samples, pairs] or x.
PairsRewrite = Callable[[Interaction, Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Tensor]
