"""The attention in a stack, and where its heads lie among the rows of the inner weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import Expression

from .rotation import Rotation
from .scores import Scores

PARTS = 3  # q, k and v


class Place(NamedTuple):
    """Where q, k or v comes from.

    In this inner weight, head h of group g has the rows from `start + g * stride + h * step` on. So with a zero for
    either, heads share their rows.
    """

    weight: int
    start: int
    stride: int
    step: int = 0


class Heads(NamedTuple):
    """`sizes` are always the numbers of rows in the inner weights."""

    number: int
    size: int
    scores: Scores
    places: tuple[Place, ...]
    group: int = 1  # the heads in each
    rotation: Rotation | None = None

    def as_json(self) -> Any:
        rotation = self.rotation and (*self.rotation[:2], str(self.rotation.function))
        return self.number, self.size, str(self.scores), self.places, self.group, rotation

    @staticmethod
    def from_json(fields: Any) -> Heads:
        number, size, scores, places, group, turn = fields
        rotation = turn and Rotation(turn[0], turn[1], Expression.parse(turn[2]))
        return Heads(number, size, Scores.parse(scores), tuple(Place(*x) for x in places), group, rotation)

    @property
    def operands(self) -> int:
        return len(self.scores.operands) + (len(self.rotation.tables) if self.rotation else 0)

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """Those of the scores, and the rotation's tables."""
        return operands[: len(self.scores.operands)], operands[len(self.scores.operands) :]

    @property
    def shares(self) -> bool:
        """If so, the inner layer's output has columns for each head all the same: all q, all k and then all v."""
        return self.group > 1 or not all(place.stride for place in self.places)

    def columns(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """For each part, where its first head is in the inner layer's output, and the stride of the others."""
        if self.shares:
            return [(i * self.number * self.size, self.size) for i in range(PARTS)]
        starts = [0, *accumulate(sizes)]
        return [(starts[place.weight] + place.start, place.stride) for place in self.places]

    def rows(self, place: Place) -> list[int]:
        """Those of each head in turn."""
        starts = (
            place.start + h // self.group * place.stride + h % self.group * place.step for h in range(self.number)
        )
        return [start + i for start in starts for i in range(self.size)]

    def covers(self, sizes: Sequence[int]) -> bool:
        """Whether each row of the weights belongs to one place, and `summed` can put them in order."""
        if len(self.places) != PARTS or self.group < 1 or self.number % self.group:
            return False
        if not self.shares:
            used = sorted((place.weight, row) for place in self.places for row in self.rows(place))
            return used == [(j, i) for j, size in enumerate(sizes) for i in range(size)]
        found: list[int] = []
        for weight in range(len(sizes)):
            places, runs = self._runs(weight)
            rows = [list(dict.fromkeys(self.rows(place))) for place in places]
            if [len(x) for x in rows] != [math.prod(self._distinct(place)) for place in places]:
                return False
            found += [
                row for i in range(runs) for x in rows for row in x[i * len(x) // runs : (i + 1) * len(x) // runs]
            ]
        known = {place.weight for place in self.places} == set(range(len(sizes)))
        return known and found == [i for size in sizes for i in range(size)]

    def summed(self, grad: Tensor, weight: int) -> Tensor:
        """If it `shares`: from the gradient of the inner layer's output, that of one weight's rows."""
        parts, (places, runs) = grad.unflatten(1, (PARTS, -1, self.group, self.size)), self._runs(weight)
        pieces = []
        for place in places:
            x = parts[:, self.places.index(place)]
            shared = [dim for dim, n in enumerate(self._distinct(place), 1) if n < x.shape[dim]]
            pieces.append((x.sum(shared, dtype=x.dtype) if shared else x).flatten(1).unflatten(1, (runs, -1)))
        return (torch.cat(pieces, 2) if len(pieces) > 1 else pieces[0]).flatten(1)

    def _distinct(self, place: Place) -> tuple[int, int, int]:
        """The groups that have rows of their own, the heads that do in each, and the rows of one."""
        return self.number // self.group if place.stride else 1, self.group if place.step else 1, self.size

    def _runs(self, weight: int) -> tuple[list[Place], int]:
        """The parts in this weight, in order, and how often they take turns there: once, or for each group."""
        places = sorted(place for place in self.places if place.weight == weight)
        alternate = all(place.stride > math.prod(self._distinct(place)[1:]) for place in places)
        return places, self.number // self.group if alternate else 1
