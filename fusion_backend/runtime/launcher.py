"""Builds the C++ launcher with ninja, once for each PyTorch build, and loads it."""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ninja
import torch

from .cache import cached
from .toolchain import BuildError, cuda_headers, source_folder

_log = logging.getLogger(__name__)
_installed: set[str] = set()
_installing = threading.Lock()


def compiler_command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def build_launcher() -> Path:
    sources = sorted((source_folder() / "launcher").glob("*.cpp"))
    torch_folder = Path(torch.__file__).parent
    flags = [
        *("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(torch_folder / "include"), "-isystem", cuda_headers()),
    ]
    libraries = [f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_cuda", "-ldl"]

    def step(output: str, inputs: Sequence[str], arguments: Sequence[str]) -> str:
        command = shlex.join([*compiler_command(), *arguments, "-o", output])
        _log.debug("building the launcher: %s", command)
        return f"build {output}: run {' '.join(inputs)}\n  line = {ninja.escape(command)}\n"

    def build(target: Path) -> None:
        objects = {f"{source.stem}.o": source for source in sources}
        steps = [step(name, [], [*flags, "-c", str(source)]) for name, source in objects.items()]
        steps.append(step(target.name, [*objects], ["-shared", *objects, *libraries]))
        (target.parent / "build.ninja").write_text("".join(["rule run\n  command = $line\n", *steps]), "utf-8")
        done = subprocess.run([Path(ninja.BIN_DIR) / "ninja"], cwd=target.parent, capture_output=True, text=True)
        if done.returncode:
            raise BuildError(
                f"the launcher needs a C++20 compiler (set CXX to choose one):\n{done.stdout}{done.stderr}"
            )

    ingredients = [*(source.read_text("utf-8") for source in sources), torch.__version__, torch.version.git_version]
    return cached("launcher.so", ingredients, build).path


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build_launcher()))
    library.fusion_install.argtypes = [ctypes.c_char_p]
    library.fusion_install.restype = ctypes.c_char_p
    return library


def tape_class() -> Any:
    _library().fusion_define_tape()
    return torch.classes.fusion_runtime.Tape


def install(name: str) -> None:
    """Makes the launcher the CUDA kernel of `fusion::<name>`."""
    with _installing:
        if name not in _installed:
            if error := _library().fusion_install(name.encode()):
                raise RuntimeError(f"cannot install the launcher for fusion::{name}: {error.decode()}")
            _installed.add(name)
