"""Whether the kernels can run a row program."""

from fusion_backend.pattern import RowProgram
from fusion_backend.rows.columns import MAX_PIECES

from ..common.checks import Refusal
from .pieces import in_pieces
from .steps import lower

_MAX_STEPS = 32
_MAX_COLUMN_STEPS = 24  # beside those
_MAX_READS = 224  # each takes up to about 130 of the 32,764 bytes that a kernel's parameters may have


def obstacle(program: RowProgram) -> str | None:
    try:
        steps = lower(in_pieces(program).program).steps
    except Refusal as refusal:
        return str(refusal)
    if any(len(step.products) > MAX_PIECES for step in steps):
        return f"a layer reads at most {MAX_PIECES} pieces of a cat"
    moving = sum(bool(step.column_ops) and not step.products for step in steps)
    if moving > _MAX_COLUMN_STEPS:
        return f"a chain has at most {_MAX_COLUMN_STEPS} steps that move or reduce values along its rows"
    constants = sum(not (step.reads or step.column_ops) for step in steps)  # such as the pieces of a basis vector
    if len(steps) - moving - constants > _MAX_STEPS:
        return f"a chain has at most {_MAX_STEPS} layers"
    if sum(len(step.reads) + bool(step.products) for step in steps) > _MAX_READS:
        return f"the layers of a chain read at most {_MAX_READS} values in all"
    return None
