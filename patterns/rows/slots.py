"""Places a chain's values in shared memory, and puts barriers between the accesses that need one."""

from collections.abc import Callable, Collection, Sequence

from ..common.sizes import FRAGMENT, fragments_in
from .layout import Layout
from .precision import FRAGMENT_BYTES

BY_COLUMNS = "columns"  # the kind of a slot of floats that an op along the rows reads
_BYTES = FRAGMENT_BYTES | {BY_COLUMNS: 4 * FRAGMENT * (FRAGMENT + 2)}


def shared_matrix(kind: str, offset: int, width: int, left: bool) -> str:
    """A `Shared`, which is fastest to read as the left factor or as the right one."""
    if kind == BY_COLUMNS:
        return f"SharedColumns<{offset}, {fragments_in(width)}>()"
    return f"Shared<{kind}, {offset}, {fragments_in(width)}, Side::{'kLeft' if left else 'kRight'}>()"


class Slots:
    """Takes the bytes from the start of `room` on, and goes beyond its end only if it must."""

    def __init__(self, room: range, layout: Layout, write_barrier: Callable[[], None], repeats: bool) -> None:
        """With `repeats`, the code runs again for another tile or turn."""
        self.end = room.start
        self._room, self._layout, self._write_barrier = room, layout, write_barrier
        self._live: dict[int, tuple[str, range]] = {}
        # Since the last barrier:
        self._written: set[int] = set()
        self._touched: list[range] = []
        self._held_another_tile = repeats

    def has_room(self, kind: str, width: int) -> bool:
        return self._first_free(self._size(kind, width), [x for _, x in self._live.values()]).stop <= self._room.stop

    def park(self, value: int, matrix: str) -> None:
        """The value is in that matrix in global memory, where each warp may read only what it has written."""
        self._live[value] = matrix, range(0)

    def write(self, value: int, kind: str, width: int, left: bool) -> str:
        size = self._size(kind, width)
        live = [span for _, span in self._live.values()]
        # Bytes that other warps may still be using cost a barrier.
        span = self._first_free(size, live + self._touched)
        if self._layout.tight or span.stop > self._room.stop:
            span = self._first_free(size, live)
        if self._held_another_tile or _overlaps(span, self._touched):
            self._barrier()
        self._live[value] = shared_matrix(kind, span.start, width, left), span
        self._written.add(value)
        self._touched.append(span)
        self.end = max(self.end, span.stop)
        return self._live[value][0]

    def share(self, values: Collection[int]) -> None:
        """Makes sure that each warp can read what the others wrote of these values."""
        if not all(map(self.is_shared, values)):
            self._barrier()

    def is_shared(self, value: int) -> bool:
        """Whether a barrier has followed its writing."""
        return value not in self._written

    def read(self, value: int) -> str:
        self._touched.append(self._live[value][1])
        return self._live[value][0]

    def keep_only(self, values: Collection[int]) -> None:
        self._live = {value: slot for value, slot in self._live.items() if value in values}

    def _size(self, kind: str, width: int) -> int:
        return self._layout.tile_rows // FRAGMENT * fragments_in(width) * _BYTES[kind]

    def _first_free(self, size: int, taken: Sequence[range]) -> range:
        starts = sorted([self._room.start, *(span.stop for span in taken if span)])
        return next(span for span in (range(x, x + size) for x in starts) if not _overlaps(span, taken))

    def _barrier(self) -> None:
        self._write_barrier()
        self._written, self._touched, self._held_another_tile = set(), [], False


def _overlaps(span: range, others: Sequence[range]) -> bool:
    return any(span.start < other.stop and other.start < span.stop for other in others)
