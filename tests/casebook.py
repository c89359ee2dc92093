"""The cases in spellings/ and hazards/. A case is a function that returns a module on the CPU and its inputs.

`@case` makes an acceptance case. These are the project's specification: none may be loosened, renamed or dropped.
`@variant` makes any other case, and `@variants` one for each entry of a table. They say what they expect, in the
words of expectations.py, and their further keywords are those of `expectations.check`.
"""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable
    acceptance: bool = False
    fuses: str | None = None  # the pattern family that must match in an acceptance case, if any
    grad: bool = True  # whether gradients are compared too
    expects: tuple = ()
    settings: dict = field(default_factory=dict)
    exact: bool = False  # whether it needs eager's random numbers, and convolutions without TF32
    one_in: int = 1  # for the marker `sampled`
    slow: bool = False


@dataclass(frozen=True)
class Entry:
    arguments: tuple
    expects: object
    settings: dict


def entry(*arguments, expects=(), **settings) -> Entry:
    """An entry of a table that has several arguments, or expectations or settings of its own."""
    return Entry(arguments, expects, settings)


def _name(build: Callable) -> str:
    return f"{build.__module__}::{build.__name__}"


def _variant(name, build, expects, *, grad=True, exact=False, one_in=1, slow=False, **settings) -> Case:
    return Case(name, build, grad=grad, expects=expects, settings=settings, exact=exact, one_in=one_in, slow=slow)


def case(fuses: str | None = None, grad: bool = True) -> Callable[[Callable], Case]:
    return lambda build: Case(_name(build), build, acceptance=True, fuses=fuses, grad=grad)


def variant(*expects, **settings) -> Callable[[Callable], Case]:
    return lambda build: _variant(_name(build), build, expects, **settings)


def variants(table: dict | list, *expects, one_in: int = 4, **settings) -> Callable[[Callable], list[Case]]:
    """Calls the function with each value of `table`. The values of a list name themselves."""
    named = table.items() if isinstance(table, dict) else [(getattr(x, "__name__", x), x) for x in table]
    entries = [(label, value if isinstance(value, Entry) else entry(value)) for label, value in named]
    return lambda build: [
        _variant(
            f"{_name(build)}({label})",
            partial(build, *each.arguments),
            (*expects, each.expects),
            one_in=one_in,
            **settings | each.settings,
        )
        for label, each in entries
    ]


def load(folder: Path) -> list[Case]:
    cases = []
    for path in sorted(folder.glob("*.py")):
        spec = importlib.util.spec_from_file_location(f"{folder.name}_{path.stem}", path)
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        torch.manual_seed(0)  # some tables hold models
        spec.loader.exec_module(module)
        for value in vars(module).values():
            cases += [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, Case)]
    return cases
