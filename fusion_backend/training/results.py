"""Gives a replay's results memory of their own, in one launch."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from torch import Tensor

from ..graph.trace import storages_of
from ..runtime import snapshot
from ..runtime.copies import span


class Results:
    """Make it during the capture. Results that share memory, such as a returned and a kept state, still do."""

    def __init__(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        given, groups = storages_of(inputs), defaultdict[Hashable, list[int]](list)
        for i, y in enumerate(outputs):
            is_own = y.numel() and not y.is_cpu and given.isdisjoint(memory := storages_of(y))
            groups[(*memory, y.dtype) if is_own else i].append(i)
        self._sources: list[Tensor] = []
        self._constants = {i: y for i, y in enumerate(outputs) if y.is_cpu}
        self._views: dict[int, tuple[int, tuple[Sequence[int], Sequence[int], int] | None]] = {}
        for places in (places for places in groups.values() if places[0] not in self._constants):
            group = [outputs[i].detach() for i in places]
            first = min(int(y.storage_offset()) for y in group)
            for i, y in zip(places, group, strict=True):
                view = y.shape, y.stride(), int(y.storage_offset()) - first
                self._views[i] = len(self._sources), view if group[1:] else None
            whole = group[0].as_strided([max(map(_end, group)) - first], [1], first) if group[1:] else group[0]
            self._sources.append(snapshot.without_gaps(whole))
        self._are_the_sources = len(self._sources) == len(outputs)

    def copies(self) -> list[Tensor]:
        copies: list[Tensor] = snapshot.forward_op(self._sources, 0)
        if self._are_the_sources:
            return copies
        found = {i: copies[at].as_strided(*view) if view else copies[at] for i, (at, view) in self._views.items()}
        found |= {i: y.clone() for i, y in self._constants.items()}
        return [found[i] for i in range(len(found))]


def _end(x: Tensor) -> int:
    """The place after its last element, in its memory."""
    return int(x.storage_offset()) + span(x) // x.itemsize
