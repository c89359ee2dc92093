"""Reverse mode for a scan: a scan in the other direction, and then one sum over all turns for each weight."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from .derivatives import differentiable, differentiated, vjp
from .ir import Emitter, RowProgram, Value
from .scan import Carry, Scan


class ScanBackward(NamedTuple):
    """`scan` and `sums` read the gradients of the outputs in `graded`, and values of the forward scan.

    `sums` has only outer sums, which also read the stacks of `scan`. Each of the `gradients` is an output of either,
    for one of the forward scan's inputs. Like one of autograd's, it may still have to be summed to that one's shape.
    """

    scan: Scan
    sums: RowProgram
    graded: dict[Value, int]  # with the output's place
    gradients: dict[Value, Value]

    @property
    def saved(self) -> list[Value]:
        """What it needs of the forward scan."""
        own = {*self.graded, *self.scan.stacks}
        read = [*(self.scan.inputs if self.scan.outputs else ()), *(self.sums.inputs if self.sums.outputs else ())]
        return [x for x in dict.fromkeys(read) if x not in own]


def scan_vjp(
    forward: Scan,
    tracked: Collection[Value],
    graded: Sequence[int],
    available: Sequence[Value],
    column_major: Collection[Value] = (),
) -> ScanBackward:
    """As `vjp` does for a row program. What changes from turn to turn is saved as a stack, so a carry as it entered."""
    live = forward.forwards(differentiable, tracked)
    live &= forward.backwards(differentiated, (forward.outputs[i] for i in graded))
    carries = [carry for carry in forward.carries if carry.entering in live]

    # A value gets its gradient from the next turn, from a stack, or in the last turn from outside. That last one is
    # carried too: it starts a carry's gradient, or else enters once and is zero from then on.
    seeds, places = [carry.leaving for carry in carries], dict[int, int]()
    for i in (i for i in graded if forward.outputs[i] in live):
        y = forward.outputs[i]
        starts_carry = i < len(forward.finals) and y in seeds[: len(carries)]
        places[seeds.index(y) if starts_carry else len(seeds)] = i
        seeds += [y] * (not starts_carry)
    wanted = [*tracked, *(carry.entering for carry in carries)]
    numbered = Emitter(forward.body.values).value  # as the gradients will be
    given = [numbered(y.dtype, y.shape) for y in seeds]
    body = vjp(replace(forward.body, outputs=tuple(seeds)), wanted, range(len(seeds)), available, column_major)
    assert [given[i] for i in body.graded] == list(body.program.inputs[: len(body.graded)])

    program, emitter = body.program, Emitter([*body.program.values, *given])
    gradients = dict(zip(program.outputs, body.targets, strict=True))
    of_carry = {x: y for y, x in gradients.items() if x in dict(carries)}
    carried = [Carry(g, of_carry[carry.entering]) for g, carry in zip(given, carries, strict=False)]
    once = (given[seed] for seed, i in places.items() if i < len(forward.finals) and seed >= len(carries))
    carried += [Carry(g, emitter.cast("0.0", g.dtype, g.shape)) for g in once]

    steady = {*forward.body.inputs} - {*forward.varying, *dict(forward.carries)}
    inputs = tuple(dict.fromkeys([*given, *program.inputs]))
    scan = Scan(
        replace(program, inputs=inputs, instructions=(*program.instructions, *emitter.instructions)),
        forward.turns,
        tuple(carried),
        varying=tuple(x for x in inputs if x not in steady and x not in dict(carried)),
        zeroed=tuple(g for seed, g in enumerate(given) if seed not in places),
        constants=tuple(each for each in forward.constants if each[0] in inputs),
        reverse=not forward.reverse,
    ).read_by_maps()

    gradients = {y: x for y, x in gradients.items() if x in tracked}
    scan, sums = _without_sums(scan, gradients, set(of_carry.values()))
    return ScanBackward(scan, sums, {given[seed]: i for seed, i in places.items()}, gradients)


def _without_sums(scan: Scan, outputs: Collection[Value], finals: Collection[Value]) -> tuple[Scan, RowProgram]:
    """A scan that gives these outputs, except for the outer sums. Of those it stacks the factors."""
    sums = tuple(each for each in scan.body.find("outer_sum") if each.result in outputs)
    factors, totals = tuple(dict.fromkeys(x for each in sums for x in each.operands)), tuple(x.result for x in sums)
    stacks = [*(x for x in outputs if x not in finals and x not in totals), *factors]
    scan = replace(
        scan,
        finals=tuple(x for x in outputs if x in finals),
        stacks=tuple(x for x in dict.fromkeys(stacks) if x not in scan.body.inputs),
    )
    return scan.pruned(), replace(scan.body, inputs=factors, instructions=sums, outputs=totals)
