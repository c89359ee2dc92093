"""The known patterns: those of the entry-point group `fusion_backend.patterns`, and those that were registered."""

import functools
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from importlib import metadata, resources
from pathlib import Path
from typing import Any, TypeVar

import torch.compiler.config

from .finders import BUILT_IN, AnyPattern, code_of, families_of
from .runtime.cache import digest
from .runtime.toolchain import source_folder

_Kind = TypeVar("_Kind", bound=AnyPattern)
_registered: dict[Hashable, AnyPattern] = {}


def register(pattern: _Kind) -> _Kind:
    """Has all later compilations look for the pattern. Running its definition again replaces it."""
    if not isinstance(pattern, AnyPattern):
        raise TypeError(f"only a pattern can be registered, and {pattern!r} is none")
    add(pattern, [code_of(pattern)])
    return pattern


def add(pattern: AnyPattern, functions: Iterable[Any], detail: str = "") -> None:
    """It takes the place of one of its family with the same detail and with functions of the same names."""

    def name(function: Any) -> Hashable:
        own = getattr(function, "__qualname__", repr(function))
        return getattr(function, "__module__", ""), function.__code__ if own.endswith("<lambda>") else own

    _registered[pattern.family, detail, *map(name, functions)] = pattern


def patterns() -> tuple[AnyPattern, ...]:
    installed = _installed()  # which may register themselves as they load
    return tuple({id(pattern): pattern for pattern in (*installed, *_registered.values())}.values())


@functools.cache
def _installed() -> list[AnyPattern]:
    found = []
    for entry in sorted(metadata.entry_points(group="fusion_backend.patterns"), key=lambda entry: entry.name):
        try:
            found.append(entry.load())
        except Exception as error:
            raise ImportError(
                f"the pattern of the entry point {entry.name} = {entry.value} fails: {error!r}"
            ) from error
        if not isinstance(found[-1], AnyPattern):
            raise TypeError(f"the entry point {entry.name} = {entry.value} does not name a pattern")
    return found


def families() -> list[str]:
    return list(dict.fromkeys(family for pattern in patterns() for family in families_of(pattern)))


@functools.cache
def fingerprint() -> str:
    """Changes with the code behind our ops, such as a backward formula, which PyTorch's caches do not see."""
    files = {*Path(__file__).parent.rglob("*.py"), *source_folder().rglob("*.cu*")}
    files.update(Path(str(resources.files(BUILT_IN))).rglob("*.py"))
    return digest(path.read_bytes().hex() for path in sorted(files))


def tagged_caches(detail: str = "") -> AbstractContextManager[None]:
    """Adds the fingerprint to the keys of PyTorch's caches, for compiling a graph that holds fused ops."""
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=config.cache_key_tag + fingerprint() + detail)
