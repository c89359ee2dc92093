"""Lets a region read an input as it lies, where several of its rows share each of that input's."""

from collections.abc import Container, Mapping
from dataclasses import replace

from ...graph import sizes
from ...index.axes import extent
from ..ir import ANY, Emitter, RowProgram, Value
from .builder import Read


def with_repeats(
    program: RowProgram, reads: Mapping[Value, Read], tracked: Container[Value]
) -> tuple[RowProgram, dict[Value, Read]]:
    """The program with a table in the place of each such input that gets no gradient, and what it then reads."""
    emitter, tables, found = Emitter(program.values), dict[Value, Value](), dict[Value, Read]()
    for x, read in reads.items():
        if x.has_rows and x.is_matrix and x.dtype.is_floating_point and x not in tracked and (repeat := _repeat(read)):
            read, attributes = repeat
            tables[x] = emitter.value(x.dtype, (ANY, x.width))
            emitter.emit("repeat", [tables[x]], x.dtype, x.shape, **attributes)
        found[tables.get(x, x)] = read
    first = (replace(each, results=(x,)) for x, each in zip(tables, emitter.instructions, strict=True))
    inputs = tuple(tables.get(x, x) for x in program.inputs)
    return replace(program, inputs=inputs, instructions=(*first, *program.instructions)), found


def _repeat(read: Read) -> tuple[Read, dict[str, int | None]] | None:
    """For a tensor that has one run of the rows' axes, and lacks others."""
    rows, columns = read.groups
    own = tuple(axis for axis in rows if axis in read.x.axes)
    if not own or own == rows or own != rows[(first := rows.index(own[0])) :][: len(own)]:
        return None
    times, period = extent(rows[first + len(own) :]), extent(own) if first else None
    if sizes.symbols([times, period or 1]) or 0 in (times, period):
        return None
    return read._replace(groups=(own, columns)), {
        "times": int(times),
        "period": None if period is None else int(period),
    }
