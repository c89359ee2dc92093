"""Says the lazy ops of the row IR in the terms of cuda_kernels/common/columns.cuh."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from fusion_backend.pattern import Instruction
from fusion_backend.rows.columns import Runs

from ..common.sizes import FRAGMENT, ceil_div

_LANES = 4  # that share a row, each with as many columns of a fragment
_SHARED_RUN = 8  # from this length on, they share the runs of a result that is in one of them


class ColumnOp(NamedTuple):
    """An operand of a step that is computed from whole rows of its `sources`."""

    result: int
    sources: tuple[int, ...]
    type: str
    tables: tuple[tuple[int, ...], ...]  # in words
    reads: int  # that a lane makes for a fragment
    checks_index: bool = False

    @staticmethod
    def of(each: Instruction) -> "ColumnOp":
        values, width = (each.result.number, tuple(x.number for x in each.operands)), each.result.width
        own = min(width, _LANES)
        if each.op in ("gather", "scatter"):
            count = each.operands[1].width
            kind = f"{each.op.title()}<{count}, {each.get('step')}, {each.get('size')}>"
            reads = 3 * own if each.op == "gather" else 4 * count
            return ColumnOp(*values, kind, (_words(each.get("starts")),), reads, checks_index=True)
        starts, counts, step = Runs.of(each)
        least, most = min(counts), max(counts)
        kind = f"Reduce<{each.get('kind', 'sum').title()}, {width}, {step}, {least}, {most}>"
        rounds = ceil_div(most, _LANES) if width <= _LANES and most >= _SHARED_RUN else most
        return ColumnOp(*values, kind, (_words(starts), _words([n - least for n in counts])), own * rounds)


def _words(entries: Sequence[int]) -> tuple[int, ...]:
    """The last entry repeats to the end of its fragment."""
    padded = [*entries, *[entries[-1]] * (-len(entries) % FRAGMENT)]
    fragments = (padded[first : first + FRAGMENT] for first in range(0, len(padded), FRAGMENT))
    return tuple(struct.unpack("<i", bytes(each[i::_LANES]))[0] for each in fragments for i in range(_LANES))
