"""Resolves a program's slices and concats, which the kernels lack, by computing values in pieces of columns.

A map of a concat becomes a map of each piece, and a product reads the pieces as they are. A layer whose result is cut
in two, as for a gate, becomes two layers.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.rows.fuse import fuse_maps
from fusion_backend.rows.ir import ROWS, Emitter, Instruction, RowProgram, Value

from ..common.checks import Refusal


class Split(NamedTuple):
    whole: Value
    dim: int
    widths: tuple[int, ...]


class InPieces(NamedTuple):
    """A program without slices and concats. It may read `parts` of the `inputs`, and gives each output in pieces."""

    program: RowProgram
    inputs: tuple[Value, ...]
    parts: dict[Split, tuple[Value, ...]]
    outputs: tuple[tuple[Value, ...], ...]

    def run(self, op: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Does what the original program would, with an op that runs this one."""
        tensors = dict(zip(self.inputs, inputs, strict=True))
        for split, parts in self.parts.items():
            tensors.update(zip(parts, tensors[split.whole].split_with_sizes(split.widths, split.dim), strict=True))
        tensors.update(zip(self.program.outputs, op([tensors[x] for x in self.program.inputs]), strict=True))
        return [torch.cat([tensors[x] for x in each], 1) if each[1:] else tensors[each[0]] for each in self.outputs]


@functools.lru_cache(maxsize=64)
def in_pieces(program: RowProgram) -> InPieces:
    """Raises a `Refusal` if the kernels would need a value whole that is in pieces, or a piece of one that is whole."""
    cutter = _Cutter(program)
    for each in program.instructions:
        cutter.visit(each)
    outputs = tuple(map(cutter.pieces_of, program.outputs))
    inputs = (*program.inputs, *(x for parts in cutter.parts.values() for x in parts))
    flat = tuple(dict.fromkeys(x for pieces in outputs for x in pieces))
    resolved = RowProgram(program.precision, inputs, tuple(cutter.instructions), flat)
    return InPieces(fuse_maps(resolved) if cutter.pieces else resolved, program.inputs, cutter.parts, outputs)


class _Cutter(Emitter):
    def __init__(self, program: RowProgram) -> None:
        super().__init__(program.values)
        self.pieces: dict[Value, tuple[Value, ...]] = {}
        self.parts: dict[Split, tuple[Value, ...]] = {}
        self._inputs, self._halved = set(program.inputs), _halved_products(program)

    def pieces_of(self, x: Value) -> tuple[Value, ...]:
        return self.pieces.get(x, (x,))

    def visit(self, each: Instruction) -> None:
        y, operands = each.result, list(map(self.pieces_of, each.operands))
        if each.op == "concat":
            self.pieces[y] = sum(operands, ())
        elif each.op == "slice":
            self.pieces[y] = (operands[0][bool(each.get("start"))],)  # `_halved_products` lets only halves pass
        elif each.op == "matmul" and y in self._halved:
            weights, shape = self._parts(each.operands[0], 0, (y.width // 2,) * 2), (ROWS, y.width // 2)
            self.pieces[y] = tuple(self.emit("matmul", sum(operands[1:], (w,)), y.dtype, shape) for w in weights)
        elif each.op == "matmul" or all(len(pieces) == 1 for pieces in operands):
            self.add(replace(each, operands=sum(operands, ())))
        elif each.op == "map":
            self._map_each(each, next(tuple(x.width for x in pieces) for pieces in operands if len(pieces) > 1))
        else:
            raise Refusal(f"the kernels take no {each.op} of a cat")

    def _map_each(self, each: Instruction, widths: tuple[int, ...]) -> None:
        operands = [self._columns(x, widths) for x in each.operands]
        results = [tuple(self.value(y.dtype, (ROWS, width)) for width in widths) for y in each.results]
        self.pieces.update(zip(each.results, results, strict=True))
        for i in range(len(widths)):
            self.add(replace(each, operands=tuple(x[i] for x in operands), results=tuple(y[i] for y in results)))

    def _columns(self, x: Value, widths: tuple[int, ...]) -> tuple[Value, ...]:
        if x in self._inputs:
            return (x,) * len(widths) if x.width == 1 else self._parts(x, len(x.shape) - 1, widths)
        if tuple(piece.width for piece in self.pieces_of(x)) != widths:
            raise Refusal("a value that is computed whole would be needed in pieces")
        return self.pieces[x]

    def _parts(self, x: Value, dim: int, widths: tuple[int, ...]) -> tuple[Value, ...]:
        shapes = ((*x.shape[:dim], width, *x.shape[dim + 1 :]) for width in widths)
        return self.parts.setdefault(Split(x, dim, widths), tuple(self.value(x.dtype, shape) for shape in shapes))


def _halved_products(program: RowProgram) -> set[Value]:
    """Those whose maps give a value that is only read in two halves."""
    definitions, readers = program.definitions(), defaultdict(list)
    for each in program.instructions:
        for x in each.operands:
            readers[x].append(each)
    found = set()
    for x in {each.operands[0] for each in program.find("slice")}:
        spans = {(each.get("start"), 2 * each.result.width) for each in readers[x]}
        source = definitions.get(definitions[x].operands[0]) if definitions[x].results == (x,) else None
        is_halved = spans == {(0, x.width), (x.width // 2, x.width)} and x not in program.outputs
        if not (is_halved and definitions[x].op == "map" and source and source.op == "matmul"):
            raise Refusal("the kernels take a layer's result whole, or else only as its two halves")
        found.add(source.result)
    return found
