"""Resolves a program's slices and concats, which the kernels lack.

A product reads the pieces of a concat as they are, and a wide map of one becomes a map of each piece. A wide layer
whose result is only read in slices, as by gates, becomes a layer for each. All else becomes a `take`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import networkx
import torch
from torch import Tensor

from fusion_backend.expression.expression import constant
from fusion_backend.rows.columns import MAX_PIECES, WIDEST, emit_table
from fusion_backend.rows.fuse import fuse_maps
from fusion_backend.rows.ir import ROWS, Emitter, Instruction, MapBuilder, RowProgram, Value
from fusion_backend.rows.ops import LAZY, TOTALS

from ..common.checks import Refusal
from .sinks import REDUCTIONS

_NARROW = 64  # up to this width, a take costs less than joining the gradients of a weight's parts
_MOST_GATES = 4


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

    def with_parts(self, given: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        tensors = dict(given)
        for (whole, dim, widths), parts in self.parts.items():
            tensors.update(zip(parts, given[whole].split_with_sizes(widths, dim - len(whole.shape)), strict=True))
        return tensors

    def run(self, op: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Does what the original program would, with an op that runs this one."""
        tensors = self.with_parts(dict(zip(self.inputs, inputs, strict=True)))
        tensors.update(zip(self.program.outputs, op([tensors[x] for x in self.program.inputs]), strict=True))
        return [torch.cat([tensors[x] for x in each], -1) if each[1:] else tensors[each[0]] for each in self.outputs]


@functools.lru_cache(maxsize=64)
def in_pieces(program: RowProgram, cuts_inputs: bool = False) -> InPieces:
    """Raises a `Refusal` if the kernels would need a wide value whole that is in pieces, or the reverse.

    With `cuts_inputs`, a layer reads a wide input in parts, so that a chain can compute their gradients.
    """
    cutter = _Cutter(program, cuts_inputs)
    for each in program.instructions:
        cutter.visit(each)
    outputs = tuple(map(cutter.output, program.outputs))
    inputs = (*program.inputs, *(x for parts in cutter.parts.values() for x in parts))
    flat = tuple(dict.fromkeys(x for pieces in outputs for x in pieces))
    resolved = replace(program, inputs=inputs, instructions=tuple(cutter.instructions), outputs=flat)
    return InPieces(resolved if resolved == program else fuse_maps(resolved), program.inputs, cutter.parts, outputs)


class _Cutter(Emitter):
    def __init__(self, program: RowProgram, cuts_inputs: bool) -> None:
        super().__init__(program.values)
        self._cuts_inputs = cuts_inputs
        self.parts: dict[Split, tuple[Value, ...]] = {}
        self._pieces: dict[Value, tuple[Value, ...]] = {}
        self._ops: dict[Value, str] = {}
        self._inputs, self._sliced = set(program.inputs), _sliced_products(program)
        self._taken, self._stored = functools.cache(self._take), functools.cache(self._store)

    def add(self, instruction: Instruction) -> Value:
        self._ops |= dict.fromkeys(instruction.results, instruction.op)
        return super().add(instruction)

    def output(self, x: Value) -> tuple[Value, ...]:
        pieces = self._pieces_of(x) if x.width > WIDEST else (self._whole(x),)
        is_new = (self._ops.get(y) in ("map", *REDUCTIONS) and y.dtype == x.dtype for y in pieces)
        return tuple(y if yes else self.cast(y, x.dtype) for y, yes in zip(pieces, is_new, strict=True))

    def visit(self, each: Instruction) -> None:
        y = each.result
        if each.op == "concat":
            self._pieces[y] = sum(map(self._few_pieces, each.operands), ())
        elif each.op in ("slice", "take"):
            columns = each.get("columns") or range(each.get("start"), each.get("start") + y.width)
            self._pieces[y] = self._whole_pieces(each) or (self._taken(each.operands[0], tuple(columns)),)
        elif each.op == "matmul":
            self._multiply(each)
        elif each.op != "map":
            self.add(
                replace(each, operands=tuple(self._stored(self._whole(x), each.op in TOTALS) for x in each.operands))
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

    def _few_pieces(self, x: Value) -> tuple[Value, ...]:
        """Many are joined. That happens once, even if they are also part of a wider concat, as in a NeRF's skip."""
        pieces = self._pieces_of(x)
        return (self._stored(self._whole(x)),) if len(pieces) > MAX_PIECES and x.width <= WIDEST else pieces

    def _whole_pieces(self, each: Instruction) -> tuple[Value, ...]:
        """Those that a slice of a wide value is made of, if it cuts none."""
        pieces, start = self._pieces_of(each.operands[0]), each.get("start")
        if each.op != "slice" or each.operands[0].width <= WIDEST:
            return ()
        spans = zip(pieces, _spans([x.width for x in pieces]), strict=True)
        inside = tuple(x for x, (first, stop) in spans if start <= first and stop <= start + each.result.width)
        return inside if sum(x.width for x in inside) == each.result.width else ()

    def _whole(self, x: Value) -> Value:
        return self._taken(x, tuple(range(x.width))) if x in self._pieces else x

    def _store(self, x: Value, even_inputs: bool = False) -> Value:
        """As a value that any op can read."""
        is_at_hand = self._ops.get(x) not in (*LAZY, "repeat") and (x in self._ops or not even_inputs)
        return x if is_at_hand else self.cast(x, x.dtype)

    def _take(self, x: Value, columns: tuple[int, ...]) -> Value:
        """The sum of a take from each piece that has some of the columns."""
        pieces, takes = self._pieces_of(x), []
        for piece, (start, stop) in zip(pieces, _spans([y.width for y in pieces]), strict=True):
            if columns == tuple(range(start, stop)):
                return piece
            if any(table := [[column - start] if start <= column < stop else [] for column in columns]):
                if max(piece.width, len(columns)) > WIDEST:
                    raise Refusal(
                        f"beyond a width of {WIDEST}, only a layer reads a cat, and a layer is sliced all or not at all"
                    )
                takes.append(emit_table(self, self._stored(piece), table))
        if not takes:
            return self.cast(constant(0), x.dtype, (ROWS, len(columns)))
        return functools.reduce(lambda a, b: self.apply("add", [a, b], x.dtype, a.shape), takes)

    def _multiply(self, each: Instruction) -> None:
        y, (weight, x) = each.result, each.operands
        pieces = tuple(part for piece in self._few_pieces(x) for part in self._narrowed(self._stored(piece)))
        if y in self._sliced:
            weights = self._parts(weight, 0, self._sliced[y])
            self._pieces[y] = tuple(self.emit("matmul", (w, *pieces), y.dtype, (ROWS, w.shape[0])) for w in weights)
        else:
            self.add(replace(each, operands=(weight, *pieces)))

    def _narrowed(self, x: Value) -> tuple[Value, ...]:
        if not (self._cuts_inputs and x in self._inputs and WIDEST < x.width <= MAX_PIECES * WIDEST):
            return (x,)
        return self._parts(x, 1, tuple(min(WIDEST, x.width - start) for start in range(0, x.width, WIDEST)))

    def _widths_to_map(self, each: Instruction) -> tuple[int, ...]:
        """Those of the pieces, unless the map is better run on whole values."""
        cuts = (tuple(x.width for x in pieces) for pieces in map(self._pieces_of, each.operands))
        widths = next((x for x in cuts if len(x) > 1), ())
        return widths if not self._sliced.keys().isdisjoint(each.results) or each.result.width > WIDEST else ()

    def _map_each(self, each: Instruction, widths: tuple[int, ...]) -> None:
        operands = [self._columns(x, widths) for x in each.operands]
        results = [tuple(self.value(y.dtype, (ROWS, width)) for width in widths) for y in each.results]
        self._pieces.update(zip(each.results, results, strict=True))
        for i in range(len(widths)):
            self.add(replace(each, operands=tuple(x[i] for x in operands), results=tuple(y[i] for y in results)))

    def _columns(self, x: Value, widths: tuple[int, ...]) -> tuple[Value, ...]:
        if x in self._inputs:
            return (x,) * len(widths) if x.width == 1 else self._parts(x, len(x.shape) - 1, widths)
        if (op := self._ops.get(x)) in ("rand", "repeat"):
            raise Refusal(f"{'a dropout' if op == 'rand' else 'repeated rows'} would be needed in pieces")
        return tuple(self._taken(x, tuple(range(*span))) for span in _spans(widths))

    def _parts(self, x: Value, dim: int, widths: tuple[int, ...]) -> tuple[Value, ...]:
        shapes = ((*x.shape[:dim], width, *x.shape[dim + 1 :]) for width in widths)
        return self.parts.setdefault(Split(x, dim, widths), tuple(self.value(x.dtype, shape) for shape in shapes))


def _spans(widths: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(widths, initial=0)))


def _sliced_products(program: RowProgram) -> dict[Value, tuple[int, ...]]:
    """Products and the maps that follow them, if nothing but slices reads those. Each has the widths of its parts.

    A narrow one has to be cut evenly, and into few parts.
    """
    definitions, links = program.definitions(), networkx.Graph()
    for each in (each for each in program.find("map") if each.result.width > _NARROW):
        links.add_edges_from((each.result, x) for x in (*each.results, *each.operands) if x in definitions)

    def cuts(group: Set[Value]) -> set[int]:
        """Where its slices start and end, and those of the wide ones among them. None if an op reads it whole."""
        readers = [x for x in program.instructions if x.op != "map" and not group.isdisjoint(x.operands)]
        found: set[int] = set()
        for each in readers if all(x.op == "slice" for x in readers) else ():
            y = each.result
            inner = cuts(networkx.node_connected_component(links, y) if y in links else {y}) if y.width > WIDEST else ()
            found.update(each.get("start") + column for column in (0, *inner, y.width))
        return found

    sliced: dict[Value, tuple[int, ...]] = {}
    for group in networkx.connected_components(links):
        if {definitions[x].op for x in group} == {"map", "matmul"} and group.isdisjoint(program.outputs):
            width = next(iter(group)).width
            widths = tuple(b - a for a, b in pairwise(sorted({0, *cuts(group), width})))
            if len(widths) > 1 and (width > WIDEST or (len(set(widths)) == 1 and len(widths) <= _MOST_GATES)):
                sliced |= dict.fromkeys(group, widths)
    return sliced
