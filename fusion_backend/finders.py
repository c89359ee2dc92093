"""The kinds of pattern. Each is one way to find matches."""

import functools
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

from .match.choose import Finder
from .match.formulas.finder import find_formulas
from .match.formulas.pattern import Pattern
from .match.protocol import Match
from .match.readers.finder import find_readings
from .match.readers.pattern import ReaderPattern
from .match.sequences.finder import find_sequences
from .match.sequences.pattern import SequencePattern
from .rows.bags import find_bags
from .rows.loops.finder import find_loops
from .rows.loops.recurrent import find_recurrent
from .rows.pairs.finder import find_pairs
from .rows.regions.finder import find_regions
from .rows.regions.pattern import NetworkPattern

AnyPattern = Pattern | NetworkPattern | ReaderPattern | SequencePattern

BUILT_IN = "fusion_patterns"  # the package of the five families

# With whether its matches are divisible.
_KINDS: dict[type, tuple[Callable[..., Iterable[Match]], bool]] = {
    Pattern: (find_formulas, False),
    ReaderPattern: (find_readings, False),
    NetworkPattern: (find_regions, True),
    SequencePattern: (find_sequences, True),
}


def finders_of(pattern: AnyPattern) -> list[Finder]:
    find, divisible = next(entry for kind, entry in _KINDS.items() if isinstance(pattern, kind))
    found = [Finder(functools.partial(find, pattern), is_built_in(pattern), divisible)]
    if isinstance(pattern, NetworkPattern) and pattern.loops:
        for find in (find_loops, find_recurrent):
            found.append(Finder(functools.partial(find, pattern), is_built_in(pattern), divisible=False, rolls=True))
    if isinstance(pattern, NetworkPattern):
        for find in compress((find_bags, find_pairs), (pattern.bags, pattern.pairs)):
            found.append(Finder(functools.partial(find, pattern), is_built_in(pattern), divisible=False))
    return found


def families_of(pattern: AnyPattern) -> list[str]:
    return [pattern.family, *(pattern.subfamilies if isinstance(pattern, NetworkPattern) else ())]


def code_of(pattern: AnyPattern) -> Any:
    return pattern.read if isinstance(pattern, ReaderPattern) else pattern.rewrite


def is_built_in(pattern: AnyPattern) -> bool:
    return str(getattr(code_of(pattern), "__module__", "")).startswith(f"{BUILT_IN}.")
