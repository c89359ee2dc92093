"""Compiles CUDA source with NVRTC. This needs neither a GPU nor a driver nor a CUDA toolkit."""

import functools
import logging
import os
import re
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .cache import cached
from .toolchain import BuildError, cuda_headers, source_folder

CUDA_TYPES = {torch.float32: "float", torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}

_BUILDERS = 8
_INCLUDE = re.compile(r'^#(?:include "(.*)"|pragma once)\n', re.MULTILINE)
_building = weakref.WeakValueDictionary[object, threading.Lock]()
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernel:
    """An `extern "C"` kernel in a CUDA file.

    A relative `source` is one of the files that we ship. Any source may include our common headers,
    such as "common/row.cuh", and "config.h", whose text is `config`. A `native` kernel may use the instructions that
    only one architecture has, and is compiled for a target such as sm_90a.
    """

    source: str | Path
    name: str
    config: str = ""
    native: bool = False


@functools.cache
def _headers(name: str) -> dict[str, str]:
    """Those in one of our folders."""
    return {f"{name}/{path.name}": path.read_text("utf-8") for path in sorted((source_folder() / name).glob("*.cuh"))}


def _files(kernel: Kernel) -> tuple[Path, str, dict[str, str]]:
    """The kernel's file, its text, and the headers that it may include."""
    path = source_folder() / kernel.source
    return (
        path,
        path.read_text("utf-8"),
        {**_headers("common"), **_headers(path.parent.name), "config.h": kernel.config},
    )


def whole_source(kernel: Kernel) -> str:
    """The kernel's file with its configuration and our headers written in, each once."""
    _, source, headers = _files(kernel)
    unused = dict(headers)

    def written_in(line: re.Match[str]) -> str:
        if (name := line[1]) not in headers:
            return line[0] if name else ""
        if name not in unused:
            return ""
        return f"// ---- {name}\n{_INCLUDE.sub(written_in, unused.pop(name) + chr(10))}// ---- end of {name}\n"

    return _INCLUDE.sub(written_in, source)


def compile_kernel(kernel: Kernel, architecture: int) -> bytes:
    """The machine code of the kernel's file, for an architecture such as 90."""
    from cuda.bindings import nvrtc

    path, source, headers = _files(kernel)
    target = f"sm_{architecture}{'a' * kernel.native}"
    flags = [f"--gpu-architecture={target}", "--std=c++17", "--device-as-default-execution-space"]

    def check(status: Any, *results: Any) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BuildError(f"NVRTC failed on {path.name}: {status.name}")
        return results[0] if len(results) == 1 else results

    def build(target: Path) -> None:
        _log.debug("compiling %s for sm_%d", path.name, architecture)
        texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
        program = check(*nvrtc.nvrtcCreateProgram(source.encode(), path.name.encode(), len(names), texts, names))
        try:
            options = [flag.encode() for flag in (*flags, f"--include-path={cuda_headers()}")]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = bytearray(check(*nvrtc.nvrtcGetProgramLogSize(program)))
                check(*nvrtc.nvrtcGetProgramLog(program, log))
                raise BuildError(f"{path.name} does not compile for sm_{architecture}:\n{log[:-1].decode()}")
            cubin = bytearray(check(*nvrtc.nvrtcGetCUBINSize(program)))
            check(*nvrtc.nvrtcGetCUBIN(program, cubin))
            target.write_bytes(cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    ingredients = [source, repr(headers), *flags, repr(check(*nvrtc.nvrtcVersion()))]
    with _building.setdefault((kernel, architecture), threading.Lock()):  # a second thread then finds it in the cache
        return cached(f"{path.stem}.cubin", ingredients, build).content


def begin_kernels(targets: Iterable[tuple[Kernel, int]]) -> None:
    """In the background. A kernel that fails here fails again for whoever asks for it."""
    for target in dict.fromkeys(targets):
        _builders().submit(compile_kernel, *target)


def compile_kernels(targets: Iterable[tuple[Kernel, int]], seconds: float | None = None) -> None:
    """Into the cache, side by side. Each comes with its architecture.

    After those `seconds` it raises `TimeoutError`. Builds that have begun cannot be stopped, and end in the background.
    """
    list(_builders().map(lambda target: compile_kernel(*target), dict.fromkeys(targets), timeout=seconds))


@functools.cache
def _builders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_BUILDERS, len(os.sched_getaffinity(0))), "fusion-nvrtc")
