"""How a stack mixes pairs of columns in each head's q and k, as rotary embeddings do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import Expression, vjp

MAX_TABLES = 8
MEMBERS = "q0", "q1", "k0", "k1"


class Rotation(NamedTuple):
    """It takes a head's first `2 * pairs` columns: neighbours if `interleaved`, or else one from each half of those."""

    pairs: int
    interleaved: bool
    function: Expression  # gives the `MEMBERS` from those and from the tables, which are [batch, heads, tokens, pairs]

    @property
    def step(self) -> int:
        """From one pair to the next."""
        return 2 if self.interleaved else 1

    @property
    def gap(self) -> int:
        """Between the members of a pair."""
        return 1 if self.interleaved else self.pairs

    @property
    def tables(self) -> tuple[str, ...]:
        return self.function.inputs[len(MEMBERS) :]

    @property
    def is_linear(self) -> bool:
        """In the members. The backward pass has them only as they were afterwards."""
        return not any(map(self._gradients().reads, self.function.inputs[: len(MEMBERS)]))

    @property
    def back(self) -> Rotation:
        """What it does to the gradients."""
        found = self._gradients()
        inputs = *found.inputs[-len(MEMBERS) :], *self.tables
        return self._replace(function=Expression(inputs, found.statements, found.outputs))

    def apply(self, q: Tensor, k: Tensor, tables: Sequence[Tensor], dtype: torch.dtype) -> None:
        """In place, to [batch, heads, tokens, size]. The members are read in that dtype."""
        members = [x[..., start :: self.step][..., : self.pairs] for x in (q, k) for start in (0, self.gap)]
        results = self.function(*(x.to(dtype, copy=True).float() for x in members), *(x.float() for x in tables))
        for x, y in zip(members, results, strict=True):
            x.copy_(y)

    def _gradients(self) -> Expression:
        whole = vjp(self.function)
        return Expression.join(whole.inputs, *map(whole.output, range(len(MEMBERS))))
