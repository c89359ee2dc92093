"""Cuts the backward pass of a wide network into programs, so that memory is freed between them."""

from collections.abc import Sequence

from torch import Tensor

from .cublas import Run, run_with_cublas
from .program import MAX_WIDTH, Program


def run_in_stages(program: Program, inputs: Sequence[Tensor], run: Run) -> list[Tensor]:
    """A stage ends with a wide step. Each total runs beside the step that follows its last factor."""
    steps, values = program.steps, dict(zip(program.inputs, inputs, strict=True))
    born = {x: i for i, step in enumerate(steps) for x in step.results}
    due = [1 + max(born.get(x, -1) for x in total.values) for total in program.totals]
    ends = [i + 1 for i, step in enumerate(steps) if step.width > MAX_WIDTH]
    sums: dict[int, Tensor] = {}
    for start, end in zip([0, *ends], [*ends, len(steps) + 1], strict=True):
        needed = {*program.outputs, *(x for step in steps[end:] for x in step.reads)}
        needed.update(x for total, time in zip(program.totals, due, strict=True) if time >= end for x in total.values)
        outputs = tuple(x for step in steps[start:end] for x in step.results if x in needed)
        picked = [i for i, time in enumerate(due) if start <= time < end]
        if outputs or picked:
            totals = tuple(program.totals[i] for i in picked)
            # The first input only has to tell the number of rows. One that is read anyway holds on to no memory.
            factors = [term.value for step in steps[start:end] for term in step.terms]
            first = next((x for x in (*factors, *(t.left for t in totals)) if x in values), program.inputs[0])
            stage = Program(
                program.precision, tuple(dict.fromkeys([first, *values])), steps[start:end], outputs, totals
            )
            stage = stage.pruned()
            results = run_with_cublas(stage, [values[x] for x in stage.inputs], run)
            values |= zip(outputs, results, strict=False)
            sums |= zip(picked, results[len(outputs) :], strict=True)
    return [*(values[x] for x in program.outputs), *(sums[i] for i in range(len(due)))]
