"""A scan runs a row program for some turns, and hands values from each to the next. docs/loops.md defines it."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import text
from .ir import Emitter, Instruction, RowProgram, Value
from .ops import interpret

STREAMS = 1024  # of random numbers, that each turn has to itself


class Carry(NamedTuple):
    """An input of the body that is given what the turn before has computed."""

    entering: Value
    leaving: Value


@dataclass(frozen=True)
class Scan:
    """It takes a tensor for each of the `inputs`. That of a carry is for the first turn, and that of a `varying` one
    has a further first dim for the turns. It gives the `finals` of the last turn, and then the `stacks` of all.

    With `reverse`, the turns run from the last place along that dim to the first. If the body is an ensemble's, every
    tensor has a dim for the networks, after any for the turns.
    """

    body: RowProgram
    turns: int
    carries: tuple[Carry, ...] = ()
    varying: tuple[Value, ...] = ()
    zeroed: tuple[Value, ...] = ()  # the carries that enter the first turn as zeros
    constants: tuple[tuple[Value, tuple[float, ...]], ...] = ()  # inputs that a number fills, with that of each place
    finals: tuple[Value, ...] = ()
    stacks: tuple[Value, ...] = ()
    reverse: bool = False

    @property
    def inputs(self) -> list[Value]:
        made = {*self.zeroed, *dict(self.constants)}
        return [x for x in self.body.inputs if x not in made]

    @property
    def outputs(self) -> list[Value]:
        return [*self.finals, *self.stacks]

    @property
    def on_chip(self) -> list[Value]:
        """The inputs that a turn does not read from a tensor."""
        return [*dict(self.carries), *dict(self.constants)]

    def forwards(self, follow: Callable[[RowProgram, set[Value]], set[Value]], inputs: Iterable[Value]) -> set[Value]:
        """What `follow` finds after these inputs in any turn."""
        return _closure(self.body, follow, inputs, [carry[::-1] for carry in self.carries])

    def backwards(self, follow: Callable[[RowProgram, set[Value]], set[Value]], outputs: Iterable[Value]) -> set[Value]:
        """What `follow` finds before these values in any turn."""
        return _closure(self.body, follow, outputs, self.carries)

    def pruned(self) -> Scan:
        """Without what no output needs. The body then gives the outputs and the carries."""
        needed = self.backwards(sources_of, self.outputs)
        carries = tuple(carry for carry in self.carries if carry.entering in needed)
        outputs = tuple(dict.fromkeys([*(carry.leaving for carry in carries), *self.outputs]))
        body = replace(self.body, outputs=outputs).pruned()
        if not set(body.inputs) & set(self.inputs):  # one tensor stays in any case, to tell the device
            body = replace(body, inputs=(*body.inputs, self.inputs[0]))
        varying, zeroed = (tuple(x for x in some if x in body.inputs) for some in (self.varying, self.zeroed))
        constants = tuple(each for each in self.constants if each[0] in body.inputs)
        return replace(self, body=body, carries=carries, varying=varying, zeroed=zeroed, constants=constants)

    def with_body(self, body: RowProgram, new: Mapping[Value, Value]) -> Scan:
        """With an equal body, in which some values have `new` names."""

        def renamed(values: Iterable[Value]) -> tuple[Value, ...]:
            return tuple(new.get(x, x) for x in values)

        carries = tuple(Carry(*renamed(carry)) for carry in self.carries)
        constants = tuple((new.get(x, x), numbers) for x, numbers in self.constants)
        lists: dict[str, Any] = {name: renamed(getattr(self, name)) for name in _LISTS}
        return replace(self, body=body, carries=carries, constants=constants, **lists)

    def renumbered(self) -> Scan:
        body = self.body.renumbered()
        return self.with_body(body, dict(zip(self.body.values, body.values, strict=True)))

    def with_copies(self, inputs: Collection[Value]) -> tuple[Scan, dict[Value, Value]]:
        """With a map that copies each of these inputs. All other ops read the copy."""
        emitter = Emitter(self.body.values)
        own = {x.operands[0]: x.result for x in self.body.find("map") if _is_copy(x)}
        copies = {x: own.get(x) or emitter.cast(x, x.dtype) for x in inputs}
        first = [each for each in self.body.find("map") if each.result in copies.values()]
        others = (each for each in self.body.instructions if each not in first)
        rest = (
            x if x.op == "map" else replace(x, operands=tuple(copies.get(y, y) for y in x.operands)) for x in others
        )
        return replace(self, body=replace(self.body, instructions=(*emitter.instructions, *first, *rest))), copies

    def read_by_maps(self) -> Scan:
        """So that only maps read what is `on_chip`."""
        read = {x for each in self.body.instructions if each.op != "map" for x in each.operands}
        return self.with_copies([x for x in self.on_chip if x in read])[0]

    def turn(self, place: int) -> RowProgram:
        """The body, with the random numbers of that turn."""

        def drawing(each: Instruction) -> Instruction:
            return replace(each, attributes=(("stream", each.get("stream") + place * STREAMS),))

        return replace(
            self.body, instructions=tuple(drawing(x) if x.op == "rand" else x for x in self.body.instructions)
        )


_LISTS = ("varying", "zeroed", "finals", "stacks")


def sources_of(program: RowProgram, outputs: set[Value]) -> set[Value]:
    """These values, and the inputs that they are computed from."""
    code = replace(program, outputs=tuple(outputs)).pruned().instructions
    return outputs.union(x for each in code for x in each.operands if x in program.inputs)


def _closure(
    body: RowProgram,
    follow: Callable[[RowProgram, set[Value]], set[Value]],
    starts: Iterable[Value],
    links: Iterable[Sequence[Value]],
) -> set[Value]:
    found = follow(body, set(starts))
    while more := {b for a, b in links if a in found} - found:
        found = follow(body, found | more)
    return found


def _is_copy(each: Instruction) -> bool:
    return not each.expression.statements and [x[1:] for x in each.operands] == [x[1:] for x in each.results]


def interpret_scan(scan: Scan, inputs: Sequence[Tensor], sizes: Sequence[Any], exact: bool = False) -> list[Tensor]:
    """As `interpret` does for a row program."""
    given, like = dict(zip(scan.inputs, inputs, strict=True)), inputs[0]
    carried = {x: like.new_zeros(x.sized(sizes[0]), dtype=x.dtype) for x in scan.zeroed}
    turns: dict[int, dict[Value, Tensor]] = {}
    for place in range(scan.turns)[:: -1 if scan.reverse else 1]:
        numbers = {x: like.new_full(x.sized(sizes[0]), each[place], dtype=x.dtype) for x, each in scan.constants}
        tensors = given | {x: given[x][place] for x in scan.varying} | numbers | carried
        results = interpret(scan.turn(place), [tensors[x] for x in scan.body.inputs], sizes, exact)
        last = turns[place] = dict(zip(scan.body.outputs, results, strict=True))
        carried = {entering: last[leaving] for entering, leaving in scan.carries}
    stacks = (torch.stack([turns[place][x] for place in range(scan.turns)]) for x in scan.stacks)
    return [*(last[x] for x in scan.finals), *stacks]


def show(scan: Scan) -> str:
    """A line of JSON, and then the body."""
    head: dict[str, Any] = {"turns": scan.turns, "reverse": scan.reverse}
    head["carries"] = {entering.name: leaving.name for entering, leaving in scan.carries}
    head |= {name: [x.name for x in getattr(scan, name)] for name in _LISTS}
    head["constants"] = {x.name: numbers for x, numbers in scan.constants}
    return f"scan {json.dumps({key: x for key, x in head.items() if x})}\n {text.show(scan.body)}"


def recipe(scan: Scan) -> str:
    return show(scan).replace("\n ", " ")


@functools.lru_cache(maxsize=256)
def parse(recipe: str) -> Scan:
    """Takes either form of the text. Raises a ValueError unless all shapes fit."""
    head, end = json.JSONDecoder().raw_decode(rest := recipe.removeprefix("scan "))
    body = text.parse(rest[end:])
    inputs, outputs = ({x.name: x for x in values} for values in (body.inputs, body.outputs))
    try:
        lists = zip(_LISTS, (inputs, inputs, outputs, outputs), strict=True)
        parts: dict[str, Any] = {name: tuple(known[x] for x in head.get(name, ())) for name, known in lists}
        parts["carries"] = tuple(Carry(inputs[a], outputs[b]) for a, b in head.get("carries", {}).items())
        parts["constants"] = tuple((inputs[x], tuple(numbers)) for x, numbers in head.get("constants", {}).items())
        scan = Scan(body, head["turns"], reverse=head.get("reverse", False), **parts)
    except KeyError as error:
        raise ValueError(f"in the head of a scan, {error} is missing or unknown") from error
    if scan.turns < 1 or any(len(numbers) != scan.turns for _, numbers in scan.constants):
        raise ValueError("a scan has at least one turn, and a constant has a number for each")
    if any(a[1:] != b[1:] or not a.has_rows or not a.is_matrix or a in scan.varying for a, b in scan.carries):
        raise ValueError("a carry has rows, and leaves a turn with the dtype and the shape that it entered with")
    if not dict(scan.carries).keys() >= set(scan.zeroed):
        raise ValueError("only a carry starts as zeros")
    return scan
