"""The choices that are made from a program's widths. It has no slices and no concats."""

from collections.abc import Iterable, Sequence

from fusion_backend.pattern import Gpu, RowProgram, Value

from ..common.sizes import fragments_in
from .choices import fills_warpgroups, has_few_rows
from .steps import MAX_WIDTH, Step, lower

FRAGMENTS_TO_FILL_GPU = 256
LONG_SUM = 2048

_MAX_REGISTER_FRAGMENTS = 96  # of weight gradients, which a thread block sums in its registers
_MAX_COLUMN_STEPS = 8

Shapes = tuple[tuple[int, int], ...]  # each layer's outputs and inputs


def weights(program: RowProgram) -> list[Value]:
    return [each.operands[0] for each in program.find("matmul")]


def weight_shapes(program: RowProgram) -> Shapes:
    return tuple((each.result.width, each.operands[0].width) for each in program.find("matmul"))


def widest(program: RowProgram) -> int:
    return max(step.width for step in lower(program).steps)


def is_gated_pair(program: RowProgram) -> bool:
    """Whether it is two layers on one input, of which the second takes in the first. They are one product."""
    first, *others = lower(program).steps
    return (
        len(others) == 1
        and first.whole_rows == others[0].whole_rows
        and not {*first.results}.isdisjoint(others[0].operands)
    )


def _fragments(shapes: Shapes) -> int:
    return sum(fragments_in(outputs) * fragments_in(inputs) for outputs, inputs in shapes)


def gradients_fit_registers(shapes: Shapes) -> bool:
    return _fragments(shapes) <= _MAX_REGISTER_FRAGMENTS


def moves_much(steps: Iterable[Step]) -> bool:
    """Whether so many of them work along the rows that their code fills the instruction cache."""
    return sum(bool(step.column_ops) for step in steps) > _MAX_COLUMN_STEPS


def sums_apart(gpu: Gpu, rows: int, steps: Sequence[Step], shapes: Shapes) -> bool:
    """Whether a grouped GEMM had better sum the weights' gradients, even if they fit on the chip."""
    if has_few_rows(gpu, rows):  # summing there takes short tiles, and long code would be fetched again for each
        return moves_much(steps)
    # A norm leaves too few registers for the fast ways of summing there.
    return any(step.row_op for step in steps) and fills_warpgroups(gpu, rows, _fragments(shapes))


def recomputes(gpu: Gpu, program: RowProgram, rows: int) -> bool:
    """Whether the backward pass can keep everything on the chip. It then has time to compute the layers again."""
    if not (shapes := weight_shapes(program)):
        return True
    if len(shapes) == 1 or widest(program) > MAX_WIDTH or max(inputs for _, inputs in shapes) > 2 * MAX_WIDTH:
        return False
    if moves_much(steps := lower(program).steps) or sums_apart(gpu, rows, steps, shapes):
        return False
    # Eager's backward pass does not read the layers before a `detach`, which may have been trained on since.
    functions = (function for step in steps for function, _ in step.expression.statements)
    return gradients_fit_registers(shapes) and "detach" not in functions
