"""Prints a row program, and reads it back. The text on one line is the recipe that a fused op takes."""

import ast
import functools
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import torch

from ..expression.expression import Expression
from .columns import progressions
from .ir import ANY, FACTOR_DTYPES, ROWS, Instruction, RowProgram, Value
from .ops import OPS

_DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_DTYPES |= {"i64": torch.int64, "bool": torch.bool}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

_SHORTEST_RUN = 4

_DECLARATION = re.compile(r"v(\d+): (\w+)\[([\w, ]*)\]")
_DECLARATIONS = rf"(?:{_DECLARATION.pattern}(?:, )?)+"
_HEAD = re.compile(
    rf"program\((?P<inputs>{_DECLARATIONS})\) precision=(?P<precision>\w+)(?: ensemble=(?P<ensemble>\d+))?\s+"
)
_INSTRUCTION = re.compile(rf"(?P<results>{_DECLARATIONS}) = (?P<call>\w+\([^()]*\))(?: \{{(?P<code>[^}}]*)\}})?\s+")
_RETURN = re.compile(r"return ([\w, ]+)")


def show(program: RowProgram) -> str:
    """With a line for each instruction."""
    head = f"program({_declared(program.inputs)}) precision={program.precision}"
    head += f" ensemble={program.ensemble}" * bool(program.ensemble)
    return "\n  ".join([head, *map(_line, program.instructions), f"return {_names(program.outputs)}"])


def recipe(program: RowProgram) -> str:
    return show(program).replace("\n ", "")


def _names(values: Iterable[Value]) -> str:
    return ", ".join(x.name for x in values)


def _declared(values: Iterable[Value]) -> str:
    return ", ".join(f"{x.name}: {_NAMES[x.dtype]}[{', '.join(map(str, x.shape))}]" for x in values)


def _line(each: Instruction) -> str:
    if each.op == "map":
        code = str(each.expression.renamed([x.name for x in each.operands])).partition(") ")[2]
        return f"{_declared(each.results)} = map({_names(each.operands)}) {{{code}}}"
    plain = ((name, x) for name, x in each.attributes if name != "expression")
    attributes = (f"{name}={_numbers(x) if isinstance(x, tuple) else x!r}" for name, x in plain)
    code = f" {{{each.expression}}}" if each.expression else ""
    return f"{_declared(each.results)} = {each.op}({', '.join([*(x.name for x in each.operands), *attributes])}){code}"


def _numbers(numbers: tuple[int, ...]) -> list[int | str]:
    """With 'first:stop:step' for four or more that count on, and 'number*count' for as many that are equal."""

    def item(first: int, step: int, count: int) -> int | str:
        run = f"{first}:{first + count * step}:{step}".removesuffix(":1") if step else f"{first}*{count}"
        return run if count > 1 else first

    return [item(*each) for each in progressions(numbers, _SHORTEST_RUN)]


def _run(item: int | str) -> Iterable[int]:
    if isinstance(item, int):
        return [item]
    number, times, count = item.partition("*")
    return [int(number)] * int(count) if times else range(*map(int, item.split(":")))


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> RowProgram:
    """Takes either form of the text. Raises a ValueError unless all shapes fit."""
    text, known = text.strip(), dict[str, Value]()
    if not (head := _HEAD.match(text)) or head["precision"] not in FACTOR_DTYPES:
        raise ValueError(f"not the head of a row program: {text[:80]!r}")
    line = head
    try:
        inputs, instructions = _declare(head["inputs"], known), []
        while found := _INSTRUCTION.match(text, line.end()):
            instructions.append(_instruction(line := found, known))
        if not (last := _RETURN.fullmatch(text, line.end())):
            raise ValueError("what follows is no instruction")
        outputs = tuple(known[name] for name in last[1].split(", "))
    except (KeyError, SyntaxError, TypeError, ValueError) as error:
        problem = f"{error} is unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"at {line[0].strip()!r} in a row program: {problem}") from error
    return RowProgram(head["precision"], inputs, tuple(instructions), outputs, int(head["ensemble"] or 0) or None)


def _declare(text: str, known: dict[str, Value]) -> tuple[Value, ...]:
    values = []
    for number, dtype, dims in _DECLARATION.findall(text):
        x = Value(int(number), _DTYPES[dtype], tuple(d if d in (ROWS, ANY) else int(d) for d in dims.split(", ") if d))
        if x.name in known or len(x.shape) > 2 or {ROWS, ANY}.intersection(x.shape[1:]):
            raise ValueError(f"{x.name} is defined twice, or has a shape that no value may have")
        values.append(known.setdefault(x.name, x))
    return tuple(values)


def _instruction(line: re.Match[str], known: dict[str, Value]) -> Instruction:
    call = ast.parse(line["call"], mode="eval").body
    assert isinstance(call, ast.Call)
    op, operands = ast.unparse(call.func), tuple(known[ast.unparse(x)] for x in call.args)
    given = ((str(x.arg), ast.literal_eval(x.value)) for x in call.keywords)
    attributes = tuple((name, tuple(chain(*map(_run, x))) if isinstance(x, list) else x) for name, x in given)
    if op == "map":
        names = [x.name for x in operands]
        expression = replace(Expression.parse(f"({', '.join(names or ['v'])}) {line['code']}"), inputs=tuple(names))
        attributes = (("expression", expression.renamed([f"a{i}" for i in range(len(names))])),)
    elif line["code"]:
        attributes += (("expression", Expression.parse(line["code"], is_index_code=True)),)
    each = Instruction(op, operands, _declare(line["results"], known), attributes)
    if (op != "map" and len(each.results) > 1) or not OPS[op].fits(each, each.result, *operands):
        raise ValueError("its shapes do not fit")
    return each
