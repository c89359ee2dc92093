"""Merges maps, so that each op is followed by one that has all the pointwise code on its result.

What a map computes on the way stays in registers, and is not rounded.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from ..expression.expression import Operand
from .ir import Instruction, MapBuilder, RowProgram, Shape, Value
from .ops import LAZY, SOURCES, TOTALS


def fuse_maps(program: RowProgram) -> RowProgram:
    """A map joins the latest op that it reads. Maps of sums come last, one for each shape.

    A map that only reads inputs is computed again by each that reads it, unless it has to be stored. So is a mask.
    A lazy op joins the latest op of its shape, if its operands are ready by then.
    """
    body = [each for each in program.instructions if each.op not in SOURCES]
    needed = {*program.outputs, *(x for each in body if each.op != "map" for x in each.operands)}
    place: dict[Value, int] = {}  # of the map that computes or follows it
    ends: dict[Shape, int] = {}
    latest: dict[Shape, int] = {}
    lazy = defaultdict[int, list[Instruction]](list)
    for i, each in enumerate(body):
        if each.op in LAZY:
            if latest.get(each.result.shape, -1) <= max(place.get(x, -1) for x in each.operands):
                latest[each.result.shape] = i
            place[each.result] = latest[each.result.shape]
            lazy[place[each.result]].append(each)
        elif each.op in TOTALS:
            place[each.result] = ends.setdefault(each.result.shape, len(body) + len(ends))
        elif each.op == "map" and (places := [place[x] for x in each.operands if x in place]):
            place |= dict.fromkeys(each.results, max(places))
        elif each.op != "map" or not needed.isdisjoint(each.results):
            place |= dict.fromkeys(each.results, i)
            latest |= {each.result.shape: i} if each.op == "matmul" else {}

    maps = {x: each for each in body if each.op == "map" for x in each.results}
    computed = defaultdict(list)
    for x in filter(place.__contains__, maps):
        computed[place[x]].append(x)

    fused: list[Instruction] = []
    for i in reversed(range(len(body) + len(ends))):

        def is_inlined(x: Value, here: int = i) -> bool:
            return x in maps and (place.get(x, here) == here or x.dtype == torch.bool)

        op = [body[i]] if i < len(body) and body[i].op not in ("map", *LAZY) else []
        if results := [x for x in computed[i] if x in needed]:
            fused.append(_merged(results, [each.result for each in op], maps, is_inlined))
            needed.update(fused[-1].operands)
        fused += op + lazy[i]
    sources = (each for each in program.instructions if each.op in SOURCES)
    return replace(program, instructions=(*sources, *reversed(fused))).pruned()


def _merged(
    results: Sequence[Value],
    first: Sequence[Value],
    maps: Mapping[Value, Instruction],
    is_inlined: Callable[[Value], bool],
) -> Instruction:
    code = MapBuilder()
    written = {x: code.read(x) for x in first}

    def write(x: Value) -> Operand:
        if x not in written and is_inlined(x):
            outputs = code.inline(maps[x].expression, list(map(write, maps[x].operands)))
            written.update(zip(maps[x].results, outputs, strict=True))
        return written[x] if x in written else code.read(x)

    return code.instruction({x: write(x) for x in results})
