"""A work list of terms."""

import heapq
from collections.abc import Iterable, Iterator

from ...index.terms import Term


class Queue:
    """Hands out terms in the order in which the model computes them."""

    def __init__(self, terms: Iterable[Term] = ()) -> None:
        self._heap: list[tuple[int, Term]] = []
        self._waiting: set[Term] = set()
        self.extend(terms)

    def extend(self, terms: Iterable[Term]) -> None:
        for term in terms:
            if term not in self._waiting:
                self._waiting.add(term)
                heapq.heappush(self._heap, (term.serial, term))

    def __iter__(self) -> Iterator[Term]:
        while self._heap:
            _, term = heapq.heappop(self._heap)
            self._waiting.remove(term)
            yield term
