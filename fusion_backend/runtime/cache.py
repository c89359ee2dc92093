"""The disk cache of built files. An entry is named after everything that went into it, so none goes stale."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusion-backend"
    return Path(os.environ.get("FUSION_CACHE") or default).absolute()


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:32]


def cached(name: str, ingredients: Iterable[str], build: Callable[[Path], None]) -> Path:
    """The file made from `ingredients`. If it is missing, `build` writes it to the path that it is given.

    A build happens in a fresh folder and ends with a rename. So processes that race or are killed
    need no lock, and never leave half a file.
    """
    path = cache_folder() / f"{digest(ingredients)}-{name}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="building-", dir=path.parent) as folder:
            built = Path(folder) / name
            build(built)
            built.replace(path)
    return path
