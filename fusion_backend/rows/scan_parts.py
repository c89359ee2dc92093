"""Moves work out of a scan's loop. What is moved becomes a scan without carries, whose turns can run side by side."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from .fuse import fuse_maps
from .ir import Emitter, RowProgram, Value
from .scan import Scan


def hoisted(scan: Scan) -> tuple[Scan, Scan] | None:
    """The layers that do not depend on a carry, if there are any, and then the rest."""
    body, carried = scan.body, [x for carry in scan.carries for x in carry]
    early = _after(body, _products(body)) - _after(body, carried)
    if not early:
        return None
    first, rest = _cut(scan, early)
    return replace(first, carries=()).pruned(), rest.pruned()


def sunk(scan: Scan) -> tuple[Scan, Scan] | None:
    """All but the layers that no carry depends on, and then those, if there are any."""
    body = scan.body
    leading = _before(body, dict(scan.carries).values())
    late = _after(body, _products(body) - leading)
    if not late:
        return None
    first, rest = _cut(scan, {*dict(scan.carries), *(x for each in body.instructions for x in each.results)} - late)
    return first.pruned(), replace(rest, carries=()).pruned()


def _products(body: RowProgram) -> set[Value]:
    return {each.result for each in body.instructions if each.op in ("matmul", "matmul_grad")}


def _after(body: RowProgram, values: Iterable[Value]) -> set[Value]:
    """The results of the instructions that give these values, or that depend on them."""
    found = set(values)
    for each in body.instructions:
        if not found.isdisjoint((*each.operands, *each.results)):
            found.update(each.results)
    return found


def _before(body: RowProgram, values: Iterable[Value]) -> set[Value]:
    found = set(values)
    for each in reversed(body.instructions):
        if not found.isdisjoint(each.results):
            found.update((*each.operands, *each.results))
    return found


def _cut(scan: Scan, early: Collection[Value]) -> tuple[Scan, Scan]:
    """A scan that computes the `early` values, and one that reads them from its stacks. Neither is pruned."""
    body, emitter = scan.body, Emitter(scan.body.values)
    stored, late = (
        {x for each in body.find("map") for x in each.results},
        [x for x in body.instructions if x.result not in early],
    )
    crossing = dict.fromkeys(x for each in late for x in each.operands if x in early)
    handed = {x: x if x in stored else emitter.cast(x, x.dtype) for x in crossing}

    finals, stacks = ([x for x in some if x in early] for some in (scan.finals, scan.stacks))
    copying = replace(body, instructions=(*body.instructions, *emitter.instructions))
    first = replace(scan, body=copying, finals=tuple(finals), stacks=tuple(dict.fromkeys([*stacks, *handed.values()])))
    reading = (replace(each, operands=tuple(handed.get(x, x) for x in each.operands)) for each in late)
    rest = replace(
        scan,
        body=replace(body, inputs=(*body.inputs, *handed.values()), instructions=tuple(reading)),
        varying=(*scan.varying, *handed.values()),
        finals=tuple(x for x in scan.finals if x not in early),
        stacks=tuple(x for x in scan.stacks if x not in early),
    )
    outputs = tuple(dict.fromkeys([*body.outputs, *first.outputs]))
    return replace(first, body=fuse_maps(replace(copying, outputs=outputs))), rest
