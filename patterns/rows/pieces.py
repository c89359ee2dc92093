"""Resolves a program's slices and concats, which the kernels lack.

A product reads the pieces of a concat as they are, and a wide map of one becomes a map of each piece. A wide layer
whose result is cut in two, as for a gate, becomes two layers. All else becomes a `take`.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.rows.columns import WIDEST, emit_table
from fusion_backend.rows.fuse import fuse_maps
from fusion_backend.rows.ir import ROWS, Emitter, Instruction, MapBuilder, RowProgram, Value
from fusion_backend.rows.ops import LAZY

from ..common.checks import Refusal

MAX_PIECES = 8  # each is padded to whole fragments, so more are better joined first
_NARROW = 64  # up to this width, a take costs less than joining the gradients of a weight's two halves


class Split(NamedTuple):
    whole: Value
    dim: int
    widths: tuple[int, ...]


class InPieces(NamedTuple):
    """A program without slices and concats. It may read `parts` of the `inputs`, and gives a wide output in pieces."""

    program: RowProgram
    inputs: tuple[Value, ...]
    parts: dict[Split, tuple[Value, ...]]
    outputs: tuple[tuple[Value, ...], ...]

    def run(self, op: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Does what the original program would, with an op that runs this one."""
        tensors = dict(zip(self.inputs, inputs, strict=True))
        for split, parts in self.parts.items():
            tensors.update(
                zip(
                    parts,
                    tensors[split.whole].split_with_sizes(split.widths, split.dim - len(split.whole.shape)),
                    strict=True,
                )
            )
        tensors.update(zip(self.program.outputs, op([tensors[x] for x in self.program.inputs]), strict=True))
        return [torch.cat([tensors[x] for x in each], -1) if each[1:] else tensors[each[0]] for each in self.outputs]


@functools.lru_cache(maxsize=64)
def in_pieces(program: RowProgram) -> InPieces:
    """Raises a `Refusal` if the kernels would need a wide value whole that is in pieces, or the reverse."""
    cutter = _Cutter(program)
    for each in program.instructions:
        cutter.visit(each)
    outputs = tuple(map(cutter.output, program.outputs))
    inputs = (*program.inputs, *(x for parts in cutter.parts.values() for x in parts))
    flat = tuple(dict.fromkeys(x for pieces in outputs for x in pieces))
    resolved = replace(program, inputs=inputs, instructions=tuple(cutter.instructions), outputs=flat)
    return InPieces(resolved if resolved == program else fuse_maps(resolved), program.inputs, cutter.parts, outputs)


class _Cutter(Emitter):
    def __init__(self, program: RowProgram) -> None:
        super().__init__(program.values)
        self.parts: dict[Split, tuple[Value, ...]] = {}
        self._pieces: dict[Value, tuple[Value, ...]] = {}
        self._ops: dict[Value, str] = {}
        self._inputs, self._halved = set(program.inputs), _halved_products(program)
        self._taken, self._stored = functools.cache(self._take), functools.cache(self._store)

    def add(self, instruction: Instruction) -> Value:
        self._ops |= dict.fromkeys(instruction.results, instruction.op)
        return super().add(instruction)

    def output(self, x: Value) -> tuple[Value, ...]:
        pieces = self._pieces_of(x) if x.width > WIDEST else (self._whole(x),)
        return tuple(y if (self._ops.get(y), y.dtype) == ("map", x.dtype) else self.cast(y, x.dtype) for y in pieces)

    def visit(self, each: Instruction) -> None:
        y, operands = each.result, list(map(self._pieces_of, each.operands))
        if each.op == "concat":
            self._pieces[y] = sum(operands, ())
        elif each.op in ("slice", "take"):
            columns = each.get("columns") or range(each.get("start"), each.get("start") + y.width)
            self._pieces[y] = (self._taken(each.operands[0], tuple(columns)),)
        elif each.op == "matmul":
            self._multiply(each)
        elif each.op != "map":
            self.add(
                replace(each, operands=tuple(self._stored(self._whole(x), each.op == "sum") for x in each.operands))
            )
        elif widths := self._widths_to_map(each):
            self._map_each(each, widths)
        else:
            code, whole = MapBuilder(), map(self._whole, each.operands)
            outputs = code.inline(each.expression, list(map(code.read, whole)))
            is_same = all(x not in self._pieces for x in each.operands)
            self.add(each if is_same else code.instruction(dict(zip(each.results, outputs, strict=True))))

    def _pieces_of(self, x: Value) -> tuple[Value, ...]:
        return self._pieces.get(x, (x,))

    def _whole(self, x: Value) -> Value:
        return self._taken(x, tuple(range(x.width))) if x in self._pieces else x

    def _store(self, x: Value, even_inputs: bool = False) -> Value:
        """As a value that any op can read."""
        return self.cast(x, x.dtype) if self._ops.get(x) in LAZY or (even_inputs and x not in self._ops) else x

    def _take(self, x: Value, columns: tuple[int, ...]) -> Value:
        """The sum of a take from each piece that has some of the columns."""
        pieces, takes = self._pieces_of(x), []
        for piece, (start, stop) in zip(pieces, _spans([y.width for y in pieces]), strict=True):
            if columns == tuple(range(start, stop)):
                return piece
            if any(table := [[column - start] if start <= column < stop else [] for column in columns]):
                if max(piece.width, len(columns)) > WIDEST:
                    raise Refusal(f"beyond a width of {WIDEST}, only a layer reads a cat, and a slice is half a layer")
                takes.append(emit_table(self, self._stored(piece), table))
        return functools.reduce(lambda a, b: self.apply("add", [a, b], x.dtype, a.shape), takes)

    def _multiply(self, each: Instruction) -> None:
        y, (weight, x) = each.result, each.operands
        joins = len(self._pieces_of(x)) > MAX_PIECES and x.width <= WIDEST
        pieces = tuple(map(self._stored, (self._whole(x),) if joins else self._pieces_of(x)))
        if y in self._halved:
            weights, shape = self._parts(weight, 0, (y.width // 2,) * 2), (ROWS, y.width // 2)
            self._pieces[y] = tuple(self.emit("matmul", (w, *pieces), y.dtype, shape) for w in weights)
        else:
            self.add(replace(each, operands=(weight, *pieces)))

    def _widths_to_map(self, each: Instruction) -> tuple[int, ...]:
        """Those of the pieces, unless the map is better run on whole values."""
        cuts = (tuple(x.width for x in pieces) for pieces in map(self._pieces_of, each.operands))
        widths = next((x for x in cuts if len(x) > 1), ())
        follows_halves = any(
            self._ops.get(self._pieces_of(x)[0]) == "matmul" for x in each.operands if x in self._pieces
        )
        return widths if follows_halves or each.result.width > WIDEST else ()

    def _map_each(self, each: Instruction, widths: tuple[int, ...]) -> None:
        operands = [self._columns(x, widths) for x in each.operands]
        results = [tuple(self.value(y.dtype, (ROWS, width)) for width in widths) for y in each.results]
        self._pieces.update(zip(each.results, results, strict=True))
        for i in range(len(widths)):
            self.add(replace(each, operands=tuple(x[i] for x in operands), results=tuple(y[i] for y in results)))

    def _columns(self, x: Value, widths: tuple[int, ...]) -> tuple[Value, ...]:
        if x in self._inputs:
            return (x,) * len(widths) if x.width == 1 else self._parts(x, len(x.shape) - 1, widths)
        if self._ops.get(x) == "rand":
            raise Refusal("a dropout would be needed in pieces")
        return tuple(self._taken(x, tuple(range(*span))) for span in _spans(widths))

    def _parts(self, x: Value, dim: int, widths: tuple[int, ...]) -> tuple[Value, ...]:
        shapes = ((*x.shape[:dim], width, *x.shape[dim + 1 :]) for width in widths)
        return self.parts.setdefault(Split(x, dim, widths), tuple(self.value(x.dtype, shape) for shape in shapes))


def _spans(widths: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(widths, initial=0)))


def _halved_products(program: RowProgram) -> set[Value]:
    """Those whose maps read nothing else that is computed, and give a value that is only read in two halves."""
    definitions, readers = program.definitions(), defaultdict(list)
    for each in program.instructions:
        for x in each.operands:
            readers[x].append(each)
    found = set()
    for x in {each.operands[0] for each in program.find("slice")} & definitions.keys():
        spans = {(each.get("start"), 2 * each.result.width) for each in readers[x]}
        sources = [definitions[y] for y in definitions[x].operands if y in definitions]
        is_halved = spans == {(0, x.width), (x.width // 2, x.width)} and x not in program.outputs and x.width > _NARROW
        if is_halved and definitions[x].results == (x,) and [y.op for y in sources] == ["matmul"]:
            found.add(sources[0].result)
    return found
