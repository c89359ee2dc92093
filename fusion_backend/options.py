"""The `options` of `torch.compile`: ours are checked here, and the rest go to Inductor."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .torch_private import inductor_option_names

_CHOICES = {"fuse": ("auto", "always", "never"), "remainder": ("inductor", "eager")}
_FAMILY_LISTS = ("only", "skip")


@dataclass(frozen=True)
class Options:
    fuse: str = "auto"
    remainder: str = "inductor"
    only: Sequence[str] | None = None
    skip: Sequence[str] | None = None
    dump: Path | None = None
    verify: bool = False
    inductor: Mapping[str, Any] = field(default_factory=dict)
    tune: bool = False  # whether to time candidates, as Inductor does under max-autotune
    plain: bool = True  # whether Inductor is asked for nothing but code, so that a graph may do without it
    backward_follows: bool = False  # whether no code of the user's runs between the two passes, as in `train_step`

    @staticmethod
    def parse(given: Mapping[str, Any] | None, families: Sequence[str], mode: str | None = None) -> Options:
        ours: dict[str, Any] = {"dump": _folder(os.environ.get("FUSION_DUMP") or None)}
        theirs = {}
        for key, value in (given or {}).items():
            if key in _CHOICES:
                if value not in _CHOICES[key]:
                    raise ValueError(f"option {key!r} must be one of {_CHOICES[key]}, not {value!r}")
                ours[key] = value
            elif key in _FAMILY_LISTS:
                ours[key] = _family_list(key, value, families)
            elif key == "dump":
                ours[key] = _folder(value)
            elif key == "verify":
                if not isinstance(value, bool):
                    raise ValueError(f"option 'verify' must be True or False, not {value!r}")
                ours[key] = value
            elif str(key).replace("-", "_") in inductor_option_names():
                theirs[key] = value
            else:
                known = [*_CHOICES, *_FAMILY_LISTS, "dump", "verify", *inductor_option_names()]
                raise ValueError(f"unknown option {key!r}; the nearest is {_nearest(key, known)!r}")
        tune = (mode or "").startswith("max-autotune") or any(
            theirs.get(key) for key in ("max_autotune", "max-autotune")
        )
        return Options(**ours, inductor=theirs, tune=tune, plain=mode in (None, "default") and not theirs)

    def excludes(self, family: str) -> str:
        """Why the options rule this family out, or ""."""
        if self.fuse == "never":
            return "the option fuse is 'never'"
        if self.only is not None and family not in self.only:
            return f"the option only does not list {family}"
        return f"the option skip lists {family}" if family in (self.skip or ()) else ""


def _nearest(word: Any, known: Iterable[str]) -> str:
    return difflib.get_close_matches(str(word), known, n=1, cutoff=0)[0]


def _folder(value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError(f"option 'dump' must be the path of a folder, not {value!r}")
    folder = Path(value).expanduser().absolute()
    for file in filter(Path.is_file, (folder, *folder.parents)):
        raise ValueError(f"cannot dump into {folder}: {file} is a file, and not a folder")
    return folder


def _family_list(key: str, value: Any, families: Sequence[str]) -> tuple[str, ...] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError(f"option {key!r} must be a list of families, not {value!r}")
    for name in value:
        if name not in families:
            raise ValueError(
                f"option {key!r} names the unknown family {name!r}; the nearest is {_nearest(name, families)!r}"
            )
    return tuple(value)
