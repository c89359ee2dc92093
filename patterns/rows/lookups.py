"""Says a lookup of the row IR in the terms of cuda_kernels/common/lookup.cuh."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from fusion_backend.pattern import Instruction
from fusion_backend.rows.lookups import Walk, fields_of

from .source import Source

_PICK_INSTRUCTIONS = 12  # for a place's check and its load
_STATEMENT_INSTRUCTIONS = 1.5
_LANE_COLUMNS = 4


class Lookup(NamedTuple):
    instruction: Instruction

    @property
    def reads(self) -> tuple[int, ...]:
        """Apart from the table."""
        return tuple(x.number for x in self.instruction.operands[1:])

    @property
    def instructions(self) -> float:
        """An estimate of those in its index code, for one fragment."""
        if not (each := self.instruction).expression:
            return 0
        picks = 2 * max(1, _LANE_COLUMNS // each.operands[0].width) * each.get("terms")
        return float(picks * (_PICK_INSTRUCTIONS + _STATEMENT_INSTRUCTIONS * len(each.expression.statements)))

    def reader(self, source: Source, values: Mapping[int, Tensor], rows: int) -> str:
        """What reads its fragments, within one statement."""
        each = self.instruction
        (table, *operands), wraps = (values[x.number] for x in each.operands), bool(each.get("wraps"))
        if not each.expression:
            return source.lookup(table, operands[0], wraps)
        matrices = {x.number: source.strided(values[x.number]) for x in dict.fromkeys(each.operands[1:])}
        arguments = (
            f"operand({matrices[x.number]}, {'row' if x.has_rows else 0}, {_column(walk)})"
            for x, walk in zip(each.operands[1:], Walk.of(each), strict=True)
        )
        pick = f"{source.index_function(each.expression)}({', '.join(arguments)})"
        field = source.lookup_sum(table, rows, fields_of(each), each.get("terms"), wraps)
        return f"{field}.reader([&](i64 row, int field, int term) {{ return {pick}; }})"


def _column(walk: Walk) -> str:
    return f"{walk.start} + {walk.field_step} * field + {walk.term_step} * term"
