"""Cuts a program into some that the kernels can run, one after another.

A higher derivative may be longer than any forward pass, and may go on along the rows after a sum across them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fusion_backend.pattern import Instruction, RowProgram, Value
from fusion_backend.rows.ir import Emitter

_MAX_STEPS = 32
_MAX_READS = 320  # of about 64 bytes each in a kernel's parameters, with what they give

_STORED = ("map", "outer_sum")  # the ops whose results can pass from one program to the next


def in_stages(program: RowProgram) -> list[RowProgram]:
    """Each reads inputs of the program, and outputs of earlier stages."""
    needed, found = set(program.outputs), []
    parts = list(_stored_values(program))
    while parts:
        outputs = tuple(x for x in parts.pop() if x in needed)
        inputs = (*program.inputs, *(x for part in parts for x in part))
        found.append(_summing_maps(replace(program, inputs=inputs, outputs=outputs).pruned()))
        needed.update(found[-1].inputs)
    return found[::-1]


def _stored_values(program: RowProgram) -> Iterator[list[Value]]:
    """Those that each stage computes."""
    definitions, stage = program.definitions(), list[Value]()
    steps = reads = 0
    for each in (each for each in program.instructions if each.op in _STORED):
        read, is_step = list(_reads(each, definitions)), each.op == "map"
        waits = any(x in stage and not x.is_matrix for x in read)
        if stage and (waits or steps + is_step > _MAX_STEPS or reads + len(read) > _MAX_READS):
            yield stage
            stage, steps, reads = [], 0, 0
        stage += each.results
        steps, reads = steps + is_step, reads + len(read)
    if stage:
        yield stage


def _reads(each: Instruction, definitions: Mapping[Value, Instruction]) -> Iterator[Value]:
    for x in each.operands:
        yield from _reads(definitions[x], definitions) if x in definitions and definitions[x].op not in _STORED else [x]


def _summing_maps(program: RowProgram) -> RowProgram:
    """Only what a map gives can be summed."""
    emitter = Emitter(program.values)
    for each in program.instructions:
        if each.op == "sum" and (x := each.operands[0]) in program.inputs:
            each = replace(each, operands=(emitter.cast(x, x.dtype),))
        emitter.add(each)
    return replace(program, instructions=tuple(emitter.instructions))
