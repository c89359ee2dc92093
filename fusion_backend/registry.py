"""The installed patterns, found through the entry-point group `fusion_backend.patterns`."""

import functools
import inspect
from contextlib import AbstractContextManager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch.compiler.config

from .compiler.choose import AnyPattern
from .compiler.reader import ReaderPattern
from .runtime.cache import digest
from .runtime.toolchain import source_folder

# Options may name these whether or not they have patterns, so that a setting means the same in every release.
_BUILT_IN_FAMILIES = ("linear", "vae", "conv_norm", "attention", "planar_flow")


@functools.cache
def patterns() -> tuple[AnyPattern, ...]:
    entries = sorted(metadata.entry_points(group="fusion_backend.patterns"), key=lambda entry: entry.name)
    return tuple(entry.load() for entry in entries)


def families() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN_FAMILIES, *(pattern.family for pattern in patterns())]))


@functools.cache
def fingerprint() -> str:
    """Changes with the code behind the ops, such as a backward formula, which PyTorch's caches do not see."""
    files = {*Path(__file__).parent.rglob("*.py"), *source_folder().rglob("*.cu*")}
    for pattern in patterns():
        code = pattern.read if isinstance(pattern, ReaderPattern) else pattern.rewrite
        files.update(Path(inspect.getfile(code)).parent.glob("*.py"))
    return digest(path.read_bytes().hex() for path in sorted(files))


def tagged_caches() -> AbstractContextManager[None]:
    """Adds the fingerprint to the keys of PyTorch's caches, for compiling a graph that holds fused ops."""
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=config.cache_key_tag + fingerprint())
